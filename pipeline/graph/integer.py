"""Runs int8 projections in integer arithmetic, which is exact in any order and at any row count.

Each token is scaled to 14 bits and split into two 7-bit digits, which become two pixels of a 1x1
convolution: the one operation that the CPU plugin runs at full int8 speed on plain AVX2.
Seven bits keep AVX2's 16-bit pair sums from saturating.
"""

from collections import defaultdict

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.graph.nodes import floats, redirect, reshape
from pipeline.graph.weights import Projection

_BASE = 128
_OFFSET = _BASE // 2  # digits run from -64 to 64, and the kernel takes unsigned bytes


def qualifies(projection: Projection) -> bool:
    node = projection.node
    return (
        projection.format in ("int8 symmetric per channel", "int8 asymmetric per channel")
        and projection.scale is not None
        and projection.scale.shape[1 if node.get_transpose_b() else 0] == 1
        and not node.get_transpose_a()
        and node.get_input_partial_shape(0).rank.get_length() in (2, 3)
    )


def use_integer_arithmetic(projections: list[Projection]) -> None:
    """Rewrites the projections that qualify, and fuses those that read the same activation."""
    by_activation = defaultdict(list)
    for projection in filter(qualifies, projections):
        by_activation[projection.node.input_value(0)].append(projection)
    for group in by_activation.values():
        activation = group[0].node.input_value(0)
        matrices, scales, zero_points = zip(*map(_signed_weights, group), strict=True)
        product = _multiply(activation, *map(np.concatenate, (matrices, scales, zero_points)))
        widths = [len(matrix) for matrix in matrices]
        parts = ops.variadic_split(product, np.int32(3), np.int32(widths)).outputs()
        ones = [1] * (activation.get_partial_shape().rank.get_length() - 2)
        for projection, part, width in zip(group, parts, widths, strict=True):
            redirect(projection.node, reshape(part, *ones, -1, width))


def _signed_weights(projection: Projection) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An int8 matrix ``[outputs, inputs]``, and the scale and zero point of each output."""
    assert projection.scale is not None
    stored = projection.stored.get_data()
    matrix = stored if projection.node.get_transpose_b() else stored.T
    zero_points = np.zeros(len(matrix), np.float32)
    if projection.zero_point is not None:
        zero_points += projection.zero_point.get_data().ravel()
    if matrix.dtype == np.uint8:
        matrix, zero_points = (matrix ^ np.uint8(128)).view(np.int8), zero_points - 128
    return matrix, projection.scale.get_data().ravel().astype(np.float32), zero_points


def _multiply(
    activation: ov.Output, matrix: np.ndarray, scales: np.ndarray, zero_points: np.ndarray
) -> ov.Node:
    outputs, width = matrix.shape
    # Axis 1 stays 1 wherever it can, or the plugin reorders these tensors to blocked layouts.
    rows = reshape(activation, 1, 1, -1, width)
    largest = ops.reduce_max(ops.abs(rows), np.int32([3]), keep_dims=True)
    unit = ops.maximum(ops.multiply(largest, floats(1 / _OFFSET)), floats(1e-30))
    pixels = ops.transpose(reshape(_digits(ops.divide(rows, unit)), 1, 1, -1, width), [0, 3, 1, 2])

    per_output = (1, outputs, 1, 1)
    kernel = ops.convert(ops.constant(matrix.reshape(outputs, width, 1, 1)), "f32")
    kernel = ops.multiply(kernel, floats(scales.reshape(outputs, 1, 1, 1)))
    sums = ops.convolution(pixels, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
    offset_share = _OFFSET * matrix.sum(axis=1, dtype=np.int64) * scales
    sums = ops.add(sums, floats(-offset_share.reshape(per_output)))

    sums = reshape(ops.transpose(sums, [0, 2, 3, 1]), 2, 1, -1, outputs)
    high, low = ops.split(sums, np.int32(0), 2).outputs()
    product = ops.multiply(ops.add(high, ops.multiply(low, floats(1 / _BASE))), unit)
    if zero_points.any():
        row_sums = ops.reduce_sum(rows, np.int32([3]), keep_dims=True)
        product = ops.subtract(product, ops.multiply(row_sums, floats(zero_points * scales)))
    return product


def _digits(scaled: ov.Node) -> ov.Node:
    """From ``[1, 1, rows, width]`` within +-64 to bytes ``[2, 1, rows, width]``, high then low."""
    per_digit = (2, 1, 1, 1)
    high = ops.round(scaled, "half_to_even")
    digits = ops.subtract(scaled, ops.multiply(high, floats(np.reshape([0, 1], per_digit))))
    digits = ops.multiply(digits, floats(np.reshape([1, _BASE], per_digit)))
    digits = ops.add(digits, floats(_OFFSET))
    return ops.fake_quantize(digits, floats(0), floats(255), floats(0), floats(255), 256)
