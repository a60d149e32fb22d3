"""States of other recent conversations, so that a side request does not cost a chat its own."""

from pipeline.device.kv_cache import KVCache, Snapshot

_WORTH_KEEPING = 16  # tokens; fewer are as quick to compute again


class PrefixCache:
    def __init__(self, budget_bytes: int) -> None:
        self._budget: float = budget_bytes
        self._kept: list[Snapshot] = []  # least recently used first

    def best(self, tokens: list[int], long_rope: bool, beat: int) -> tuple[Snapshot, int] | None:
        """The state that holds the most of ``tokens`` and that number, if it is above ``beat``."""
        lengths = [kept.reusable(tokens, long_rope) for kept in self._kept]
        if max(lengths, default=0) <= beat:
            return None
        index = lengths.index(max(lengths))
        self._kept.append(self._kept.pop(index))
        return self._kept[-1], lengths[index]

    def keep(self, cache: KVCache, surviving: int) -> None:
        """Copies ``cache``, which is about to lose all but its ``surviving`` first tokens."""
        count = len(cache.tokens)
        if count - surviving < _WORTH_KEEPING or (size := cache.size) > self._budget:
            return
        if self.best(cache.tokens, cache.long_rope, beat=count - 1):
            return
        # An earlier state of the same conversation has little that this one lacks.
        self._kept = [
            kept
            for kept in self._kept
            if len(kept.tokens) - cache.reusable(kept.tokens, kept.long_rope) >= _WORTH_KEEPING
        ]
        self._drop_down_to(self._budget - size)
        self._kept.append(cache.snapshot())

    def limit(self, budget_bytes: float) -> None:
        """Lowers the budget, for memory that the running cache has taken."""
        self._budget = min(self._budget, max(budget_bytes, 0))
        self._drop_down_to(self._budget)

    def clear(self) -> None:
        self._kept = []

    def _drop_down_to(self, size: float) -> None:
        while sum(kept.size for kept in self._kept) > size:
            del self._kept[0]
