"""Rounds queries, keys and values for the cache, and for a call-out so that its sums are exact."""

import math

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.config import CacheType
from pipeline.graph.nodes import floats
from pipeline.graph.spec import (
    INT8_LARGEST,
    INT8_LEAST_SCALE,
    GraphForm,
    Layer,
    cache_tensors,
    key_rotation,
)

# A span's query is scaled by this too, so that its scores are exponents of two. Taking a whole
# number off them then needs no product, which one kernel might round and another might not.
SCORE_UNIT = math.log2(math.e)

# f32 adds whole numbers exactly, and so alike in any order, while they stay within this. Every sum
# of a span's products does, in some unit, so any kernel may compute it.
EXACT_SUM = 2**24
# The length of a query, and of a key, in such units. It leaves room for their own rounding.
_GRID_STEPS = math.sqrt(EXACT_SUM) / 1.02
# Of an fp16 cache's values. What they leave of a sum is for their weights.
LARGEST_VALUE = {"fp16": 1024, "int8": INT8_LARGEST}
LEAST_VALUE_SCALE = 2.0**-24  # fp16's own finest step


def rounding_model(layer: Layer, form: GraphForm, kv: CacheType, rows: int) -> ov.Model:
    """What a call-out runs first. It gives the query, and the new rows in the cache's types.

    Inputs and outputs are ``[1, heads, rows, size]``. In the layers' own graphs these operations
    would be compiled once for each layer.
    """
    sizes = [
        (layer.heads, layer.key_size),
        (layer.kv_heads, layer.key_size),
        (layer.kv_heads, layer.value_size),
    ]
    inputs = [ops.parameter([1, heads, rows, size], np.float32) for heads, size in sizes]
    query, *new_rows = for_the_cache(layer, form, kv, inputs)
    query = _on_grid(ops.multiply(query, floats(layer.scale * SCORE_UNIT)))
    types = (np.dtype(tensor.dtype) for tensor in cache_tensors(0, layer, form, kv))
    return ov.Model([query, *map(ops.convert, new_rows, types)], inputs, "rounding")


def for_the_cache(
    layer: Layer, form: GraphForm, kv: CacheType, inputs: list[ov.Node]
) -> list[ov.Node]:
    """From query, key and value to the query and the rows of each cache tensor, still in f32."""
    query, key, value = inputs
    if kv == "int8":
        rotation = floats(key_rotation(layer.key_size))
        query, key = (ops.matmul(rows, rotation, False, False) for rows in (query, key))
        (key, key_scale), (value, value_scale) = _quantise(key), _quantise(value)
        return [query, key, value, key_scale, value_scale]
    if form.call_out:
        return [query, _on_grid(key), *_quantise(value, LARGEST_VALUE[kv], LEAST_VALUE_SCALE)]
    return inputs


def _quantise(
    value: ov.Node, largest: int = INT8_LARGEST, least_scale: float = INT8_LEAST_SCALE
) -> tuple[ov.Node, ov.Node]:
    """Whole numbers up to ``largest``, and a scale for each head and token."""
    size = ops.reduce_max(ops.abs(value), np.int32(3), keep_dims=True)
    scale = ops.maximum(ops.multiply(size, floats(1 / largest)), floats(least_scale))
    return whole(ops.divide(value, scale)), scale


def _on_grid(value: ov.Node) -> ov.Node:
    """Rounds each row to multiples of a power of two, at most ``_GRID_STEPS`` to its length."""
    # A sum with so large a number has no bits left for anything finer.
    length = ops.reduce_l2(value, np.int32(3), keep_dims=True)
    large = ops.multiply(length, floats(EXACT_SUM / _GRID_STEPS))
    return ops.subtract(ops.add(value, large), large)


def whole(value: ov.Node) -> ov.Node:
    return ops.round(value, "half_to_even")
