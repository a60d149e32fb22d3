"""Owns every KV cache: those of running sequences, idle ones, and the prefix cache's snapshots."""

from functools import cache as memoised

from pipeline.device.executor import Executor
from pipeline.device.kv_cache import KVCache, Snapshot, State, cache_bytes, shared_length
from pipeline.device.routing import Router
from pipeline.engine.copies import record_copy
from pipeline.engine.prefix_cache import PrefixCache

_COPIES_FOR_A_TOKEN = 32  # computing one token takes about as long as copying this many
# Idle caches kept while sequences run. Reusing one saves page faults, and a copy of its prefix.
_MOST_IDLE = 16


class CachePool:
    """All of them share one memory budget. For one thread at a time."""

    def __init__(self, router: Router, spare_cache_bytes: int) -> None:
        executor, self._owner_for = router.executor, router.owner_for
        self._executor, self._shapes = executor, executor.shapes
        self._rope_step = executor.graphs.geometry.rope_step
        self._kept = PrefixCache(spare_cache_bytes)
        self._budget = self._shapes.cache_budget
        self._busy: list[KVCache] = []
        self._idle: list[KVCache] = []  # least recently used first
        self._latest: KVCache | None = None
        graphs, rows, slots = executor.graphs, self._shapes.rows[-1], self._shapes.cache_slots
        self._bytes_for = memoised(lambda size: size and cache_bytes(graphs, slots(size), rows))

    @property
    def latest(self) -> KVCache:
        """The one that was used last."""
        if self._latest is None:
            self.release(self._new(1, self._executor))
        assert self._latest is not None
        return self._latest

    def reusable(self, tokens: list[int]) -> int:
        """The length of the longest cached prefix that ``acquire`` could reuse."""
        return self._best(tokens, len(tokens) - 1)[1]

    def reserve(self, slots: int, cache: KVCache | None = None) -> bool:
        """Whether ``cache``, or a new one, may grow to ``slots`` within the budget.

        It always may if no other cache is busy.
        """
        window = self._shapes.window_for(slots)
        if cache is not None and window <= cache.widest_window:
            return True
        others = [each.widest_window for each in self._busy if each is not cache]
        if others and sum(map(self._bytes_for, [*others, window])) > self._budget:
            return False
        if cache is not None:
            cache.widest_window = window
            self._keep_within_budget()
        return True

    def acquire(self, tokens: list[int], most: int) -> KVCache:
        """A cache for a sequence, with the rows of up to ``most`` of its leading tokens."""
        wanted, rope_step = tokens[:most], self._rope_step(len(tokens))
        source, found = self._best(tokens, most)
        # Recurrent state gets a checkpoint where this prompt diverges: others may do so there too.
        recurrent = (each for each in self._states if each.checkpoints is not None)
        parting = max((shared_length(wanted, each.tokens) for each in recurrent), default=0)
        cache = max(self._idle, key=lambda idle: idle.reusable(wanted, rope_step), default=None)
        if cache is None:
            # With inline attention, a cache starts at the smallest window and grows by copying.
            slots = 1 if self._shapes.shares_window else len(tokens)
            cache, count = self._new(slots, self._executor), 0
        else:
            count = cache.reusable(wanted, rope_step)
            self._idle.remove(cache)
            self._kept.keep(cache, surviving=count, room=self._spare_bytes - self._memory(cache))
        self._busy.append(cache)
        if source is not None and (found - count) * _COPIES_FOR_A_TOKEN > found:
            try:
                cache = self._loaded(cache, source, found)
            except MemoryError:
                self.release(cache)
                raise
        else:
            cache.truncate(count)
            cache.rope_step = rope_step
        cache.want_checkpoints([parting] if parting > len(cache.tokens) else [])
        cache.widest_window = max(cache.widest_window, self._shapes.window_for(len(tokens)))
        self._keep_within_budget()
        return cache

    def fitted(self, cache: KVCache, slots: int, owner: Executor | None = None) -> KVCache:
        """``cache``, or a copy in the layout of ``owner``, for a call that ends at ``slots``."""
        owner = owner or self._executor
        if not owner.takes(cache, owner.shapes.window_for(slots)):
            cache = self._loaded(cache, cache, len(cache.tokens), slots, owner)
        self._latest = cache
        return cache

    def release(self, cache: KVCache, is_latest: bool = False) -> None:
        if cache in self._busy:
            self._busy.remove(cache)
        self._idle.append(cache)
        self._latest = cache if is_latest else self._latest or cache

    def limit(self, budget: float) -> None:
        self._budget = budget
        self._keep_within_budget()

    def trim(self) -> None:
        """Gives up the idle caches that no new sequence is likely to take."""
        while len(self._idle) > (_MOST_IDLE if self._busy else 1):
            self._give_up_idle()

    def adopt(self, saved: Snapshot) -> None:
        """Continues from rows that were computed elsewhere."""
        cache = self._loaded(self.acquire([], most=0), saved, len(saved.tokens))
        cache.prompt_length = len(saved.tokens)
        self.release(cache, is_latest=True)

    def reset(self) -> None:
        """No cache may be busy. One keeps its memory, because getting it again takes longer."""
        self._kept.clear()
        self._idle = [self.latest]
        self.latest.clear()

    @property
    def _states(self) -> list[State]:
        return [*self._idle, *self._busy, *self._kept.states]

    @property
    def _spare_bytes(self) -> float:
        return self._budget - sum(map(self._memory, self._busy + self._idle))

    def _keep_within_budget(self) -> None:
        while self._idle and self._spare_bytes < 0:
            self._give_up_idle()
        self._kept.drop_down_to(self._spare_bytes)

    def _give_up_idle(self) -> None:
        cache = self._idle.pop(0)
        self._kept.keep(cache, self._best(cache.tokens, len(cache.tokens))[1], self._spare_bytes)
        if cache is self._latest:
            self._latest = next(reversed(self._busy + self._idle), None)

    def _memory(self, cache: KVCache) -> int:
        return self._bytes_for(cache.widest_window)

    def _best(self, tokens: list[int], most: int) -> tuple[State | None, int]:
        """The state with the longest reusable prefix of ``tokens[:most]``, and that length."""
        wanted, rope_step = tokens[:most], self._rope_step(len(tokens))
        found = [(state, state.reusable(wanted, rope_step)) for state in self._states]
        return max(found, key=lambda pair: pair[1], default=(None, 0))

    def _new(self, slots: int, owner: Executor) -> KVCache:
        """Beside busy caches it gets less than the whole context: Windows commits unused pages."""
        shapes = owner.shapes
        if not shapes.shares_window:
            slots = min(2 * slots, shapes.max_context) if self._busy else shapes.max_context
        return owner.new_cache(shapes.cache_slots(shapes.window_for(slots)))

    def _loaded(
        self,
        cache: KVCache,
        source: State,
        count: int,
        slots: int = 0,
        owner: Executor | None = None,
    ) -> KVCache:
        """Loads ``count`` tokens of ``source`` into ``cache``, or into a new one that fits."""
        owner = owner or self._owner_for(count)
        window = owner.shapes.window_for(slots or count)
        if not owner.takes(cache, window):
            place = self._busy.index(cache)
            larger = self._new(window, owner)
            larger.load(source, count)
            larger.want_checkpoints(
                cache.recurrent.wanted if cache.recurrent and source is cache else ()
            )
            self._busy[place] = larger
            larger.prompt_length, larger.widest_window = cache.prompt_length, cache.widest_window
            self._latest = larger if cache is self._latest else self._latest
            cache = larger
        else:
            cache.load(source, count)
        cache.widest_window = max(cache.widest_window, self._shapes.window_for(count))
        self._kept.touch(source)
        record_copy(cache, "window", 0)
        return cache
