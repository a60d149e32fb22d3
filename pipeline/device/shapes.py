"""The fixed shapes that a pipeline has."""

from dataclasses import dataclass
from math import ceil, inf

from pipeline.config import Config
from pipeline.device.kv_cache import BLOCK_SIZE
from pipeline.device.memory import Memory, context_limit
from pipeline.device.profile import Profile
from pipeline.graph.static import Graphs

_WINDOW_STEP = 64


@dataclass(frozen=True)
class Shapes:
    decode_rows: int
    prefill_rows: tuple[int, ...]  # narrowest first
    windows: tuple[int, ...]  # the numbers of slots that a call can attend over
    max_context: int
    balance: float  # as in the profile's rows
    cache_budget: float = inf  # bytes, for the running KV caches and the kept ones together
    shares_window: bool = False  # a call reads one cache, which must hold all of its sequences
    head_rows: int = 1  # the most rows whose logits the CPU computes at once

    @property
    def rows(self) -> list[int]:
        """The tokens per call of each graph, narrowest first."""
        return sorted({self.decode_rows, *self.prefill_rows})

    def window_for(self, slots: int) -> int:
        return next(window for window in self.windows if window >= slots)


def choose_shapes(graphs: Graphs, profile: Profile, config: Config, memory: Memory) -> Shapes:
    defaults = profile.rows(graphs.geometry)
    decode_rows, prefill_rows = defaults.decode, defaults.prefill
    if config.speculate:
        decode_rows = defaults.drafting_decode or decode_rows
        prefill_rows = (defaults.drafts, *prefill_rows) if defaults.drafts else prefill_rows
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
