"""A record of the copies into KV caches, for ``kvmap``."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from pipeline.device.kv_cache import KVCache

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


def record_copy(cache: KVCache, kind: CopyKind, start: int) -> None:
    """The rows from position ``start`` on have just arrived."""
    seconds = sum(layer.take_copy_seconds() for layer in cache.layers)
    if (copies := _recorded.get()) is not None and (count := len(cache.tokens) - start):
        size = cache.bytes_of(start, start + count)
        copies.append(Copy(kind, start, count, size, seconds, cache.layers[0].copy_path))
