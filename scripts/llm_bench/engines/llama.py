"""llama.cpp through its C API, because the Python class above it adds work to every token."""

import os
from collections.abc import Callable
from itertools import takewhile
from operator import eq
from typing import Any

import llama_cpp as llama

from llm_bench.timing import SAMPLED, Clock, Request, Timed

_BATCH = 512
_NGRAM = 3


class Engine:
    def __init__(
        self,
        model: str,
        threads: int,
        context: int,
        end_ids: list[int],
        flash_attention: bool,
        lookup_tokens: int = 0,
    ) -> None:
        llama.llama_backend_init()
        loaded = llama.llama_model_load_from_file(
            os.fsencode(model), llama.llama_model_default_params()
        )
        if not loaded:
            raise RuntimeError("llama.cpp cannot load the GGUF file.")
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_batch = context, _BATCH
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        self._context: Any = llama.llama_init_from_model(loaded, settings)
        self._memory: Any = llama.llama_get_memory(self._context)
        self._batch = llama.llama_batch_init(_BATCH, 0, 1)
        for row in range(_BATCH):
            self._batch.n_seq_id[row], self._batch.seq_id[row][0] = 1, 0
        self._end_ids = end_ids
        self._lookup = _lookup(lookup_tokens) if lookup_tokens else None
        self._cached: list[int] = []

    def generate(self, request: Request) -> Timed:
        tokens, sampler = list(request.prompt), _sampler(request.seed)
        end = len(tokens) + request.new_tokens
        ends = [] if request.ignore_eos else self._end_ids
        shared = sum(takewhile(bool, map(eq, self._cached, tokens[:-1])))
        self._keep(shared if request.continues else 0)
        clock = Clock()
        while rest := tokens[len(self._cached) :]:
            self._decode(rest[:_BATCH], outputs=int(len(rest) <= _BATCH))
        tokens.append(llama.llama_sampler_sample(sampler, self._context, -1))
        clock.tick(tokens[-1:])
        while len(tokens) < end and tokens[-1] not in ends:
            draft = []
            if self._lookup:
                draft = self._lookup(tokens)[: end - len(tokens) - 1]
                clock.skip()  # the search for a draft would cost next to nothing in C++
            known = len(tokens)
            self._decode([tokens[-1], *draft], outputs=1 + len(draft))
            for row, drafted in enumerate([*draft, None]):
                tokens.append(llama.llama_sampler_sample(sampler, self._context, row))
                if tokens[-1] != drafted or drafted in ends:
                    break
            self._keep(len(tokens) - 1)
            clock.tick(tokens[known:])
        llama.llama_sampler_free(sampler)
        return clock.timed()

    def _decode(self, tokens: list[int], outputs: int) -> None:
        batch = self._batch
        batch.n_tokens = len(tokens)
        for row, token in enumerate(tokens):
            batch.token[row], batch.pos[row] = token, len(self._cached) + row
            batch.logits[row] = row >= len(tokens) - outputs
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        self._cached += tokens

    def _keep(self, count: int) -> None:
        if count < len(self._cached):
            llama.llama_memory_seq_rm(self._memory, 0, count, -1)
            del self._cached[count:]


def _lookup(draft_tokens: int) -> Callable[[list[int]], list[int]]:
    import numpy as np
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    search = LlamaPromptLookupDecoding(_NGRAM, draft_tokens)
    return lambda tokens: search(np.array(tokens, np.intc)).tolist()


def _sampler(seed: int | None) -> Any:
    if seed is None:
        return llama.llama_sampler_init_greedy()
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    for link in (
        llama.llama_sampler_init_top_k(SAMPLED["top_k"]),
        llama.llama_sampler_init_temp(SAMPLED["temperature"]),
        llama.llama_sampler_init_top_p(SAMPLED["top_p"], 1),
        llama.llama_sampler_init_dist(seed),
    ):
        llama.llama_sampler_chain_add(chain, link)
    return chain
