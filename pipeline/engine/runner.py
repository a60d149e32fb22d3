"""Owns the cache, and takes a scheduled step's tokens through the executor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pipeline.device.executor import Call, Executor
from pipeline.device.kv_cache import KVCache, Snapshot, cache_bytes
from pipeline.engine.prefix_cache import PrefixCache
from pipeline.engine.scheduler import Step

# The new rows of a call, or rows that move over from another cache.
CopyKind = Literal["prefill", "decode", "window"]


@dataclass(frozen=True)
class Copy:
    kind: CopyKind
    first_token: int
    tokens: int
    bytes: int
    seconds: float
    path: str  # "native" or "copy_to"


_recorded: ContextVar[list[Copy] | None] = ContextVar("recorded", default=None)


@contextmanager
def recording_copies() -> Iterator[list[Copy]]:
    """Lists every copy into a cache that this thread makes meanwhile."""
    copies: list[Copy] = []
    earlier = _recorded.set(copies)
    try:
        yield copies
    finally:
        _recorded.reset(earlier)


class Runner:
    """For one thread at a time."""

    def __init__(self, executor: Executor, prefix_cache: PrefixCache) -> None:
        self.executor = executor
        self._prefix_cache = prefix_cache
        self._is_long = executor.graphs.geometry.is_long
        self._token_ids: Sequence[int] = ()  # of the last call
        self._widest_window = 0  # the cache keeps that memory
        self.cache = executor.cache_for(executor.shapes.windows[0])

    def holds(self, tokens: list[int], count: int) -> bool:
        """Whether the cache has the rows of the first ``count`` of ``tokens``, and no others."""
        cache = self.cache
        return cache.long_rope == self._is_long(len(tokens)) and cache.tokens == tokens[:count]

    def reuse(self, tokens: list[int], most: int) -> int:
        """Keeps or brings back the rows of up to ``most`` leading tokens, and returns how many."""
        wanted, long_rope = tokens[:most], self._is_long(len(tokens))
        count = self.cache.reusable(wanted, long_rope)
        kept = self._prefix_cache.best(wanted, long_rope, beat=count)
        self._prefix_cache.keep(self.cache, surviving=count)
        if kept:
            self._load(*kept)
        else:
            self.cache.truncate(count)
            self.cache.long_rope = long_rope
        return len(self.cache.tokens)

    def adopt(self, saved: Snapshot) -> None:
        """Continues from rows that were computed elsewhere."""
        self._prefix_cache.keep(self.cache, surviving=0)
        self._load(saved, len(saved.tokens))

    def run(self, step: Step, token_ids: Sequence[int], length: int, num_logits: int) -> None:
        if step.window > self._widest_window:
            self._widest_window, shapes = step.window, self.executor.shapes
            taken = cache_bytes(self.executor.graphs, step.window, shapes.rows[-1])
            self._prefix_cache.limit(shapes.cache_budget - taken)
        if self.executor.cache_for(step.window) is not self.cache:
            self._load(self.cache, step.start, step.window)
        self._token_ids = token_ids
        self.executor.run(self.cache, Call(token_ids, step.rows, length, num_logits))

    def logits(self, row: int) -> np.ndarray:
        return self.executor.logits(row)

    def commit(self, count: int, kind: CopyKind) -> None:
        """Keeps the rows of the first ``count`` tokens of the last call."""
        start = len(self.cache.tokens)
        self.executor.commit(self.cache, self._token_ids[:count])
        self._record(kind, start)

    def reset(self) -> None:
        self._prefix_cache.clear()
        self.executor.clear()
        self.cache = self.executor.cache_for(self.executor.shapes.windows[0])

    def _load(self, source: Snapshot | KVCache, count: int, window: int = 0) -> None:
        target = self.executor.cache_for(window or self.executor.shapes.window_for(count))
        target.load(source, count)
        self.cache = target
        self._record("window", 0)

    def _record(self, kind: CopyKind, start: int) -> None:
        cache, copies = self.cache, _recorded.get()
        seconds = sum(layer.take_copy_seconds() for layer in cache.layers)
        if copies is not None and (count := len(cache.tokens) - start):
            size = cache.bytes_of(start, start + count)
            copies.append(Copy(kind, start, count, size, seconds, cache.layers[0].copy_path))
