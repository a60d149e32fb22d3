"""The copy through ``openvino.Tensor.copy_to``, for pairs that the kernel does not run."""

import numpy as np
import openvino as ov

from kvcopy.layout import Operand

_TYPE_OF_SIZE = {1: ov.Type.u8, 2: ov.Type.u16, 4: ov.Type.u32, 8: ov.Type.u64}


def copy(source: Operand, target: Operand, src_start: int, dst_start: int, count: int) -> None:
    source_rows, target_rows = source.select(src_start, count), target.select(dst_start, count)
    if not target_rows.size:
        return
    given = source.tensor if source.tensor is not None else target.tensor
    kind = given.element_type if given is not None else _TYPE_OF_SIZE.get(target_rows.itemsize)

    reader = _region(source, src_start, count, kind)
    if reader is None:
        reader = _wrap(source_rows.copy(), kind)
    writer = _region(target, dst_start, count, kind)
    if writer is not None:
        reader.copy_to(writer)
    else:
        dense = np.empty(target_rows.shape, target_rows.dtype)
        reader.copy_to(_wrap(dense, kind))
        _as_bytes(target_rows)[...] = _as_bytes(dense)


def _region(operand: Operand, start: int, count: int, kind: ov.Type | None) -> ov.Tensor | None:
    """The tokens as a tensor in place, or None if a tensor cannot describe them."""
    if operand.tensor is not None:
        whole = operand.tensor
    elif operand.array.flags.carray:  # dense, aligned and writeable
        whole = _wrap(operand.array, kind)
    else:
        return None
    begin, end = [0] * len(whole.shape), list(whole.shape)
    begin[operand.axis], end[operand.axis] = start, start + count
    return ov.Tensor(whole, begin, end)


def _wrap(dense: np.ndarray, kind: ov.Type | None) -> ov.Tensor:
    data = _as_bytes(dense)
    if kind is None:  # no OpenVINO type has this size
        return ov.Tensor(data, shared_memory=True)
    return ov.Tensor(data, list(dense.shape), kind)


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return array[..., np.newaxis].view(np.uint8)
