"""Splits wide int4 projections into sums of narrower ones.

Beyond 4,096 inputs, the CPU plugin's floating-point kernel adds up in one order for up to four rows
and in another for more, so that prefill and decode would disagree in the last bits.
"""

from functools import reduce
from itertools import pairwise
from math import ceil, prod

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.ir.nodes import redirect
from pipeline.ir.weights import Projection, decompressed, packed

_WIDEST = 4096
_STEP = 64  # inputs; weights with one scale per channel are cut at multiples of this


def split_wide(projections: list[Projection]) -> None:
    for projection in projections:
        if projection.format.dtype == "int4" and projection.is_plain_matrix:
            width = projection.node.get_input_shape(1)[1]
            if width > _WIDEST:
                redirect(projection.node, _in_parts(projection, width))


def _in_parts(projection: Projection, width: int) -> ov.Node:
    _, slices, *group = projection.stored.shape
    step = max(1, _STEP // prod(group))
    count = ceil(width / _WIDEST)
    edges = [*range(0, slices, ceil(slices / count / step) * step), slices]
    widths = np.diff(edges) * prod(group)
    parts = ops.variadic_split(projection.node.input_value(0), np.int32(-1), widths).outputs()
    products = (
        ops.matmul(part, _weights(projection, slice(*span)), False, True)
        for part, span in zip(parts, pairwise(edges), strict=True)
    )
    return reduce(ops.add, products)


def _weights(projection: Projection, span: slice) -> ov.Node:
    parts = projection.stored, projection.scale, projection.zero_point
    return decompressed(*(None if part is None else _cut(part, span) for part in parts))


def _cut(constant: ov.Node, span: slice) -> ov.Node:
    """A slice of axis 1, unless the constant is broadcast along it."""
    shape, element = list(constant.shape), constant.get_element_type()
    if len(shape) < 2 or shape[1] == 1:
        return constant
    values = constant.get_data()
    if element.bitwidth == 4:  # two to a byte, the low half first
        pairs = values.view(np.uint8)
        values = np.stack([pairs & 15, pairs >> 4], -1).ravel()[: prod(shape)].reshape(shape)
    return packed(values[:, span], element)
