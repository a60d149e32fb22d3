"""Reads where the bytes of a tensor are, and checks that two tensors fit each other."""

import operator
from dataclasses import dataclass

import numpy as np
import openvino as ov

from kvcopy.errors import CopyRefused

type TensorLike = ov.Tensor | np.ndarray


@dataclass(frozen=True, eq=False)
class Operand:
    """One side of a copy."""

    array: np.ndarray  # a private view, so the caller cannot change its shape or strides
    axis: int
    shape: tuple[int, ...]  # in elements; differs from the array's only for packed types
    element_type: np.dtype | str  # OpenVINO's name, where numpy has no such type
    tensor: ov.Tensor | None  # the caller's tensor, if it can be cut into regions

    @property
    def tokens(self) -> int:
        return self.shape[self.axis]

    @property
    def address(self) -> int:
        return self.array.ctypes.data

    def select(self, start: int, count: int) -> np.ndarray:
        return self.array[(slice(None),) * self.axis + (slice(start, start + count),)]


Pair = tuple[Operand, Operand]


def whole_number(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise CopyRefused(f"{name} must be an integer, not {value!r}.") from None


def read_pair(src: TensorLike, dst: TensorLike, axis: int) -> Pair:
    source, target = _read(src, axis), _read(dst, axis)
    if str(source.element_type) != str(target.element_type):
        raise CopyRefused(
            f"The source holds {source.element_type} and the destination {target.element_type}. "
            "A copy does not convert."
        )
    if _other_lengths(source) != _other_lengths(target):
        raise CopyRefused(
            f"Shapes {source.shape} and {target.shape} may differ only on the token axis, {axis}."
        )
    if not target.array.flags.writeable:
        raise CopyRefused("The destination is read-only.")
    return source, target


def _other_lengths(operand: Operand) -> tuple[int, ...]:
    return operand.shape[: operand.axis] + operand.shape[operand.axis + 1 :]


def _read(value: TensorLike, axis: int) -> Operand:
    if not isinstance(value, ov.Tensor | np.ndarray):
        raise CopyRefused(
            f"Expected an openvino.Tensor or a numpy array, not {type(value).__name__}."
        )
    shape = tuple(value.shape)
    axis = whole_number("axis", axis)
    if not -len(shape) <= axis < len(shape):
        raise CopyRefused(f"Shape {shape} has no axis {axis}.")
    axis %= len(shape)
    if isinstance(value, ov.Tensor):
        return _read_tensor(value, axis, shape)
    if value.dtype.hasobject or value.itemsize == 0:
        raise CopyRefused(f"Elements of type {value.dtype} cannot be copied as bytes.")
    return Operand(value.view(np.ndarray), axis, shape, value.dtype, None)


def _read_tensor(tensor: ov.Tensor, axis: int, shape: tuple[int, ...]) -> Operand:
    kind = tensor.element_type
    if kind == ov.Type.string:
        raise CopyRefused("Elements of type string cannot be copied as bytes.")
    try:
        array = tensor.data
    except (RuntimeError, TypeError) as error:
        raise CopyRefused(f"The tensor's memory is not open to the host: {error}") from error
    if kind.bitwidth >= 8:
        # numpy shows bf16 as float16 and the 8-bit floats as uint8.
        element_type = array.dtype if ov.Type(array.dtype) == kind else kind.get_type_name()
        return Operand(array, axis, shape, element_type, tensor)
    row_bits = int(np.prod(shape[axis + 1 :])) * kind.bitwidth
    if row_bits % 8 or 8 % kind.bitwidth:
        raise CopyRefused(
            f"Tokens of a {kind.get_type_name()} tensor of shape {shape} do not fill whole bytes."
        )
    packed = array.reshape(*shape[: axis + 1], row_bits // 8)
    return Operand(packed, axis, shape, kind.get_type_name(), None)
