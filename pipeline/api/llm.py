"""``StaticLLMPipeline``: the way in for programs and for every command."""

import asyncio
import threading
from collections import abc
from functools import cache, partial
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np

from pipeline.api import saving
from pipeline.api.contents import KeyAndValue, contents_of
from pipeline.api.driver import Driver
from pipeline.api.identity import Identity, identity_of
from pipeline.api.layout import KVLayout, layout_of
from pipeline.api.many import check_prompts, counting, replies_to
from pipeline.api.stream import AsyncStream, Stream
from pipeline.config import CacheType, Config, Draft, Properties, SelfCheck
from pipeline.decoding.options import Keywords, Options
from pipeline.decoding.request import Prompt, Requests
from pipeline.device.devices import open_model
from pipeline.device.memory import release_heap
from pipeline.device.self_check import Verdict
from pipeline.drafting.choice import Choice
from pipeline.drafting.drafter import Sources
from pipeline.drafting.phrases import Phrases
from pipeline.engine.loop import Engine
from pipeline.engine.sequence import Progress, Sequence
from pipeline.errors import ContextOverflow, InvalidInput, ModelUnavailable
from pipeline.graph.retro_file import LAYERS_FILE, folder_of
from pipeline.reply import Message, Reply
from pipeline.retrieval.embedder import Embedder
from pipeline.retrieval.passages import (
    CHUNKS_FILE,
    DESCRIPTION_FILE,
    INDEX_FILE,
    Passages,
    Retriever,
)
from pipeline.sources import hub
from pipeline.store import Store, digest
from pipeline.text.template import TemplateArgs, Tools
from pipeline.text.tokenizer import Tokenizer

_RETRIEVAL_FILES = (LAYERS_FILE, CHUNKS_FILE, INDEX_FILE)


class StaticLLMPipeline:
    """A language model, compiled to fixed shapes. docs/api.md describes every argument."""

    def __init__(
        self,
        model: str | Path,
        device: str = "auto",
        weights: str | None = None,
        max_context: int | None = None,
        prefill_rows: int | None = None,
        decode_rows: int | None = None,
        speculate: bool = True,
        kv: CacheType = "fp16",
        cache_dir: str | Path | None = None,
        properties: Properties | None = None,
        *,
        self_check: SelfCheck = True,
        spare_cache_mb: int = 0,
        draft: Draft = None,
        extend_context: bool = False,
        download: bool = True,
        retrieval: str | Path | None = None,
    ) -> None:
        config = Config(
            model=model,
            device=device,
            weights=weights,
            max_context=max_context,
            prefill_rows=prefill_rows,
            decode_rows=decode_rows,
            speculate=speculate,
            kv=kv,
            cache_dir=cache_dir,
            properties=properties,
            self_check=self_check,
            spare_cache_mb=spare_cache_mb,
            draft=draft,
            extend_context=extend_context,
            download=download,
            retrieval=retrieval,
        )
        self._store = store = Store(config.cache_dir)
        with hub.downloading(config.download):
            opened = open_model(config, store)
        self._files, executor = opened.files, opened.router.executor
        self._tokenizer = Tokenizer(self._files, store)
        self._requests = Requests(self._files, self._tokenizer)
        phrases = cache(partial(Phrases.of, self._files.name, self._tokenizer, store))
        self._speculate = config.speculate
        spare_bytes = (config.spare_cache_mb or 0) << 20
        choice = Choice(config, store, self._files, self._tokenizer, executor)
        with hub.downloading(config.download):
            predictor = choice.predictor()
        sources = Sources(phrases, predictor) if config.speculate else None
        self._retriever, self._retrieval_id = None, None
        if config.retrieval and executor.retro:
            passages = Passages(folder := folder_of(config.retrieval), executor.retro)
            try:
                embedder = Embedder(
                    passages.embedder, "CPU", cache_dir=cache_dir, download=download
                )
            except ModelUnavailable as error:
                file = folder / DESCRIPTION_FILE
                raise ModelUnavailable(f'{error}\nIt is the "embedder" of {file}.') from error
            self._retriever = Retriever(passages, embedder, self._tokenizer)
            self._retrieval_id = digest(
                [store.content_hash(folder / name) for name in _RETRIEVAL_FILES]
            )
        self._driver = Driver(Engine(opened.router, spare_bytes, sources, self._retriever))

        self.name = self._files.name
        self.device = opened.router.label
        self._cpu_reason, self._npu_progress = opened.reason, opened.progress
        self.draft = predictor.description if predictor else None
        self.suggested_draft = None if predictor else choice.missing_sibling()
        self.max_context = executor.shapes.max_context
        self.vocabulary_size = self._tokenizer.size
        self.family = str(self._files.config.get("model_type", "unknown"))
        self.weight_bytes = executor.graphs.geometry.weight_bytes
        self.thinks = self._requests.thinks
        self.has_chat_template = self._requests.has_chat_template

    @property
    def device_reason(self) -> str | None:
        """Why "auto" chose the CPU, or why the CPU takes the NPU's larger windows."""
        return self._cpu_reason or self._npu_progress.failure

    @property
    def npu_failed(self) -> bool:
        return self._npu_progress.failure is not None

    @property
    def device_check(self) -> Verdict | None:
        """What the NPU's self-check has measured."""
        return self._npu_progress.verdict

    def encode(
        self, prompt: Prompt, tools: Tools = None, template_args: TemplateArgs = None
    ) -> list[int]:
        """The token ids that ``generate`` would give the model."""
        return self._requests.encode(prompt, tools, template_args)

    def decode(self, token_ids: abc.Sequence[int], *, control_tokens: bool = False) -> str:
        """Their text. Control tokens, such as the end of a turn, are left out unless asked for."""
        return self._tokenizer.decode(self._requests.checked_ids(token_ids), control_tokens)

    def chat(
        self,
        message: str,
        *,
        on_progress: Progress | None = None,
        cancel: threading.Event | None = None,
        **options: Unpack[Keywords],
    ) -> Reply:
        """Answers one message of the user's. It remembers no earlier one."""
        if not isinstance(message, str):
            raise InvalidInput("chat takes one message, as text. Give a conversation to generate.")
        prompt = [{"role": "user", "content": message}]
        return self.generate(prompt, on_progress=on_progress, cancel=cancel, **options)

    def generate(
        self,
        prompt: Prompt,
        *,
        on_progress: Progress | None = None,
        cancel: threading.Event | None = None,
        **options: Unpack[Keywords],
    ) -> Reply:
        """Continues text or token ids, or answers chat messages."""
        return replies_to([self._sequence(prompt, options, on_progress, cancel)], self._driver)[0]

    def generate_many(
        self,
        prompts: abc.Iterable[Prompt],
        *,
        on_progress: Progress | None = None,
        cancel: threading.Event | None = None,
        **options: Unpack[Keywords],
    ) -> list[Reply]:
        """What ``generate`` would give for each. ``on_progress`` counts finished replies."""
        _check_hooks(on_progress, cancel)
        checked = Options.of(options)
        listed = check_prompts(prompts, lambda p: self._fitting(self._requests.ids_of(p, checked)))
        sequences = (self._sequence(prompt, options, None, cancel) for prompt in listed)
        with counting(len(listed), on_progress) as count:
            return replies_to(sequences, self._driver, count)

    async def agenerate(
        self,
        prompt: Prompt,
        *,
        on_progress: Progress | None = None,
        cancel: threading.Event | None = None,
        **options: Unpack[Keywords],
    ) -> Reply:
        """Like ``generate``, and leaves the event loop free."""
        sequence = await asyncio.to_thread(self._sequence, prompt, options, on_progress, cancel)
        return await AsyncStream(sequence, self._driver).finish()

    def stream(
        self,
        prompt: Prompt,
        *,
        on_progress: Progress | None = None,
        cancel: threading.Event | None = None,
        **options: Unpack[Keywords],
    ) -> Stream:
        """Like ``generate``. Checks its arguments at once, and computes only as it is read."""
        return Stream(self._sequence(prompt, options, on_progress, cancel), self._driver)

    def astream(
        self,
        prompt: Prompt,
        *,
        on_progress: Progress | None = None,
        cancel: threading.Event | None = None,
        **options: Unpack[Keywords],
    ) -> AsyncStream:
        """Like ``stream``, for ``async for``."""
        return AsyncStream(self._sequence(prompt, options, on_progress, cancel), self._driver)

    def logits(self, token_ids: abc.Sequence[int]) -> np.ndarray:
        """float32 ``[len(token_ids), vocabulary]``, computed afresh."""
        ids = self._fitting(self.encode(token_ids))
        with self._driver.between_steps() as engine:
            return engine.all_logits(ids)

    def prepare(self, prompt: Prompt | None = None) -> None:
        """Loads the compiled models that a reply to ``prompt``, or the next turn, will use.

        Meant for a background thread while the user types: it gives way to any other call.
        """
        length = 0 if prompt is None else len(self.encode(prompt))
        with self._driver.between_steps() as engine:
            engine.prepare(length, self._driver.nobody_waits)

    def compile_all(self) -> None:
        """Compiles the model now. On an NPU, waits for the larger windows."""
        with self._driver.between_steps() as engine:
            engine.router.load_all()

    def kv_cache(self) -> list[KeyAndValue]:
        """Read-only copies of each layer's keys and values, as ``[1, heads, tokens, size]``."""
        with self._driver.between_steps() as engine:
            return contents_of(engine.caches.latest.snapshot())

    def kv_layout(self) -> KVLayout:
        """How the cache lies in memory now, and what it costs."""
        with self._driver.between_steps() as engine:
            return layout_of(engine.executor, engine.caches.latest)

    def npu_report(self) -> dict[str, Any] | None:
        """JSON data on what has been compiled for the NPU, and how it has done."""
        with self._driver.between_steps() as engine:
            return engine.router.ladder.report() if engine.router.ladder else None

    def save(self, path: str | Path, messages: abc.Sequence[Message] | None = None) -> None:
        """Writes the cached tokens and their rows to one file, with ``messages`` if given."""
        with self._driver.between_steps() as engine:
            saving.save(path, messages, self._identity(engine), engine)

    def restore(self, path: str | Path) -> saving.Restored:
        """Continues from a saved cache, if it fits this pipeline. A bad file changes nothing."""
        with self._driver.between_steps() as engine:
            return saving.restore(path, self._identity(engine), engine)

    def limit_caches(self, size: int) -> None:
        """The bytes that all KV caches may take together, for a process with several models."""
        with self._driver.between_steps() as engine:
            engine.caches.limit(size)

    def reset(self) -> None:
        """Forgets the cached tokens, and all else that was learned from them."""
        with self._driver.between_steps() as engine:
            engine.reset()

    def close(self) -> None:
        """Frees the compiled models and the cache."""
        self._driver.close()
        self._retriever = None
        self._store.release()
        release_heap()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _sequence(
        self,
        prompt: Prompt,
        options: Keywords,
        on_progress: Progress | None,
        cancel: threading.Event | None,
    ) -> Sequence:
        _check_hooks(on_progress, cancel)
        request = self._requests.prepare(prompt, Options.of(options))
        self._fitting(request.prompt_ids)
        return Sequence(
            request, self.max_context, self._speculate, on_progress, cancel, self._retriever
        )

    def _identity(self, engine: Engine) -> Identity:
        return identity_of(self._files, self._store, engine.router, self._retrieval_id)

    def _fitting(self, ids: list[int]) -> list[int]:
        if len(ids) > self.max_context:
            raise ContextOverflow(len(ids), self.max_context)
        return ids


def _check_hooks(on_progress: Progress | None, cancel: threading.Event | None) -> None:
    if not (on_progress is None or callable(on_progress)):
        raise InvalidInput("on_progress must be a function of (done, total).")
    if not (cancel is None or hasattr(cancel, "is_set")):
        raise InvalidInput("cancel must be a threading.Event.")
