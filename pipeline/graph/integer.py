"""Runs int8 projections in integer arithmetic, on a CPU whose plugin would use floating point.

Each token is scaled to 14 bits and split into two 7-bit digits, which become two pixels of a 1x1
convolution: the one operation that the CPU plugin runs at full int8 speed on plain AVX2.
Seven bits keep AVX2's 16-bit pair sums from saturating.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.ir.nodes import floats, redirect, reshape
from pipeline.ir.weights import Projection, WeightFormat, decompressed

SYMMETRIC_INT8 = WeightFormat("int8", quantised=True)

_FORMATS = (SYMMETRIC_INT8, WeightFormat("int8", quantised=True, symmetric=False))
_BASE = 128
_OFFSET = _BASE // 2  # the kernel takes unsigned bytes, so this digit stands for zero
_ZERO = _OFFSET * _BASE + _OFFSET
_LARGEST = _BASE**2 - 1 - _ZERO


def qualifies(projection: Projection) -> bool:
    node = projection.node
    return (
        projection.format in _FORMATS
        and projection.scale is not None
        and not projection.is_of_experts
        and projection.scale.shape[1 if node.get_transpose_b() else 0] == 1
        and not node.get_transpose_a()
        and node.get_input_partial_shape(0).rank.get_length() in (2, 3)
    )


def use_integer_arithmetic(projections: list[Projection]) -> None:
    """Rewrites projections that qualify, and fuses those that read the same activation."""
    by_activation = defaultdict(list)
    for projection in projections:
        by_activation[projection.node.input_value(0)].append(projection)
    for group in by_activation.values():
        activation = group[0].node.input_value(0)
        matrices, scales, zero_points = zip(*map(_signed_weights, group), strict=True)
        product = _multiply(activation, *map(np.concatenate, (matrices, scales, zero_points)))
        widths = [len(matrix) for matrix in matrices]
        parts = [product]
        if len(group) > 1:
            parts = ops.variadic_split(product, np.int32(2), widths).outputs()
        ones = [1] * (activation.get_partial_shape().rank.get_length() - 2)
        for projection, part, width in zip(group, parts, widths, strict=True):
            redirect(projection.node, reshape(part, *ones, -1, width))


def make_symmetric(projections: list[Projection]) -> None:
    """For VNNI kernels, which take no zero points: subtracts their term after the product."""
    for projection in projections:
        node, (matrix, scales, zero_points) = projection.node, _signed_weights(projection)
        weights = decompressed(
            ops.constant(np.ascontiguousarray(matrix)), floats(scales[:, None]), None
        )
        row_sums = ops.reduce_sum(node.input_value(0), np.int32(-1), keep_dims=True)
        product = ops.matmul(node.input_value(0), weights, False, True)
        redirect(node, ops.subtract(product, ops.multiply(row_sums, floats(zero_points * scales))))


def decompress_after_lookup(tables: list[Projection]) -> None:
    """Gathers the int8 rows first, and dequantises only those.

    In a graph with integer arithmetic, the plugin would otherwise expand the whole table to f32.
    """
    for table in tables:
        by_row = table.scale is not None and table.scale.shape[-1] == 1
        if by_row and replace(table.format, group=0) in _FORMATS:
            assert table.scale is not None
            lookup = table.node.input_values()[1:]
            rows, scales, zero_points = (
                ops.convert(ops.gather(part, *lookup), "f32")
                for part in (table.stored, floats(table.scale.get_data()), _zero_points(table))
            )
            rows = ops.multiply(ops.subtract(rows, zero_points), scales)
            if table.format.group:
                kept = [0] * (len(table.node.get_output_partial_shape(0)) - 1)
                rows = ops.reshape(rows, [*kept, -1], special_zero=True)
            redirect(table.node, rows)


def _zero_points(weights: Projection) -> np.ndarray:
    assert weights.scale is not None
    stored = 0 if weights.zero_point is None else weights.zero_point.get_data()
    return np.zeros(weights.scale.shape, np.float32) + stored


def _signed_weights(projection: Projection) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An int8 matrix ``[outputs, inputs]``, and the scale and zero point of each output."""
    assert projection.scale is not None
    stored = projection.stored.get_data()
    matrix = stored if projection.node.get_transpose_b() else stored.T
    zero_points = _zero_points(projection).ravel()
    if matrix.dtype == np.uint8:
        matrix, zero_points = (matrix ^ np.uint8(128)).view(np.int8), zero_points - 128
    return matrix, projection.scale.get_data().ravel().astype(np.float32), zero_points


def _multiply(
    activation: ov.Output, matrix: np.ndarray, scales: np.ndarray, zero_points: np.ndarray
) -> ov.Node:
    outputs, width = matrix.shape
    rows = reshape(activation, 1, -1, width)
    # Quantising and ReduceMax both drop a NaN. On x86, min(NaN, inf) is inf, which survives them
    # and reaches the logits, where the host detects it.
    sizes = ops.minimum(ops.abs(rows), floats(np.inf))
    largest = ops.add(ops.reduce_max(sizes, np.int32(2), keep_dims=True), floats(1e-30))
    digits = _digits(ops.divide(rows, largest))
    pixels = ops.transpose(reshape(digits, 1, 1, -1, width), [0, 3, 1, 2])

    units = scales / _LARGEST
    kernel = ops.convert(ops.constant(matrix.reshape(outputs, width, 1, 1)), "f32")
    kernel = ops.multiply(kernel, floats(units.reshape(outputs, 1, 1, 1)))
    sums = ops.convolution(pixels, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
    offset_share = _OFFSET * matrix.sum(axis=1, dtype=np.int64) * units
    sums = ops.add(sums, floats(-offset_share.reshape(1, outputs, 1, 1)))

    sums = reshape(ops.transpose(sums, [0, 2, 3, 1]), 2, -1, outputs)
    high, low = ops.split(sums, np.int32(0), 2).outputs()
    product = ops.multiply(ops.add(ops.multiply(high, floats(_BASE)), low), largest)
    if zero_points.any():
        row_sums = ops.reduce_sum(rows, np.int32(2), keep_dims=True)
        product = ops.subtract(product, ops.multiply(row_sums, floats(zero_points * scales)))
    return product


def _digits(fractions: ov.Node) -> ov.Node:
    """From ``[1, rows, width]`` within +-1 to bytes ``[2, rows, width]``, high then low."""
    numbers = ops.add(ops.multiply(fractions, floats(_LARGEST)), floats(_ZERO + 0.5))
    shifted = ops.floor(ops.multiply(numbers, floats(np.reshape([1 / _BASE, 1], (2, 1, 1)))))
    digits = ops.floor_mod(shifted, floats(_BASE))
    return ops.fake_quantize(digits, floats(0), floats(255), floats(0), floats(255), 256)
