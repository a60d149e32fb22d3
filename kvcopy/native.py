"""Describes pairs to the C kernel, and calls it."""

import os
from collections.abc import Sequence
from typing import Any, Literal

from kvcopy.layout import Pair

try:
    from kvcopy._kernel import ffi, lib
except ImportError:  # installed without a compiler
    ffi = lib = None

Backend = Literal["native", "copy_to"]

MAX_THREADS = 8  # enough to saturate a desktop's memory
BYTES_PER_THREAD = 2 << 20  # copying less takes less time than starting a thread
STREAM_BYTES = 8 << 20  # from here on, the destination would not stay in the CPU's cache


def backend() -> Backend:
    """The path that a plan made now would take."""
    choice = os.environ.get("KVCOPY_BACKEND") or "native"
    if choice not in ("native", "copy_to"):
        raise ValueError(f"KVCOPY_BACKEND must be 'native' or 'copy_to', not {choice!r}.")
    return "native" if choice == "native" and lib is not None else "copy_to"


def takes(pair: Pair) -> bool:
    """Whether the kernel can copy this pair: it has a fixed limit on the number of axes."""
    return len(_axes(pair)) <= lib.KV_MAX_RANK


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Kernel:
    """Pairs in the kernel's form. The caller keeps their memory alive and checks the ranges."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        pairs = [pair for pair in pairs if pair[1].array.size]
        self._pairs = ffi.new("kv_pair[]", [_describe(pair) for pair in pairs])
        self._plan = ffi.new(
            "kv_plan *",
            {
                "pairs": self._pairs,
                "pair_count": len(pairs),
                "token_bytes": sum(target.array.nbytes // target.tokens for _, target in pairs),
                "scattered_runs": sum(map(_scattered_runs, pairs)),
                "max_threads": min(usable_cores(), MAX_THREADS),
                "bytes_per_thread": BYTES_PER_THREAD,
                "stream_bytes": STREAM_BYTES,
            },
        )

    def run(self, src_start: int, dst_start: int, count: int) -> None:
        lib.kv_copy(self._plan, src_start, dst_start, count)  # cffi releases the GIL


def _axes(pair: Pair) -> list[int]:
    """The axes that need a loop, outermost first, so that writes go in address order."""
    target = pair[1]
    shape, strides = target.array.shape, target.array.strides
    axes = [axis for axis, length in enumerate(shape) if length > 1 or axis == target.axis]
    return sorted(axes, key=lambda axis: -abs(strides[axis]))


def _scattered_runs(pair: Pair) -> int:
    """With the token axis innermost, every element of a token lands in another cache line."""
    target = pair[1]
    return target.array.size // target.tokens if _axes(pair)[-1] == target.axis else 0


def _describe(pair: Pair) -> dict[str, Any]:
    source, target = pair
    axes = _axes(pair)
    return {
        "src": ffi.cast("char *", source.address),
        "dst": ffi.cast("char *", target.address),
        "element_bytes": target.array.itemsize,
        "rank": len(axes),
        "token_axis": axes.index(target.axis),
        "axes": [
            (target.array.shape[axis], source.array.strides[axis], target.array.strides[axis])
            for axis in axes
        ],
    }
