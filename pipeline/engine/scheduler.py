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
# In a batch a spare row is not free: its sequence then needs a slower attention kernel.
_LEAST_CHANCE_IN_A_BATCH = 0.5
_OLDEST_PROMPT_EVERY = 4  # steps. In the others, the shortest goes first.
_CALLS_TO_TIME = 4
_SIMILAR_LENGTHS = 256  # tokens: calls up to here are timed together, and then by powers of two


@dataclass(frozen=True)
class Demand:
    """What one sequence could compute next."""

    start: int  # the tokens in its cache
    known: int  # the tokens that follow those
    decodes: bool = False
    chances: Sequence[float] = ()  # of each draft after them, if those before it are right
    arrival: int = 0
    needed: float = inf  # the tokens until a shorter prompt that waits for this one is done


@dataclass(frozen=True)
class Step:
    rows: int  # of the graph
    counts: list[int]  # the tokens that each demand gets, which may be none


class Scheduler:
    def __init__(self, shapes: Shapes, rope_switch: int | None, follow_timings: bool) -> None:
        """The clock may choose between graphs only where the choice cannot change a reply."""
        self._shapes = shapes
        self._rope_switch = rope_switch
        self._follow_timings = follow_timings
        wider = [n for n in shapes.prefill_rows if shapes.decode_rows < n <= _WIDEST_FOR_DRAFTS]
        self._decode_rows = [shapes.decode_rows, *wider[:1]]
        self._timings: dict[tuple[int, int], tuple[int, float]] = {}  # calls, and the best time
        self._steps = 0

    def schedule(self, demands: Sequence[Demand]) -> Step:
        """Decoding sequences are served in the order given, so the caller rotates them."""
        self._steps += 1
        least = _LEAST_CHANCE_IN_A_BATCH if len(demands) > 1 else 0
        drafts = sorted(
            (-survival, index)
            for index, demand in enumerate(demands)
            for survival in accumulate(demand.chances, mul)
            if survival >= least
        )
        decoding = [index for index, demand in enumerate(demands) if demand.decodes]
        prompts = [index for index, demand in enumerate(demands) if not demand.decodes]
        by_age = self._steps % _OLDEST_PROMPT_EVERY == 0
        prompts.sort(
            key=lambda i: (
                0 if by_age else min(demands[i].known, demands[i].needed),
                demands[i].arrival,
            )
        )
        prompt_tokens = sum(demands[index].known for index in prompts)
        forced = [index for chance, index in drafts if chance == -1]

        if prompts:
            tokens = len(decoding) + len(forced) + prompt_tokens
            rows = _cheapest(tuple(self._shapes.rows), self._shapes.balance, tokens)
        else:
            gains = [1.0] * len(decoding) + [-chance for chance, _ in drafts]
            costs = self._decode_costs(demands)
            rows = max(costs, key=lambda rows: sum(gains[:rows]) / costs[rows])

        # Prompts get at least half of the rows, however many sequences decode.
        counts, for_prompts = [0] * len(demands), min(prompt_tokens, (rows + self._steps % 2) // 2)
        for index in (decoding + forced)[: rows - for_prompts]:
            counts[index] += 1
        for index in prompts:
            counts[index] = min(demands[index].known, rows - sum(counts))
        for _, index in drafts[len(forced) :][: rows - sum(counts)]:
            counts[index] += 1
        return Step(rows, counts)

    def has_spare_rows(self, sequences: int) -> bool:
        """Whether guessing drafts could pay, when so many decode."""
        return sequences < self._decode_rows[-1]

    def draft_room(self, start: int, tokens_allowed: int) -> int:
        """How many drafts may follow the token at ``start`` within its window and the limits."""
        shapes = self._shapes
        end = min(shapes.window_for(start + 1), shapes.max_context, start + tokens_allowed)
        if self._rope_switch and start < self._rope_switch:
            end = min(end, self._rope_switch)
        return min(end - start - 1, self._decode_rows[-1] - 1, _LONGEST_DRAFT)

    def record(self, rows: int, start: int, seconds: float) -> None:
        """The time of a call for one sequence."""
        key = rows, _length_bucket(start)
        calls, best = self._timings.get(key, (0, inf))
        self._timings[key] = calls + 1, min(best, seconds)

    def _decode_costs(self, demands: Sequence[Demand]) -> dict[int, float]:
        if len(demands) > 1:
            return {rows: _cost(self._shapes.balance, rows) for rows in self._shapes.rows}
        bucket = _length_bucket(demands[0].start)
        timed = {rows: self._timings.get((rows, bucket), (0, inf)) for rows in self._decode_rows}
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
