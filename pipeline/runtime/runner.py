"""Takes tokens through the compiled models, and computes nothing that the cache already holds."""

import time
from collections.abc import Callable, Iterator, Sequence
from weakref import WeakValueDictionary

import numpy as np

from pipeline.graph.static import Graphs
from pipeline.runtime.cache import KVCache
from pipeline.runtime.compiler import Compiler
from pipeline.runtime.profile import Profile
from pipeline.runtime.shapes import Shapes
from pipeline.runtime.shelf import Shelf
from pipeline.runtime.stages import Stages

Progress = Callable[[int, int], None]

_REPLY_ROOM = 32  # a window that a reply leaves at once is not worth loading
_TURN_ROOM = 128  # better to move up while the user types than in the middle of a reply
_OVERSIZE_CALLS = 300  # in too large a window, these waste about what a change of window costs
_WIDEST_WARM_UP = 16  # rows; a turn that arrives during a wider call would wait too long
_CALLS_WORTH_HUGE_PAGES = 400  # by then a model has lost about the time that moving it takes


class Runner:
    """For one thread at a time."""

    def __init__(
        self, graphs: Graphs, profile: Profile, shapes: Shapes, compiler: Compiler, shelf: Shelf
    ) -> None:
        self.graphs = graphs
        self.profile = profile
        self.shapes = shapes
        self.stages = Stages(compiler, graphs, shapes)
        self._shelf = shelf
        self._oversize_calls = 0
        self._caches: WeakValueDictionary[int, KVCache] = WeakValueDictionary()
        self.cache = self._cache_for(shapes.windows[0])

    def holds(self, tokens: list[int]) -> bool:
        """Whether the last of ``tokens`` is all that is missing from the cache."""
        cache = self.cache
        return cache.long_rope == self._is_long(len(tokens)) and cache.tokens == tokens[:-1]

    def reuse(self, tokens: list[int], reply_room: int = _REPLY_ROOM) -> int:
        """Keeps or brings back all the rows of ``tokens`` that exist, and returns their number.

        The last token is left out, because its logits are wanted.
        """
        wanted, long_rope = tokens[:-1], self._is_long(len(tokens))
        source, count = self.cache, self.cache.reusable(wanted, long_rope)
        shelved = self._shelf.best(wanted, long_rope, beat=count)
        self._shelf.keep(self.cache, surviving=count)
        source, count = shelved or (source, count)
        self._move(source, count, self._starting_window(count, self._slots(tokens, reply_room)))
        self.cache.long_rope = long_rope
        return count

    def prefill(
        self, tokens: list[int], progress: Progress, reply_room: int = _REPLY_ROOM
    ) -> np.ndarray:
        """Computes what ``reuse`` left of ``tokens``, and returns the last one's logits."""
        first = len(self.cache.tokens)
        progress(0, len(tokens) - first)
        while (start := len(self.cache.tokens)) < len(tokens):
            if start == self.cache.window:
                self._grow(self.shapes.prefill_window(start, self._slots(tokens, reply_room)))
            window = self.cache.window
            count = min(len(tokens), window) - start
            rows = self.shapes.prefill_call(count, self.stages.loaded_rows(window))
            hidden = self._run_and_commit(tokens[start : start + min(rows, count)], rows, tokens)
            progress(len(self.cache.tokens) - first, len(tokens) - first)
        return next(self.stages.head.logits(hidden[-1:]))

    def draft_room(self) -> int:
        """How many drafts may follow the next token without passing a window, switch or limit."""
        length = len(self.cache.tokens) + 1
        end = min(max(self.cache.window, self.shapes.window_for(length)), self.shapes.max_context)
        switch = self.graphs.geometry.rope_switch
        return (min(end, switch) if switch and length <= switch else end) - length

    def decode_costs(self) -> dict[int, float]:
        """The rows of each model that can check drafts, and the relative time of a call to it."""
        choices = (self.shapes.decode_rows, max(self.shapes.decode_rows, self.shapes.prefill_rows))
        timed = {rows: self.stages.seconds(rows, self.cache.window) for rows in choices}
        if self.shapes.follow_timings and all(timed.values()):
            return timed
        return {rows: self.shapes.cost(rows) for rows in choices}

    def decode(self, tokens: Sequence[int], rows: int) -> Iterator[np.ndarray]:
        """Runs a token and its drafts in one call, and yields the logits that follow each.

        A token is committed when its logits are asked for, so rejected drafts never are.
        """
        length = len(self.cache.tokens) + 1
        if length > self.cache.window:
            self._grow(self.shapes.window_for(length))
        oversize = self.cache.window > self.shapes.window_for(length)
        self._oversize_calls = self._oversize_calls + 1 if oversize else 0
        stage = self.stages.get(rows, self.cache.window)
        hidden = stage.run(self.cache, tokens, length)
        if stage.calls > _CALLS_WORTH_HUGE_PAGES:  # a little in each step, so no reply pauses
            deadline = time.perf_counter() + stage.best_seconds / 20
            self.stages.gather_huge_pages(lambda: time.perf_counter() < deadline)
        for row, logits in enumerate(self.stages.head.logits(hidden)):
            stage.commit(tokens[row : row + 1], row, "decode")
            yield logits

    def all_logits(self, tokens: list[int]) -> Iterator[np.ndarray]:
        """Each token's logits, computed afresh by the prefill model."""
        self._shelf.keep(self.cache, surviving=0)
        self._move(self.cache, 0, self.shapes.window_for(len(tokens)))
        self.cache.long_rope = self._is_long(len(tokens))
        rows = self.shapes.bulk_rows
        for start in range(0, len(tokens), rows):
            hidden = self._run_and_commit(tokens[start : start + rows], rows, tokens)
            yield from self.stages.head.logits(hidden)

    def prepare(self, length: int, wanted: Callable[[], bool]) -> None:
        """Moves to the window for a turn after ``length`` tokens, and loads its models."""
        shapes, cached = self.shapes, len(self.cache.tokens)
        slots = min(max(length, cached) + _TURN_ROOM, shapes.max_context)
        window = shapes.prefill_window(cached, slots)
        self._move(self.cache, cached, window)
        _ = self.stages.head
        first = shapes.prefill_call(max(length - cached, 1), loaded=shapes.rows)
        # A wide model comes last, because it keeps its spare buffer until the turn calls it.
        needed = first, shapes.prefill_rows, shapes.decode_rows
        for rows in sorted(needed, key=lambda rows: rows > _WIDEST_WARM_UP):
            if wanted():
                stage = self.stages.get(rows, window)
                if rows <= _WIDEST_WARM_UP and cached < shapes.max_context and wanted():
                    stage.warm_up(self.cache)
        self.stages.gather_huge_pages(wanted)

    def adopt(self, saved: KVCache) -> None:
        """Continues from rows that were computed elsewhere."""
        count = len(saved.tokens)
        self._shelf.keep(self.cache, surviving=0)
        self._move(saved, count, self._starting_window(count, self._slots(saved.tokens)))

    def reset(self) -> None:
        self._shelf.clear()
        for cache in self._caches.values():
            cache.tokens = []
            for array in cache.arrays:  # a mask cannot hide an infinity
                array.fill(0)

    def _run_and_commit(self, chunk: list[int], rows: int, sequence: list[int]) -> np.ndarray:
        stage = self.stages.get(rows, self.cache.window)
        hidden = stage.run(self.cache, chunk, len(sequence))
        stage.commit(chunk, 0, "prefill")
        return hidden

    def _slots(self, tokens: list[int], reply_room: int = _REPLY_ROOM) -> int:
        return min(len(tokens) + min(reply_room, _REPLY_ROOM), self.shapes.max_context)

    def _starting_window(self, cached: int, slots: int) -> int:
        window, current = self.shapes.prefill_window(cached, slots), self.cache.window
        loaded = self.stages.loaded_rows(current) and not self.stages.loaded_rows(window)
        tolerable = window < current <= 2 * window and self._oversize_calls < _OVERSIZE_CALLS
        return current if loaded and tolerable else window

    def _grow(self, window: int) -> None:
        self._move(self.cache, len(self.cache.tokens), window)

    def _move(self, source: KVCache, count: int, window: int) -> None:
        target = self._cache_for(window)
        if target is source:
            del target.tokens[count:]
        else:
            target.take(source, count)
        self.cache = target

    def _cache_for(self, window: int) -> KVCache:
        """A loaded model holds on to its cache, so a window that still has one uses it again."""
        cache = self._caches.get(window)
        if cache is None:
            cache = KVCache.empty(self.graphs.cache_tensors, window, self.profile.allocate)
            self._caches[window] = cache
        return cache

    def _is_long(self, length: int) -> bool:
        switch = self.graphs.geometry.rope_switch
        return switch is not None and length > switch
