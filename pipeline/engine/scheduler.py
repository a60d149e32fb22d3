"""Decides what the next call computes, and in which graph. Integers only."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from math import hypot, inf
from operator import mul

from pipeline.device.shapes import Shapes

_LONGEST_DRAFT = 31
_WIDEST_FOR_DRAFTS = 16  # rows; few drafts are long enough to pay for more
_CALLS_TO_TIME = 4
_SIMILAR_LENGTHS = 256  # tokens: calls up to here are timed together, and then by powers of two


@dataclass(frozen=True)
class Step:
    """``count`` tokens, from position ``start`` on, in a graph of ``rows`` rows."""

    start: int
    count: int
    rows: int
    window: int


class Scheduler:
    def __init__(self, shapes: Shapes, rope_switch: int | None, follow_timings: bool) -> None:
        """The clock may choose between graphs only where the choice cannot change a reply."""
        self._shapes = shapes
        self._rope_switch = rope_switch
        self._follow_timings = follow_timings
        wider = [n for n in shapes.prefill_rows if shapes.decode_rows < n <= _WIDEST_FOR_DRAFTS]
        self._decode_rows = [shapes.decode_rows, *wider[:1]]
        self._timings: dict[tuple[int, int], tuple[int, float]] = {}  # calls, and the best time

    def prefill(self, start: int, length: int) -> Step:
        """The next call for a prompt of ``length`` tokens, of which ``start`` are cached."""
        rows = _cheapest(tuple(self._shapes.rows), self._shapes.balance, length - start)
        return self._step(start, min(rows, length - start), rows)

    def draft_room(self, start: int, tokens_allowed: int) -> int:
        """How many drafts may follow the token at ``start`` within its window and the limits."""
        shapes = self._shapes
        end = min(shapes.window_for(start + 1), shapes.max_context, start + tokens_allowed)
        if self._rope_switch and start < self._rope_switch:
            end = min(end, self._rope_switch)
        return min(end - start - 1, self._decode_rows[-1] - 1, _LONGEST_DRAFT)

    def decode(self, start: int, chances: Sequence[float]) -> Step:
        """The call that should give the most tokens for its time, given each draft's chance."""
        survival, costs = list(accumulate(chances, mul)), self._decode_costs(start)
        rows = max(costs, key=lambda rows: (1 + sum(survival[: rows - 1])) / costs[rows])
        return self._step(start, min(rows, 1 + len(chances)), rows)

    def record(self, step: Step, seconds: float) -> None:
        key = step.rows, _length_bucket(step.start)
        calls, best = self._timings.get(key, (0, inf))
        self._timings[key] = calls + 1, min(best, seconds)

    def _step(self, start: int, count: int, rows: int) -> Step:
        return Step(start, count, rows, self._shapes.window_for(start + count))

    def _decode_costs(self, start: int) -> dict[int, float]:
        timed = {
            n: self._timings.get((n, _length_bucket(start)), (0, inf)) for n in self._decode_rows
        }
        if self._follow_timings and all(calls >= _CALLS_TO_TIME for calls, _ in timed.values()):
            return {rows: best for rows, (_, best) in timed.items()}
        return {rows: _cost(self._shapes.balance, rows) for rows in self._decode_rows}


def _cost(balance: float, rows: int) -> float:
    """In rows. Reading the weights and the arithmetic overlap, in part."""
    return hypot(balance, rows)


def _cheapest(row_counts: tuple[int, ...], balance: float, tokens: int) -> int:
    """The rows of the first of the cheapest calls that take ``tokens`` through the model."""

    @cache
    def cost(tokens: int, graphs: int) -> tuple[float, int]:
        """With only the narrowest ``graphs``."""
        rows = row_counts[graphs - 1]
        whole, rest = divmod(tokens, rows)
        each = _cost(balance, rows)
        padded = (whole + bool(rest)) * each, rows
        if graphs == 1 or not rest:
            return padded
        tail, tail_rows = cost(rest, graphs - 1)
        return min(padded, (whole * each + tail, rows if whole else tail_rows))

    return cost(tokens, len(row_counts))[1]


def _length_bucket(length: int) -> int:
    return (length // _SIMILAR_LENGTHS).bit_length()
