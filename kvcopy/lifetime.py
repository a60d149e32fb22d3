"""Keeps a plan's pointers valid: memory is pinned where it can be, and watched where it cannot.

A reference keeps an owner alive, but not in place. numpy refuses to resize an array that has a
weak reference, even with ``refcheck=False``, and a ``bytearray`` or ``mmap`` refuses while it has
a ``memoryview``. Nothing pins an ``openvino.Tensor``, and inference can reallocate one without
passing through Python, so each is asked for its address, shape and strides before every run.
"""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import openvino as ov
from numpy.lib.array_utils import byte_bounds

from kvcopy.errors import StalePlan
from kvcopy.native import ffi, lib

# The release for which tensor_watch.c is tested. Any other is asked through Python.
_KNOWN_RELEASE = "2026.4."
_ACCESSORS = {
    "data": "_ZNK2ov6Tensor4dataEv",
    "shape": "_ZNK2ov6Tensor9get_shapeEv",
    "strides": "_ZNK2ov6Tensor11get_stridesEv",
    "release": "_ZdlPv",
}


class Lease:
    """A hold on the memory behind some arrays."""

    def __init__(self, arrays: Iterable[np.ndarray], *, native: bool) -> None:
        self._pins: list[object] = []
        self._tensors: dict[int, ov.Tensor] = {}
        for array in arrays:
            if array.size:
                for owner in _owners(array):
                    self._hold(owner, array)

        self._accessors = _accessors() if native else None
        self._asked_in_python = []
        states = []
        for tensor in self._tensors.values():
            address, shape, _ = state = _state(tensor)
            if self._accessors is not None and _is_plain(tensor):
                handle, data = ffi.cast("void *", _handle(tensor)), ffi.cast("void *", address)
                states.append((handle, data, len(shape), shape, tuple(tensor.strides)))
            else:
                self._asked_in_python.append((tensor, state))
        self._asked_in_c = ffi.new("kv_tensor_state[]", states) if states else None

    def check(self) -> None:
        states = self._asked_in_c
        if states is not None and lib.kv_tensors_changed(self._accessors, states, len(states)):
            raise _stale()
        for tensor, state in self._asked_in_python:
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
    array = _data(tensor)
    return array.ctypes.data, array.shape, array.strides


def _data(tensor: ov.Tensor) -> np.ndarray:
    try:
        return tensor.data
    except RuntimeError as error:  # a region whose parent has changed rank
        raise _stale() from error


@functools.cache
def _accessors() -> Any:
    """The C++ accessors of ``ov::Tensor``, or None where calling them from C is not tested."""
    if sys.platform != "linux" or not ov.__version__.startswith(_KNOWN_RELEASE):
        return None
    # The program's symbols come first, as for the linker: an allocator may replace operator delete.
    scopes = ctypes.CDLL(None), ctypes.CDLL(sys.modules["openvino._pyopenvino"].__file__)
    accessors = ffi.new("kv_tensor_accessors *")
    for field, symbol in _ACCESSORS.items():
        found = [scope[symbol] for scope in scopes if hasattr(scope, symbol)]
        if not found:
            return None
        address = ctypes.cast(found[0], ctypes.c_void_p).value
        setattr(accessors, field, ffi.cast("void *", address))
    return accessors


def _is_plain(tensor: ov.Tensor) -> bool:
    """Whether C can ask this tensor. Packed types have no strides, and asking would throw."""
    return (
        type(tensor) is ov.Tensor
        and tensor.element_type.bitwidth >= 8
        and len(tensor.shape) <= lib.KV_MAX_RANK
        and _handle(tensor) is not None
    )


def _handle(tensor: ov.Tensor) -> int | None:
    """The C++ object. pybind11 stores its address after the object header, then its shared_ptr."""
    value, shared = (ctypes.c_void_p * 2).from_address(id(tensor) + object.__basicsize__)
    return value if value == shared else None
