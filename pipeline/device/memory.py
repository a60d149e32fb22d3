"""How much memory this process may use, the context that fits in it, and a cache's allocation."""

import ctypes
import math
import mmap
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from pipeline.device.kv_cache import cache_bytes
from pipeline.device.profile import Profile
from pipeline.errors import InvalidInput
from pipeline.graph.static import Graphs

_RUNTIME_BYTES = 500 << 20
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which only version 1 names: the file of a limit, and the line of what is in use.
_GROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


@dataclass(frozen=True)
class Memory:
    total: int
    available: int

    @classmethod
    def now(cls) -> Memory:
        system = psutil.virtual_memory()
        limits = [(system.total, system.available), *_container_limits()]
        return cls(*map(min, zip(*limits, strict=True)))

    def for_caches(self, graphs: Graphs) -> int:
        """The bytes that the running KV cache and the kept ones may take together."""
        return int(0.8 * (self.available - graphs.geometry.weight_bytes - _RUNTIME_BYTES))


def _container_limits() -> Iterator[tuple[int, int]]:
    """The limit of each of Linux's control groups around this process, and what is left of it."""
    for line in _OWN_GROUPS.read_text("utf-8").splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _GROUP_FILES:
            continue
        (limit_file, in_use), group = _GROUP_FILES[controller], Path(name.lstrip("/"))
        for folder in (_GROUPS / controller / path for path in (group, *group.parents)):
            with suppress(OSError, ValueError):  # it is hidden from the container, or has no limit
                limit = int((folder / limit_file).read_bytes())
                figures = (folder / "memory.stat").read_text("ascii").splitlines()
                yield limit, limit - int(dict(map(str.split, figures)).get(in_use, 0))


def context_limit(
    graphs: Graphs, profile: Profile, memory: Memory, wanted: int | None, rows: int
) -> int:
    """``wanted`` if it is possible, or else the default, for calls of up to ``rows`` rows."""
    geometry = graphs.geometry

    def cache(slots: int) -> int:
        return cache_bytes(graphs, slots, rows)

    def needed(window: int) -> float:
        if graphs.form.call_out:
            return cache(window)
        # Prefill has a window of its own. A model has one layer's scores, keys and values in fp16.
        layer = geometry.layers[0]
        scratch = 2 * 2 * layer.heads * (min(rows, window // 2) + layer.key_size)
        return 2 * cache(window) + window * scratch

    if wanted is None:
        budget = memory.for_caches(graphs)
        fitting = [window for window in profile.windows if needed(window) <= budget]
        usual = min(geometry.max_positions, 2 * geometry.trained_positions)
        return min(usual, max(fitting, default=profile.windows[0]) // 256 * 256)
    if wanted > geometry.max_positions:
        is_extended = geometry.max_positions > geometry.trained_positions
        raise InvalidInput(
            f"max_context is {wanted:,}, but this model takes at most {geometry.max_positions:,}."
            + ("" if is_extended else " If it uses RoPE, extend_context allows more.")
        )
    if cache(wanted) > memory.total:
        raise InvalidInput(
            f"max_context={wanted:,} needs {cache(wanted) / 1e9:.1f} GB for the KV cache, "
            f"and this machine has {memory.total / 1e9:.1f} GB. Lower it, or use kv='int8'."
        )
    return wanted


def mapped_zeros(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Starts on a page, and takes memory only for the pages that are written to."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    # Windows would charge a copy-on-write mapping twice. Elsewhere that is the private kind.
    access = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
    return np.frombuffer(mmap.mmap(-1, size, access=access), dtype).reshape(shape)


def release_heap() -> None:
    """Returns freed memory to the system. glibc would keep blocks of up to 32 MB for itself."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
