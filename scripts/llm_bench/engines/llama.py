"""llama.cpp through its C API, because the Python class above it adds work to every token."""

import os
from collections.abc import Callable
from itertools import takewhile
from operator import eq
from typing import Any

import llama_cpp as llama

from llm_bench.timing import SAMPLED, Batch, Clock, Request, Timed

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
        draft_tokens: int = 0,
        draft: str = "",
        sequences: int = 1,
    ) -> None:
        """Drafts come from the model ``draft``, or else from the prompt."""
        llama.llama_backend_init()
        loaded = llama.llama_model_load_from_file(
            os.fsencode(model), llama.llama_model_default_params()
        )
        if not loaded:
            raise RuntimeError("llama.cpp cannot load the GGUF file.")
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_batch = context, _BATCH
        settings.n_seq_max = sequences
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        self._context: Any = llama.llama_init_from_model(loaded, settings)
        self._memory: Any = llama.llama_get_memory(self._context)
        self._batch = llama.llama_batch_init(_BATCH, 0, 1)
        for row in range(_BATCH):
            self._batch.n_seq_id[row] = 1
        self._end_ids = end_ids
        self._lookup = _lookup(draft_tokens) if draft_tokens and not draft else None
        self._drafter = Engine(draft, threads, context, [], flash_attention) if draft else None
        self._draft_tokens = draft_tokens
        self._cached: list[int] = []

    def generate(self, request: Request) -> Timed:
        tokens, sampler = list(request.prompt), _sampler(request.seed)
        end = len(tokens) + request.new_tokens
        ends = [] if request.ignore_eos else self._end_ids
        shared = sum(takewhile(bool, map(eq, self._cached, tokens[:-1], strict=False)))
        self._keep(shared if request.continues else 0)
        clock, drafted_before = Clock(), request.continues
        while rest := tokens[len(self._cached) :]:
            self._decode(rest[:_BATCH], outputs=int(len(rest) <= _BATCH))
        tokens.append(llama.llama_sampler_sample(sampler, self._context, -1))
        clock.tick(tokens[-1:])
        while len(tokens) < end and tokens[-1] not in ends:
            draft = []
            if self._lookup:
                draft = self._lookup(tokens)[: end - len(tokens) - 1]
                clock.skip()  # the search for a draft would cost next to nothing in C++
            elif self._drafter:
                count = min(self._draft_tokens, end - len(tokens) - 1)
                wanted = Request(tokens, count, continues=drafted_before)
                draft = self._drafter.generate(wanted)["token_ids"] if count else []
                drafted_before = True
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

    def generate_many(self, batch: Batch) -> int:
        """As its server does: a slot for each sequence, which keeps what it has in common."""
        llama.llama_memory_clear(self._memory, False)
        sampler, waiting = _sampler(None), list(zip(batch.prompts, batch.new_tokens, strict=True))
        tokens: list[list[int]] = [[] for _ in range(batch.at_once)]
        cached, left = [0] * batch.at_once, [0] * batch.at_once
        shared = len(os.path.commonprefix(batch.prompts))  # noqa: RUF071
        if shared > 1:  # computed once, and copied to the other slots
            self._run([(0, at, token, False) for at, token in enumerate(batch.prompts[0][:shared])])
            for slot in range(1, batch.at_once):
                llama.llama_memory_seq_cp(self._memory, 0, slot, -1, -1)
        while waiting or any(left):
            for slot in (slot for slot in range(batch.at_once) if waiting and not left[slot]):
                prompt, left[slot] = waiting.pop(0)
                tokens[slot], cached[slot] = list(prompt), shared if shared > 1 else 0
                llama.llama_memory_seq_rm(self._memory, slot, cached[slot], -1)
            rows: list[tuple[int, int, int, bool]] = []
            for slot in sorted(range(batch.at_once), key=lambda s: len(tokens[s]) - cached[s]):
                end = len(tokens[slot]) if left[slot] else 0
                taken = range(cached[slot], min(end, cached[slot] + _BATCH - len(rows)))
                rows += [(slot, at, tokens[slot][at], at == end - 1) for at in taken]
                cached[slot] += len(taken)
            self._run(rows := sorted(rows))
            for row, (slot, _, _, has_logits) in enumerate(rows):
                if has_logits:
                    tokens[slot].append(llama.llama_sampler_sample(sampler, self._context, row))
                    left[slot] -= 1
        llama.llama_sampler_free(sampler)
        return sum(batch.new_tokens)

    def _decode(self, tokens: list[int], outputs: int) -> None:
        start, first_output = len(self._cached), len(tokens) - outputs
        self._run([(0, start + at, token, at >= first_output) for at, token in enumerate(tokens)])
        self._cached += tokens

    def _run(self, rows: list[tuple[int, int, int, bool]]) -> None:
        """Each row has its sequence, its position, its token and whether its logits are wanted."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, values in enumerate(rows):
            batch.seq_id[row][0], batch.pos[row], batch.token[row], batch.logits[row] = values
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")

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
