"""Caches of other recent conversations, so that a side request does not cost a chat its own."""

from pipeline.runtime.cache import KVCache

_WORTH_KEEPING = 16  # tokens; fewer are as quick to compute again


class Shelf:
    def __init__(self, budget_bytes: int) -> None:
        self._budget = budget_bytes
        self._caches: list[KVCache] = []  # least recently used first

    def best(self, tokens: list[int], long_rope: bool, beat: int) -> tuple[KVCache, int] | None:
        """The cache that holds the most of ``tokens`` and that number, if it is above ``beat``."""
        lengths = [cache.reusable(tokens, long_rope) for cache in self._caches]
        if max(lengths, default=0) <= beat:
            return None
        index = lengths.index(max(lengths))
        self._caches.append(self._caches.pop(index))
        return self._caches[-1], lengths[index]

    def keep(self, cache: KVCache, surviving: int) -> None:
        """Copies ``cache``, which is about to lose all but its ``surviving`` first tokens."""
        count = len(cache.tokens)
        size = cache.bytes_per_token * count
        if count - surviving < _WORTH_KEEPING or size > self._budget:
            return
        if self.best(cache.tokens, cache.long_rope, beat=count - 1):
            return
        # An earlier state of the same conversation has little that this one lacks.
        self._caches = [
            kept
            for kept in self._caches
            if len(kept.tokens) - cache.reusable(kept.tokens, kept.long_rope) >= _WORTH_KEEPING
        ]
        while sum(kept.size for kept in self._caches) + size > self._budget:
            del self._caches[0]
        self._caches.append(cache.snapshot())

    def clear(self) -> None:
        self._caches = []
