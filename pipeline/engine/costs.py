"""Estimates a call's time, from measurements or else from the device's profile."""

from collections import defaultdict
from collections.abc import Sequence
from math import inf

from pipeline.device.kv_cache import BLOCK_SIZE
from pipeline.device.shapes import Shapes

_CALLS_TO_TIME, _FORGET_AFTER = 3, 200
_ATTENTION_BALANCE = 3  # the queries whose arithmetic takes as long as reading the cache does
_BLOCK_COST = 0.6  # of one query over one block, in rows of the layers


class Costs:
    """Keeps the best time of each kind of call, since compiling and other load only add time."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self._layers = _Timings(shapes.balance)  # by rows
        # The time per block: by the bit length of the number of blocks, and then by queries.
        self._attention: dict[int, _Timings] = defaultdict(lambda: _Timings(_ATTENTION_BALANCE))

    @property
    def are_timed(self) -> bool:
        """Whether costs are in seconds. Until enough calls are timed, their unit is one row."""
        return self._layers.unit < inf

    def record(self, rows: int, seconds: float, parts: Sequence[tuple[int, int, float]]) -> None:
        """``parts`` has each sequence's cached tokens, new tokens and seconds in attention."""
        self._layers.add(rows, seconds - sum(spent for *_, spent in parts))
        for start, count, spent in parts:
            self._attention[_blocks(start).bit_length()].add(count, spent / _blocks(start))

    def layers(self, rows: int) -> float:
        return self._layers.of(rows, unit=1)

    def attention(self, start: int, count: int) -> float:
        if self._shapes.shares_window:  # it is part of the layers
            return 0
        blocks, row = _blocks(start), self._layers.unit if self.are_timed else 1
        unit = _BLOCK_COST * row / (_ATTENTION_BALANCE + 1)
        if not self.are_timed:
            return blocks * unit * (_ATTENTION_BALANCE + count)
        return blocks * self._attention[blocks.bit_length()].of(count, unit)


class _Timings:
    """Best times by row count. An untimed count is estimated as ``unit * (balance + rows)``."""

    def __init__(self, balance: float) -> None:
        self._balance = balance
        self._timed: dict[int, tuple[int, float]] = {}  # calls, and the best time
        self._calls = 0
        self._last_calls: dict[int, int] = {}
        self.unit = inf  # the least that has been seen, so that an untried size gets its turn

    def add(self, rows: int, seconds: float) -> None:
        self._last_calls[rows] = self._calls = self._calls + 1
        if self._calls % _FORGET_AFTER == 0:  # retry sizes that bad timings may have ruled out
            recent = self._calls - _FORGET_AFTER
            self._timed = {n: t for n, t in self._timed.items() if self._last_calls[n] > recent}
        calls, best = self._timed.get(rows, (0, inf))
        self._timed[rows] = calls, best = calls + 1, min(best, max(seconds, 1e-9))
        if calls >= _CALLS_TO_TIME:
            self.unit = min(self.unit, best / (self._balance + rows))

    def of(self, rows: int, unit: float) -> float:
        """``unit`` serves until one has been timed."""
        calls, best = self._timed.get(rows, (0, inf))
        if calls >= _CALLS_TO_TIME:
            return best
        return (self.unit if self.unit < inf else unit) * (self._balance + rows)


def _blocks(start: int) -> int:
    return start // BLOCK_SIZE + 1
