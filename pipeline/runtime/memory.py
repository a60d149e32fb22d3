"""How much memory this process may use, and the context that fits in it."""

from dataclasses import dataclass
from pathlib import Path

import psutil

from pipeline.errors import InvalidInput
from pipeline.graph.static import Graphs
from pipeline.runtime.profile import Profile

_RUNTIME_BYTES = 500 << 20
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Memory:
    total: int
    available: int

    @classmethod
    def now(cls) -> "Memory":
        system = psutil.virtual_memory()
        limit = _CONTAINER_LIMIT.read_text("ascii").strip() if _CONTAINER_LIMIT.exists() else ""
        total = min(system.total, int(limit)) if limit.isdigit() else system.total
        return cls(total, min(system.available, total))


def context_limit(
    graphs: Graphs, profile: Profile, memory: Memory, wanted: int | None, models: int, rows: int
) -> int:
    """``wanted`` if it is possible, or else the default, for ``models`` of up to ``rows`` rows."""
    geometry = graphs.geometry
    cache_bytes = sum(tensor.bytes_per_token for tensor in graphs.cache_tensors)
    if wanted is None:
        # Moving up holds a cache and one of at most half its size. The CPU also gives a model a
        # buffer of the cache's size until its first call.
        weight_copies, caches = (1, 1.5) if profile.shares_weights else (models, 2)
        spare = memory.available - weight_copies * geometry.weight_bytes - _RUNTIME_BYTES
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
    if wanted * cache_bytes > memory.total:
        raise InvalidInput(
            f"max_context={wanted:,} needs {wanted * cache_bytes / 1e9:.1f} GB for the KV cache, "
            f"and this machine has {memory.total / 1e9:.1f} GB. Lower it, or use kv='int8'."
        )
    return wanted
