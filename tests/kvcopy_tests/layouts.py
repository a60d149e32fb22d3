"""Random layouts, each inside a buffer of random bytes that serve as guards."""

import math
from dataclasses import dataclass

import numpy as np
import openvino as ov

OPENVINO_TYPES = ["u1", "i1", "f2", "f4", "i8"]
TYPES = [*OPENVINO_TYPES, "V3", "V6", "c16", "V24", "V40"]


@dataclass
class Placed:
    value: object  # what kvcopy is given
    view: np.ndarray  # the same elements
    memory: np.ndarray  # every byte around and between them

    def expect(self, axis, start, rows):
        """What the memory holds after numpy writes the rows."""
        memory = self.memory.copy()
        if rows.size:
            offset = self.view.ctypes.data - self.memory.ctypes.data
            view = np.ndarray(self.view.shape, self.view.dtype, memory, offset, self.view.strides)
            raw(tokens(view, axis, start, rows.shape[axis]))[...] = raw(rows)
        return memory


def raw(array):
    return array.view(f"V{array.itemsize}")


def tokens(array, axis, start, count):
    return np.moveaxis(np.moveaxis(array, axis, 0)[start : start + count], 0, axis)


def place(rng, shape, dtype, kind):
    dtype, rank = np.dtype(dtype), len(shape)
    if kind in ("tensor", "region") and dtype.str[1:] in OPENVINO_TYPES and all(shape):
        return _place_tensor(rng, shape, dtype, margin=2 * (kind == "region"))
    order = {"columns": np.arange(rank)[::-1], "strided": rng.permutation(rank)}.get(
        kind, np.arange(rank)
    )
    if kind == "transposed" and rank > 1:
        order[-2:] = order[-1], order[-2]
    steps = rng.choice([1, 1, -1, 2, -2], rank) if kind == "strided" else np.ones(rank, int)
    spare = rng.integers(0, 2, rank) * (kind == "strided")
    outer = [int(shape[i] * abs(steps[i]) + spare[i]) for i in order]
    # With no guard, an overrun leaves the allocation, where AddressSanitizer sees reads too.
    guard = int(rng.choice([0, 64, 67]))
    memory = rng.integers(0, 256, math.prod(outer) * dtype.itemsize + 2 * guard, np.uint8)
    whole = np.ndarray(outer, dtype, memory, guard).transpose(np.argsort(order))
    view = whole[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, shape))]
    return Placed(view, view, memory)


def _place_tensor(rng, shape, dtype, margin):
    begin, after = rng.integers(0, margin + 1, (2, len(shape)))
    end = begin + shape
    parent = ov.Tensor(ov.Type(dtype), (end + after).tolist())
    memory = parent.data.reshape(-1).view(np.uint8)
    memory[:] = rng.integers(0, 256, memory.size, np.uint8)
    value = ov.Tensor(parent, begin.tolist(), end.tolist()) if margin else parent
    return Placed(value, parent.data[tuple(map(slice, begin, end, strict=True))], memory)
