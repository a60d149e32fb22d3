"""Which fixed shapes a pipeline has, and which of them a call should use. Integers only."""

from collections.abc import Collection
from dataclasses import dataclass
from math import ceil, inf

from pipeline.graph.static import Graphs, Shape
from pipeline.runtime.memory import Memory, context_limit
from pipeline.runtime.profile import Profile, Role

_WINDOW_STEP = 64
_SPARE_BYTES = 50 << 20  # of weights, in models that are kept for other windows
_LOAD_COST = 350  # in rows: what it takes to load a compiled model from disk
_RUNG_WORTH_LOADING = 1024  # prompt tokens
_WIDEST_FOR_DRAFTS = 16  # rows; few drafts are long enough to pay for more


@dataclass(frozen=True)
class Shapes:
    decode_rows: int
    prefill_rows: int
    bulk_rows: int  # for long prompts; the same as prefill_rows where one model serves all
    windows: tuple[int, ...]
    max_context: int
    spare_stages: float  # of other windows, that may stay in memory
    overhead: float
    # The clock may choose between models only where the choice cannot change a reply.
    follow_timings: bool

    @property
    def rows(self) -> list[int]:
        """The tokens per call of each compiled model that a window has, narrowest first."""
        return sorted({self.decode_rows, self.prefill_rows, self.bulk_rows})

    @property
    def head(self) -> Shape:
        return Shape(self.decode_rows)

    @property
    def bodies(self) -> list[Shape]:
        return [Shape(rows, window) for window in self.windows for rows in self.rows]

    def role(self, shape: Shape) -> Role:
        if shape == self.head:
            return "head"
        return "decode" if shape.rows == self.decode_rows else "prefill"

    def cost(self, rows: int) -> float:
        return self.overhead + rows

    def window_for(self, slots: int) -> int:
        return next(window for window in self.windows if window >= slots)

    def prefill_window(self, start: int, end: int) -> int:
        """A long prompt climbs the ladder; a short one goes straight to the window it ends in."""
        return self.window_for(min(end, start + _RUNG_WORTH_LOADING))

    def prefill_call(self, tokens: int, loaded: Collection[int]) -> int:
        """The rows of the first of the cheapest calls that take ``tokens`` through the model."""

        def total(rows: int) -> float:
            whole, rest = divmod(tokens, rows)
            finishers = {rows, *loaded} if whole else {rows}
            tail = min(ceil(rest / other) * self.cost(other) for other in finishers)
            return whole * self.cost(rows) + tail + (0 if rows in loaded else _LOAD_COST)

        return min(self.rows, key=total)


def choose_shapes(
    graphs: Graphs,
    profile: Profile,
    memory: Memory,
    *,
    max_context: int | None,
    prefill_rows: int | None,
    decode_rows: int | None,
    speculate: bool,
) -> Shapes:
    geometry, defaults = graphs.geometry, profile.rows(graphs.geometry)
    follow_timings = profile.form.scatter and not (
        decode_rows or prefill_rows or geometry.has_experts
    )
    bulk_rows = prefill_rows or defaults.bulk or defaults.prefill
    prefill_rows = prefill_rows or defaults.prefill
    # A third copy of the weights is a luxury: all three may take a third of the memory.
    if not profile.shares_weights and 3 * geometry.weight_bytes > memory.total / 3:
        prefill_rows = bulk_rows
    lone = defaults.lone_decode if prefill_rows > _WIDEST_FOR_DRAFTS else None
    decode_rows = decode_rows or (lone or defaults.decode if speculate else defaults.plain)

    models = len({decode_rows, prefill_rows, bulk_rows})
    limit = context_limit(graphs, profile, memory, max_context, models, bulk_rows)
    rounded = ceil(limit / _WINDOW_STEP) * _WINDOW_STEP
    top = rounded + _WINDOW_STEP if rounded + _WINDOW_STEP in profile.windows else rounded
    return Shapes(
        decode_rows=decode_rows,
        prefill_rows=prefill_rows,
        bulk_rows=bulk_rows,
        windows=(*(window for window in profile.windows if window < top), top),
        max_context=limit,
        spare_stages=inf if profile.shares_weights else _SPARE_BYTES // geometry.weight_bytes,
        overhead=defaults.overhead,
        follow_timings=follow_timings,
    )
