"""``StaticLLMPipeline``: the way in for programs and for every command."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from pipeline.api import saving
from pipeline.api.arguments import checked
from pipeline.api.contents import KeyAndValue, contents_of
from pipeline.api.layout import KVLayout, layout_of
from pipeline.api.stream import Stream
from pipeline.api.turns import Turns
from pipeline.decoding.drafts import Drafter
from pipeline.decoding.loop import Generation
from pipeline.decoding.options import Options
from pipeline.decoding.phrases import Phrases
from pipeline.decoding.request import Prompt, Requests
from pipeline.errors import (
    ContextOverflow,
    InvalidInput,
    NumericalError,
    PipelineBusy,
    PipelineError,
)
from pipeline.graph.spec import CacheType
from pipeline.reply import Message, Piece, Reply
from pipeline.runtime.devices import open_model
from pipeline.runtime.pages import release_heap
from pipeline.runtime.profile import Properties
from pipeline.runtime.runner import Progress, Runner
from pipeline.runtime.setup import SelfCheck, Setup
from pipeline.store import Store
from pipeline.text.template import TemplateArgs, Tools
from pipeline.text.tokenizer import Tokenizer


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
    ) -> None:
        setup = Setup(
            model=model,
            store=Store(cache_dir),
            device=device,
            weights=weights,
            max_context=max_context,
            prefill_rows=prefill_rows,
            decode_rows=decode_rows,
            speculate=speculate,
            kv=kv,
            properties={} if properties is None else properties,
            self_check=self_check,
            spare_cache_mb=spare_cache_mb or 0,
        )
        opened = open_model(checked(setup))
        self._files, runner = opened.files, opened.runner
        self._runner: Runner | None = runner
        self._tokenizer = Tokenizer(self._files, setup.store)
        self._requests = Requests(self._files, self._tokenizer)
        self._phrases = cache(partial(Phrases.of, self._files, self._tokenizer, setup.store))
        self._drafter = Drafter(self._phrases) if speculate else None
        self._turns = Turns()
        self._in_use = False

        self.name = self._files.name
        self.device = runner.profile.label
        self.device_reason = opened.reason  # why "auto" chose the CPU
        self.npu_failed = opened.npu_failed
        self.device_check = opened.verdict  # what the NPU's self-check measured
        self.max_context = runner.shapes.max_context
        self.vocabulary_size = self._tokenizer.size
        self.has_chat_template = self._requests.has_chat_template

    def encode(
        self, prompt: Prompt, tools: Tools = None, template_args: TemplateArgs = None
    ) -> list[int]:
        """The token ids that ``generate`` would give the model."""
        return self._requests.encode(prompt, tools, template_args)

    def generate(
        self,
        prompt: Prompt,
        *,
        on_progress: Progress | None = None,
        cancel: threading.Event | None = None,
        **options: Any,
    ) -> Reply:
        """Continues text or token ids, or answers chat messages."""
        generation = self._generation(prompt, options, on_progress, cancel)
        with self._model() as runner:
            while generation.reply is None:
                generation.step(runner, self._drafter)
        return generation.reply

    def stream(
        self,
        prompt: Prompt,
        *,
        on_progress: Progress | None = None,
        cancel: threading.Event | None = None,
        **options: Any,
    ) -> Stream:
        """Like ``generate``. Checks its arguments at once, and computes only as it is read."""
        generation = self._generation(prompt, options, on_progress, cancel)

        def step(stream: Stream) -> list[Piece]:
            with self._model() as runner:
                self._turns.claim(stream)
                return generation.step(runner, self._drafter)

        return Stream(generation, step)

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        """float32 ``[len(token_ids), vocabulary]``, computed afresh by the prefill model."""
        ids = self._fitting(self.encode(token_ids))
        with self._model() as runner:
            rows = runner.all_logits(ids)
            first = next(rows)
            logits = np.empty((len(ids), len(first)), np.float32)
            logits[0] = first
            for index, row in enumerate(rows, 1):
                logits[index] = row
            if not np.isfinite([logits.min(), logits.max()]).all():
                runner.reset()
                raise NumericalError("The model produced logits that are not finite.")
        return logits

    def prepare(self, prompt: Prompt | None = None) -> None:
        """Loads the compiled models that a reply to ``prompt``, or the next turn, will use.

        Meant for a background thread while the user types: it gives way to any other call.
        """
        length = None if prompt is None else len(self.encode(prompt))
        with self._model() as runner:
            runner.prepare(length or len(runner.cache.tokens), self._turns.nobody_waits)
            if self._drafter and self._turns.nobody_waits():
                self._phrases()

    def compile_all(self) -> None:
        """Compiles every shape into the disk cache. On an NPU, the constructor has done so."""
        with self._model() as runner:
            runner.stages.load_all()

    def kv_cache(self) -> list[KeyAndValue]:
        """Read-only copies of each layer's keys and values, as ``[1, heads, tokens, size]``."""
        with self._model() as runner:
            return contents_of(runner.cache)

    def kv_layout(self) -> KVLayout:
        """How the cache lies in memory now, and what it costs."""
        with self._model() as runner:
            return layout_of(runner)

    def save(self, path: str | Path, messages: Sequence[Message] | None = None) -> None:
        """Writes the cached tokens and their rows to one file, with ``messages`` if given."""
        with self._model() as runner:
            saving.save(path, messages, self._files, runner)

    def restore(self, path: str | Path) -> saving.Restored:
        """Continues from a saved cache, if it fits this pipeline. A bad file changes nothing."""
        with self._model() as runner:
            return saving.restore(path, self._files, runner)

    def reset(self) -> None:
        """Forgets the cached tokens, and all else that was learned from them."""
        with self._model() as runner:
            runner.reset()
            self._drafter = Drafter(self._phrases) if self._drafter else None

    def close(self) -> None:
        """Frees the compiled models and the cache."""
        with self._turns.take():
            self._runner = self._drafter = None
            release_heap()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _generation(
        self,
        prompt: Prompt,
        options: dict[str, Any],
        on_progress: Progress | None,
        cancel: threading.Event | None,
    ) -> Generation:
        if not (on_progress is None or callable(on_progress)):
            raise InvalidInput("on_progress must be a function of (done, total).")
        if not (cancel is None or hasattr(cancel, "is_set")):
            raise InvalidInput("cancel must be a threading.Event.")
        request = self._requests.prepare(prompt, Options(**options))
        self._fitting(request.prompt_ids)
        return Generation(request, on_progress, cancel)

    def _fitting(self, ids: list[int]) -> list[int]:
        if len(ids) > self.max_context:
            raise ContextOverflow(len(ids), self.max_context)
        return ids

    @contextmanager
    def _model(self) -> Iterator[Runner]:
        with self._turns.take():
            if self._runner is None:
                raise PipelineError("This pipeline has been closed.")
            if self._in_use:  # by this thread, since it has the turn
                raise PipelineBusy("A progress callback cannot use the pipeline that calls it.")
            try:
                self._in_use = True
                yield self._runner
            finally:
                self._in_use = False
