"""Rounds queries, keys and values for the cache, and for a call-out so that its sums are exact."""

import math

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.config import CacheType
from pipeline.graph.spec import (
    INT8_LARGEST,
    INT8_LEAST_SCALE,
    GraphForm,
    Layer,
    cache_tensors,
    key_rotation,
)
from pipeline.ir.nodes import floats, reshape

# A span's query is scaled by this too, so that its scores are exponents of two. Taking a whole
# number off them then needs no product, which one kernel might round and another might not.
SCORE_UNIT = math.log2(math.e)

# f32 adds integers exactly up to this, so the order of addition does not matter. A span's products
# are integer multiples of some unit, and sum to less, so every kernel gives the same bits.
EXACT_SUM = 2**24
# The largest L2 norm of a query or a key, in grid steps. It bounds their dot product by EXACT_SUM,
# with 2% to spare for rounding.
_GRID_STEPS = math.sqrt(EXACT_SUM) / 1.02
# Values are cached as integers up to this. Their weights may sum to EXACT_SUM over it.
LARGEST_VALUE = {"fp16": 1024, "int8": INT8_LARGEST}
LEAST_VALUE_SCALE = 2.0**-24  # fp16's own finest step


def rounding_model(layer: Layer, form: GraphForm, kv: CacheType, rows: int) -> ov.Model:
    """What a call-out runs first. It gives the query, and the new rows in the cache's types.

    It takes the query, key and value, each ``[1, heads, rows, size]``, and the keys' units (see
    ``device/balance.py``). In the layers' own graphs it would be compiled once for each layer.
    """
    shapes = [
        (1, layer.heads, rows, layer.key_size),
        (1, layer.kv_heads, rows, layer.key_size),
        (1, layer.kv_heads, rows, layer.value_size),
        (1, layer.kv_heads, 1, layer.key_size),
    ]
    *given, units = inputs = [ops.parameter(list(shape), np.float32) for shape in shapes]
    query, *new_rows = for_the_cache(layer, kv, given)
    query = reshape(query, 1, layer.kv_heads, -1, layer.key_size)
    query = ops.multiply(query, floats(layer.scale * SCORE_UNIT))
    if kv == "int8":  # rotated, so that no channel stands out
        query = _on_grid(query, floats(1))
    else:
        key, value = new_rows
        query = _on_grid(query, ops.divide(floats(1), units))
        values = (
            [value] if form.plain_values else _quantise(value, LARGEST_VALUE[kv], LEAST_VALUE_SCALE)
        )
        new_rows = [_on_grid(key, units), *values]
    types = (np.dtype(tensor.dtype) for tensor in cache_tensors(0, layer, form, kv))
    outputs = [reshape(query, *shapes[0]), *map(ops.convert, new_rows, types, strict=True)]
    return ov.Model(outputs, inputs, "rounding")


def for_the_cache(layer: Layer, kv: CacheType, inputs: list[ov.Node]) -> list[ov.Node]:
    """Query, key and value, and for an int8 cache their scales too. All are still f32."""
    query, key, value = inputs
    if kv == "int8":
        rotation = floats(key_rotation(layer.key_size))
        query, key = (ops.matmul(rows, rotation, False, False) for rows in (query, key))
        (key, key_scale), (value, value_scale) = _quantise(key), _quantise(value)
        return [query, key, value, key_scale, value_scale]
    return inputs


def _quantise(
    value: ov.Node, largest: int = INT8_LARGEST, least_scale: float = INT8_LEAST_SCALE
) -> tuple[ov.Node, ov.Node]:
    """Whole numbers up to ``largest``, and a scale for each head and token."""
    size = ops.reduce_max(ops.abs(value), np.int32(3), keep_dims=True)
    scale = ops.maximum(ops.multiply(size, floats(1 / largest)), floats(least_scale))
    return whole(ops.divide(value, scale)), scale


def _on_grid(value: ov.Node, units: ov.Node) -> ov.Node:
    """Rounds each row, in ``units``, to a power-of-two grid, for a norm within ``_GRID_STEPS``."""
    length = ops.reduce_l2(ops.divide(value, units), np.int32(3), keep_dims=True)
    # Adding and subtracting a large number makes f32 drop the bits below the grid step.
    large = ops.multiply(ops.multiply(length, floats(EXACT_SUM / _GRID_STEPS)), units)
    return ops.subtract(ops.add(value, large), large)


def whole(value: ov.Node) -> ov.Node:
    return ops.round(value, "half_to_even")
