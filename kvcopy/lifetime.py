"""Keeps a plan's pointers valid: memory is pinned where it can be, and watched where it cannot.

A reference keeps an owner alive, but not in place. numpy refuses to resize an array that has a
weak reference, even with ``refcheck=False``, and a ``bytearray`` or ``mmap`` refuses while it has
a ``memoryview``. Nothing pins an ``openvino.Tensor``, and inference can reallocate one without
passing through Python, so each is asked for its address, shape and strides before every run.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import openvino as ov
from numpy.lib.array_utils import byte_bounds

from kvcopy.errors import StalePlan


class Lease:
    """A hold on the memory behind some arrays."""

    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        self._pins: list[object] = []
        self._tensors: dict[int, ov.Tensor] = {}
        for array in arrays:
            if array.size:
                for owner in _owners(array):
                    self._hold(owner, array)
        self._states = [(tensor, _state(tensor)) for tensor in self._tensors.values()]

    def check(self) -> None:
        for tensor, state in self._states:
            if _state(tensor) != state:
                raise _stale()

    def _hold(self, owner: Any, array: np.ndarray) -> None:
        if isinstance(owner, ov.Tensor):
            (low, high), (first, last) = byte_bounds(array), byte_bounds(_data(owner))
            if not first <= low <= high <= last:
                raise StalePlan("The array's openvino.Tensor was resized. Take its .data again.")
            self._tensors[id(owner)] = owner
        elif isinstance(owner, np.ndarray):
            self._pins.append(weakref.ref(owner))
        elif not isinstance(owner, memoryview):
            with contextlib.suppress(TypeError):  # an opaque owner, such as a capsule
                self._pins.append(memoryview(owner))


def _stale() -> StalePlan:
    return StalePlan(
        "A tensor was reshaped or reallocated after the plan was made. Make a new plan."
    )


def _owners(array: np.ndarray) -> Iterator[object]:
    owner: object = array
    while owner is not None:
        yield owner
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)


def _state(tensor: ov.Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    # One call into OpenVINO gives all three. A region's strides follow its parent's.
    array = _data(tensor)
    # A packed tensor's array is flat bytes, which do not show a reshape.
    shape = tuple(tensor.shape) if array.ndim == 1 else array.shape
    return array.ctypes.data, shape, array.strides


def _data(tensor: ov.Tensor) -> np.ndarray:
    try:
        return tensor.data
    except RuntimeError as error:  # a region whose parent has changed rank
        raise _stale() from error
