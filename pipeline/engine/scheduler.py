"""Decides what the next call computes, and in which graph. It touches no tensor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import inf

from pipeline.device.shapes import Shapes, cheapest_rows
from pipeline.engine.costs import Costs

_LONGEST_DRAFT = 31
# Beside a prompt a spare row is not free: its sequence then needs a slower attention kernel.
_LEAST_CHANCE_BESIDE_A_PROMPT = 0.5
_SURE, _UNSURE = 0.85, 0.15  # a predictor's guesses are modelled as a mix of these two chances
# Beside a guess with the chance p, an alternative is right with about this times p * (1 - p).
_ALTERNATIVE_SHARE = 0.6
_LOOK_AHEAD = 5  # guesses
_OLDEST_PROMPT_EVERY = 4  # steps. In the others, the shortest goes first.


@dataclass(frozen=True)
class Demand:
    """What one sequence could compute next."""

    start: int  # the tokens in its cache
    known: int  # the tokens that follow those
    decodes: bool = False
    chances: Sequence[float] = ()  # that each draft after them is kept, the likeliest first
    arrival: int = 0
    needed: float = inf  # the tokens left of a shorter prompt that waits for this one's prefix


@dataclass(frozen=True)
class Step:
    rows: int  # of the graph
    counts: list[int]  # the tokens that each demand gets, which may be none


class Scheduler:
    def __init__(self, shapes: Shapes, rope_switches: Sequence[int], costs: Costs) -> None:
        self._shapes, self._rope_switches, self.costs = shapes, rope_switches, costs
        self._decode_rows = shapes.drafting_rows
        self._steps = 0

    def schedule(self, demands: Sequence[Demand], limit: int | None = None) -> Step:
        """Decoding sequences are served in the order given, so the caller rotates them.

        ``limit`` is the largest window that is ready.
        """
        shapes = self._shapes
        limit, cached = limit or shapes.windows[-1], sum(demand.start for demand in demands)
        self._steps += 1
        drafts = sorted(  # (-chance, demand), so the likeliest comes first
            (-chance, index) for index, demand in enumerate(demands) for chance in demand.chances
        )
        decoding = [index for index, demand in enumerate(demands) if demand.decodes]
        if len(decoding) == len(demands):
            row_counts = (
                shapes.prompt_rows(cached, 0, limit) if len(demands) > 1 else self._decode_rows
            )
            return self._fastest(demands, drafts, row_counts)
        drafts = [draft for draft in drafts if -draft[0] >= _LEAST_CHANCE_BESIDE_A_PROMPT]
        prompts = [index for index, demand in enumerate(demands) if not demand.decodes]
        by_age = self._steps % _OLDEST_PROMPT_EVERY == 0
        prompts.sort(
            key=lambda i: (
                0 if by_age else min(demands[i].known, demands[i].needed),
                demands[i].arrival,
            )
        )
        known = [min(demand.known, limit - demand.start) for demand in demands]
        prompt_tokens = sum(known[index] for index in prompts)
        forced = [index for chance, index in drafts if chance == -1]  # certain, by a grammar
        tokens = len(decoding) + len(forced) + prompt_tokens
        rows = cheapest_rows(shapes.prompt_rows(cached, tokens, limit), shapes.balance, tokens)

        # Prompts get at least half of the rows, however many sequences decode.
        counts, for_prompts = [0] * len(demands), min(prompt_tokens, (rows + self._steps % 2) // 2)
        for index in (decoding + forced)[: rows - for_prompts]:
            counts[index] += 1
        for index in prompts:
            counts[index] = min(known[index], rows - sum(counts))
        for _, index in drafts[len(forced) :][: rows - sum(counts)]:
            counts[index] += 1
        return Step(rows, counts)

    def has_spare_rows(self, sequences: int) -> bool:
        """Whether guessing drafts could pay, when so many decode."""
        return sequences < self._decode_rows[-1]

    def guess_pays(
        self,
        start: int,
        sequences: int,
        cost: float,
        chances: Sequence[float],
        reach: float,
        usual: float,
    ) -> bool:
        """Whether one more guess, which takes ``cost``, is likely to speed a sequence up.

        It has drafts with these ``chances``, and their chain holds with the chance ``reach``.
        Further guesses would have the ``usual`` chance.
        """
        times = []  # for each number of drafts, if all the sequences have as many
        for count in range(1, self._decode_rows[-1] // sequences + 1):
            rows = next(rows for rows in self._decode_rows if rows >= count * sequences)
            times.append(self.costs.layers(rows) / sequences + self.costs.attention(start, count))

        def steps(
            chances: Sequence[float], reach: float, most: int
        ) -> Iterator[tuple[float, float]]:
            """The tokens and the time of each step that up to ``most`` usual guesses lead to."""
            for guesses in range(most + 1):
                tokens = accumulate(sorted(chances, reverse=True), initial=1.0)
                yield from zip(tokens, (time + guesses * cost for time in times), strict=False)
                chances, reach = _extended(chances, reach, usual)

        rate = max(tokens / time for tokens, time in steps([], 1, _LOOK_AHEAD))

        def gain(chances: Sequence[float], reach: float, most: int = _LOOK_AHEAD - 1) -> float:
            """The best step's expected tokens, less those that its time would give at ``rate``."""
            return max(tokens - rate * time for tokens, time in steps(chances, reach, most))

        # A guess also shows whether it is worth a row, so it pays even if few are sure.
        sure = min(max((usual - _UNSURE) / (_SURE - _UNSURE), 0), 1)
        if_sure, if_unsure = (gain(*_extended(chances, reach, each)) for each in (_SURE, _UNSURE))
        return sure * if_sure + (1 - sure) * if_unsure - rate * cost > gain(chances, reach, 0)

    def draft_room(self, start: int, tokens_allowed: int) -> int:
        """How many drafts may follow the token at ``start`` within its window and the limits."""
        shapes = self._shapes
        end = min(shapes.window_for(start + 1), shapes.max_context, start + tokens_allowed)
        end = min([end, *(switch for switch in self._rope_switches if switch > start)])
        return min(end - start - 1, self._decode_rows[-1] - 1, _LONGEST_DRAFT)

    def _fastest(
        self, demands: Sequence[Demand], drafts: list[tuple[float, int]], row_counts: Sequence[int]
    ) -> Step:
        """The step that is expected to give the most tokens for its time."""
        costs, best, best_rate = self.costs, Step(0, []), 0.0
        for rows in row_counts:
            served = min(rows, len(demands))
            counts = [1] * served + [0] * (len(demands) - served)
            tokens = float(served)
            time = costs.layers(rows) + sum(costs.attention(d.start, 1) for d in demands[:served])
            for chance, index in [(0.0, -1), *drafts[: rows - served]]:
                if index >= 0:
                    start, count = demands[index].start, counts[index]
                    time += costs.attention(start, count + 1) - costs.attention(start, count)
                    counts[index], tokens = count + 1, tokens - chance
                if tokens / time > best_rate:
                    best, best_rate = Step(rows, list(counts)), tokens / time
        return best


def _extended(chances: Sequence[float], reach: float, chance: float) -> tuple[list[float], float]:
    """The drafts' chances, and their chain's, after one more guess with this ``chance``."""
    reach *= chance
    return [*chances, reach, reach * (1 - chance) * _ALTERNATIVE_SHARE], reach
