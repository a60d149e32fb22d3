"""The KV cache: the host's tensors, and the tokens whose rows they hold."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

import numpy as np

import kvcopy
from pipeline.graph.spec import CacheTensor

Allocator = Callable[[tuple[int, ...], str], np.ndarray]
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


@dataclass
class KVCache:
    """``tokens`` lists only rows that are complete, so the cache is valid wherever work stops."""

    tensors: Sequence[CacheTensor]
    arrays: list[np.ndarray]
    tokens: list[int]
    long_rope: bool = False  # the keys were rotated for a sequence past the model's RoPE switch

    @classmethod
    def empty(
        cls, tensors: Sequence[CacheTensor], window: int, allocate: Allocator = np.zeros
    ) -> "KVCache":
        return cls(tensors, [allocate(t.shape(window), t.dtype) for t in tensors], [])

    @property
    def window(self) -> int:
        return self.arrays[0].shape[self.tensors[0].token_axis]

    @property
    def bytes_per_token(self) -> int:
        return sum(tensor.bytes_per_token for tensor in self.tensors)

    @property
    def size(self) -> int:
        return self.bytes_per_token * self.window

    def views(self) -> list[np.ndarray]:
        """Each array as ``[1, heads, slots, size]``, whatever its layout."""
        pairs = zip(self.tensors, self.arrays, strict=True)
        return [array.swapaxes(tensor.token_axis, 2) for tensor, array in pairs]

    def plan_from(self, sources: Sequence[np.ndarray]) -> kvcopy.Plan:
        pairs = zip(sources, self.arrays, strict=True)
        return kvcopy.Plan(pairs, [tensor.token_axis for tensor in self.tensors])

    def extend(
        self, tokens: Sequence[int], plan: kvcopy.Plan, first_row: int, kind: CopyKind
    ) -> None:
        """Adds ``tokens``, whose rows start at ``first_row`` in the sources of ``plan``."""
        first, count, began = len(self.tokens), len(tokens), time.perf_counter()
        path = plan.run(first_row, first, count)
        if count and (copies := _recorded.get()) is not None:
            seconds = time.perf_counter() - began
            copies.append(Copy(kind, first, count, self.bytes_per_token * count, seconds, path))
        self.tokens += tokens

    def take(self, other: "KVCache", count: int) -> None:
        """Replaces the content with the first ``count`` tokens of ``other``."""
        self.tokens = []
        self.long_rope = other.long_rope
        self.extend(other.tokens[:count], self.plan_from(other.arrays), 0, "window")

    def snapshot(self) -> "KVCache":
        """A copy with no unused slots."""
        copy = KVCache.empty(self.tensors, len(self.tokens))
        copy.take(self, len(self.tokens))
        return copy

    def reusable(self, tokens: list[int], long_rope: bool) -> int:
        """How many leading ``tokens`` have their rows here."""
        return shared_length(self.tokens, tokens) if long_rope == self.long_rope else 0


def shared_length(first: list[int], second: list[int]) -> int:
    """The length of the common prefix. List comparison runs in C, so halve rather than walk."""
    low, high = 0, min(len(first), len(second))
    middle = high
    while low < high:
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    return low
