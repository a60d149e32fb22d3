"""The fixed shapes that a pipeline has."""

from dataclasses import dataclass
from functools import cache
from itertools import count, takewhile
from math import ceil, inf

from pipeline.config import Config
from pipeline.device.kv_cache import BLOCK_SIZE
from pipeline.device.memory import Memory, context_limit
from pipeline.device.profile import Profile
from pipeline.graph.static import Graphs, Shape

_ALIGNMENT = 64  # slots. Intel's own pipeline attends over a multiple of this.
_WIDEST_FOR_DRAFTS = 16  # rows; few drafts are long enough to pay for more


@dataclass(frozen=True)
class Shapes:
    decode_rows: int
    prefill_rows: tuple[int, ...]  # narrowest first
    windows: tuple[int, ...]  # the numbers of tokens that a cache is made for
    max_context: int
    balance: float  # as in the profile's rows
    cache_budget: float = inf  # bytes, for the running KV caches and the kept ones together
    shares_window: bool = False  # a call reads one cache, which must hold all of its sequences
    head_rows: tuple[int, ...] = (1,)  # the numbers of rows whose logits the CPU computes at once

    @property
    def rows(self) -> list[int]:
        """The tokens per call of each graph, narrowest first."""
        return sorted({self.decode_rows, *self.prefill_rows})

    @property
    def drafting_rows(self) -> list[int]:
        """Those of the graphs that may take a single sequence's token and its drafts."""
        wider = [n for n in self.prefill_rows if self.decode_rows < n <= _WIDEST_FOR_DRAFTS]
        return [self.decode_rows, *wider]

    def window_for(self, slots: int) -> int:
        return next(window for window in self.windows if window >= slots)

    def models(self, window: int) -> list[Shape]:
        """Those with inline attention for this window. All attend over the same slots."""
        narrow = self._narrow_rows
        slots = _aligned(window + narrow)
        return [Shape(rows, slots) for rows in self.rows if rows <= max(narrow, window // 2)]

    def cache_slots(self, window: int) -> int:
        """The size of a sequence's cache. With inline attention, the decode model's own."""
        return self.models(window)[0].slots - self.decode_rows if self.shares_window else window

    def prompt_rows(self, cached: int, tokens: int, limit: int) -> tuple[int, ...]:
        """The rows that can take some of ``tokens``, in a window of up to ``limit``."""
        if not self.shares_window:
            return tuple(self.rows)
        # A wide call must be full, or it would attend over far more slots than are in use.
        fitting = (shape.rows for shape in self.models(limit) if cached <= shape.past)
        return tuple(rows for rows in fitting if rows <= max(self._narrow_rows, tokens))

    @property
    def _narrow_rows(self) -> int:
        """Every window has the graphs of up to this many rows."""
        return max(self.decode_rows, self.prefill_rows[0])


def choose_shapes(graphs: Graphs, profile: Profile, config: Config, memory: Memory) -> Shapes:
    defaults = profile.rows(graphs.geometry)
    decode_rows, prefill_rows = defaults.decode, defaults.prefill
    if config.speculate:
        decode_rows = defaults.drafting_decode or decode_rows
        prefill_rows = defaults.drafting_prefill or prefill_rows
    decode_rows = config.decode_rows or decode_rows
    prefill_rows = (config.prefill_rows,) if config.prefill_rows else prefill_rows
    limit = context_limit(graphs, profile, memory, config.max_context, max(prefill_rows))
    if graphs.form.call_out:
        windows = tuple(range(BLOCK_SIZE, limit + BLOCK_SIZE, BLOCK_SIZE))
    else:
        top, smallest = _aligned(limit), profile.windows[0]
        windows = (*takewhile(top.__gt__, (smallest << n for n in count())), top)
        prefill_rows = (prefill_rows[0], *(rows for rows in prefill_rows[1:] if rows <= top // 2))
    return Shapes(
        decode_rows,
        prefill_rows,
        windows,
        limit,
        defaults.balance,
        memory.for_caches(graphs),
        shares_window=not graphs.form.call_out,
        head_rows=defaults.head,
    )


def _aligned(slots: int) -> int:
    return ceil(slots / _ALIGNMENT) * _ALIGNMENT


def cheapest_rows(row_counts: tuple[int, ...], balance: float, tokens: int) -> int:
    """The rows of the first call, in the cheapest way to split ``tokens`` into calls.

    ``row_counts`` ascend, and a call costs ``balance`` more than its rows.
    """

    @cache
    def cost(tokens: int, graphs: int) -> tuple[float, int]:
        """With only the narrowest ``graphs``."""
        rows = row_counts[graphs - 1]
        whole, rest = divmod(tokens, rows)
        each = balance + rows
        padded = (whole + bool(rest)) * each, rows
        if graphs == 1 or not rest:
            return padded
        tail, tail_rows = cost(rest, graphs - 1)
        return min(padded, (whole * each + tail, rows if whole else tail_rows))

    return cost(tokens, len(row_counts))[1]
