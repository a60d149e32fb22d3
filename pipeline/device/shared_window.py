"""The cache that a model with inline attention reads, where it cannot read a sequence's own.

That is so for a prefill model, whose cache has another size, for several sequences in one call, and
for a cache in the CPU's blocks.
"""

import weakref
from dataclasses import dataclass

import numpy as np

from pipeline.device.kv_cache import KVCache, shared_length


@dataclass
class _Placed:
    tokens: list[int]
    rope_step: int
    slots: np.ndarray  # of each of those tokens


class SharedWindow:
    """Copies of each sequence's rows, in the order in which they came. Masks tell them apart."""

    def __init__(self, cache: KVCache) -> None:
        self.cache = cache
        self._placed: weakref.WeakKeyDictionary[KVCache, _Placed] = weakref.WeakKeyDictionary()
        self._used = 0

    def place(self, caches: list[KVCache]) -> list[np.ndarray]:
        """Copies in the rows that are new. Returns the slots of each cache's tokens."""
        held = list(map(self._slots_held, caches))
        if self._used + sum(len(c.tokens) for c in caches) - sum(map(len, held)) > self.cache.slots:
            self._placed.clear()
            self._used, held = 0, [slots[:0] for slots in held]
        for cache, slots in zip(caches, held, strict=True):
            start, stop, first_slot = len(slots), len(cache.tokens), self._used
            self._used += stop - start
            for own, shared in zip(cache.layers, self.cache.layers, strict=True):
                shared.place(own, start, stop, first_slot)
            slots = np.concatenate([slots, np.arange(first_slot, self._used)])
            self._placed[cache] = _Placed(list(cache.tokens), cache.rope_step, slots)
        return [self._placed[cache].slots for cache in caches]

    def _slots_held(self, cache: KVCache) -> np.ndarray:
        placed = self._placed.get(cache)
        if placed is None or placed.rope_step != cache.rope_step:
            return np.arange(0)
        # One that has been cut back may need rows that a sliding window had dropped.
        went_on = shared_length(placed.tokens, cache.tokens) == len(placed.tokens)
        return placed.slots if went_on else placed.slots[:0]
