"""Which fixed shapes a pipeline has, and which of them a call should use. Integers only."""

from collections.abc import Collection
from dataclasses import dataclass
from math import ceil, inf

from pipeline.errors import InvalidInput
from pipeline.graph.static import Graphs
from pipeline.runtime.memory import Memory
from pipeline.runtime.profile import Profile, Role

_WINDOW_STEP = 64
_RUNTIME_BYTES = 500 << 20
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

    def role(self, rows: int) -> Role:
        return "decode" if rows == self.decode_rows else "prefill"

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

    copies = 1 if profile.shares_weights else len({decode_rows, prefill_rows, bulk_rows})
    spare = memory.available - copies * geometry.weight_bytes - _RUNTIME_BYTES
    limit = _context_limit(graphs, profile, max_context, bulk_rows, spare, memory.total)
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


def _context_limit(
    graphs: Graphs, profile: Profile, wanted: int | None, rows: int, spare: int, total: int
) -> int:
    geometry = graphs.geometry
    cache_bytes = sum(tensor.bytes_per_token for tensor in graphs.cache_tensors)
    if wanted is None:
        # Moving up holds a cache and one of half its size. The CPU also gives a model a buffer
        # of the cache's size until its first call.
        caches = 1.5 if profile.shares_weights else 2
        # Each stage has one layer's scores, keys and values in f32.
        layer = geometry.layers[0]
        scratch = 3 * 4 * (layer.heads * rows + 2 * layer.kv_heads * layer.key_size)
        per_slot = caches * cache_bytes + scratch
        fitting = [window for window in profile.windows if window * per_slot <= 0.8 * spare]
        return min(geometry.max_positions, max(fitting, default=profile.windows[0]) // 256 * 256)
    if wanted > geometry.max_positions:
        raise InvalidInput(
            f"max_context is {wanted:,}, but this model takes at most {geometry.max_positions:,}."
        )
    if wanted * cache_bytes > total:
        raise InvalidInput(
            f"max_context={wanted:,} needs {wanted * cache_bytes / 1e9:.1f} GB for the KV cache, "
            f"and this machine has {total / 1e9:.1f} GB. Lower it, or use kv='int8'."
        )
    return wanted
