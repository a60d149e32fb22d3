"""The fixed shapes that a pipeline has."""

from dataclasses import dataclass
from functools import cache
from math import ceil, inf

from pipeline.config import Config
from pipeline.device.kv_cache import BLOCK_SIZE
from pipeline.device.memory import Memory, context_limit
from pipeline.device.profile import Profile
from pipeline.graph.static import Graphs

_WINDOW_STEP = 64
_WIDEST_FOR_DRAFTS = 16  # rows; few drafts are long enough to pay for more


@dataclass(frozen=True)
class Shapes:
    decode_rows: int
    prefill_rows: tuple[int, ...]  # narrowest first
    windows: tuple[int, ...]  # the numbers of slots that a call can attend over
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
        top = ceil(limit / _WINDOW_STEP) * _WINDOW_STEP
        windows = (*(window for window in profile.windows if window < top), top)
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


def cheapest_rows(row_counts: tuple[int, ...], balance: float, tokens: int) -> int:
    """The rows of the first of the cheapest calls that take ``tokens``.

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
