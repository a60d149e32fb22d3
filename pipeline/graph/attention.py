"""Attention in plain operations: inline over a fixed window, or as a call-out over cache blocks.

The host owns the cache and the mask in both forms.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.config import CacheType
from pipeline.graph.nodes import floats, parameter, reshape, result
from pipeline.graph.spec import (
    INT8_LARGEST,
    LEAST_SCALE,
    CacheTensor,
    GraphForm,
    Layer,
    attended_name,
    cache_tensors,
    call_out_names,
    key_rotation,
    mask_name,
)

# The running state of an online softmax, for each query: the weighted sum of values, the sum of
# the weights, and the power of two by which both have been divided.
_STATE = ("accumulator", "total", "exponent")
# Of a block that is wholly masked. Far below any score, and far above the mask.
LEAST_EXPONENT = -(2.0**20)
# A span's query is scaled by this too, so that its scores are exponents of two. Taking a whole
# number off them then needs no product, which one kernel might round and another might not.
_SCORE_UNIT = math.log2(math.e)

# f32 adds whole numbers exactly, and so alike in any order, while they stay within this. Every sum
# of a span's products does, in some unit, so any kernel may compute it.
_EXACT_SUM = 2**24
# The length of a query, and of a key, in such units. It leaves room for their own rounding.
_GRID_STEPS = math.sqrt(_EXACT_SUM) / 1.02
# Of an fp16 cache's values. What they leave of a sum is for their weights.
_LARGEST_VALUE = {"fp16": 1024, "int8": INT8_LARGEST}
_HALVINGS = np.append(0.5 ** np.arange(100), 0)  # stops short of the slow subnormal numbers

# How a span computes its two products. All but "plain" force OpenVINO's code generator on.
# "dot": each query reads the cache where it lies, at the speed of memory. For very few queries.
# "fused": a head's block is converted and multiplied in one loop, within a core's own cache.
# "matmul": whole blocks are converted first, and any number of threads can share the queries.
Kernel = Literal["dot", "fused", "matmul", "plain"]


@dataclass(frozen=True)
class SpanShape:
    """One compiled attention model, which takes ``rows`` queries through ``blocks`` blocks."""

    rows: int
    blocks: int
    slots: int  # the first of each block, where the rest would be masked
    masked: bool
    continues: bool  # it takes the state that the blocks before these have left
    ends: bool  # it gives the result, instead of a state
    kernel: Kernel

    @property
    def properties(self) -> dict[str, str]:
        return {} if self.kernel == "plain" else {"SNIPPETS_MODE": "IGNORE_CALLBACK"}


class AttentionBuilder:
    """Builds each layer's attention, and collects the outputs that the host reads."""

    def __init__(self, form: GraphForm, kv: CacheType) -> None:
        self._form = form
        self._kv = kv
        self._masks: dict[int, ov.Node] = {}
        self.results: list[list[ov.Node]] = []  # for each layer

    def build(self, index: int, layer: Layer, inputs: list[ov.Output]) -> ov.Node:
        """From query, key and value, with RoPE applied, to ``[1, rows, heads, value_size]``."""
        query = _by_head(inputs[0], layer.heads, layer.key_size)
        key = _by_head(inputs[1], layer.kv_heads, layer.key_size)
        value = _by_head(inputs[2], layer.kv_heads, layer.value_size)
        attend = self._call_out if self._form.call_out else self._inline
        return attend(index, layer, [query, key, value])

    def _call_out(self, index: int, layer: Layer, inputs: list[ov.Node]) -> ov.Node:
        """Leaves a gap in the graph."""
        self.results.append([*map(result, call_out_names(index), inputs)])
        attended = parameter(attended_name(index), [1, -1, layer.heads * layer.value_size], "f4")
        return reshape(attended, 1, -1, layer.heads, layer.value_size)

    def _inline(self, index: int, layer: Layer, inputs: list[ov.Node]) -> ov.Node:
        """Attends to the window and to the new rows, which follow it."""
        tensors = cache_tensors(index, layer, self._form, self._kv)
        query, *new_rows = _for_the_cache(layer, self._form, self._kv, inputs)
        new = list(map(_laid_out, tensors, new_rows))
        self.results.append(
            [
                result(tensor.output_name, ops.convert(rows, np.dtype(tensor.dtype)))
                for tensor, rows in zip(tensors, new, strict=True)
            ]
        )
        past = [ops.convert(parameter(t.name, t.shape(-1), t.dtype), "f32") for t in tensors]
        pairs = zip(_dequantised(tensors, past), _dequantised(tensors, new), tensors, strict=False)
        keys, values = (ops.concat([old, rows], tensor.token_axis) for old, rows, tensor in pairs)

        # Heads that share a key become extra rows, so the cache is never broadcast.
        query = reshape(
            ops.multiply(query, floats(layer.scale)), 1, layer.kv_heads, -1, layer.key_size
        )
        scores = _capped(ops.matmul(query, keys, False, True), layer.soft_cap)
        # One mask serves every head. A 0 keeps the number of slots.
        scores = ops.reshape(scores, [1, layer.heads, -1, 0], special_zero=True)
        weights = ops.softmax(ops.add(scores, self._mask(layer)), 3)
        weights = ops.reshape(weights, [1, layer.kv_heads, -1, 0], special_zero=True)
        mixed = ops.matmul(weights, values, False, self._form.transposed_values)
        return _by_row(reshape(mixed, 1, layer.heads, -1, layer.value_size))

    def _mask(self, layer: Layer) -> ov.Node:
        window = layer.sliding_window
        if window not in self._masks:
            self._masks[window] = parameter(mask_name(window), [1, 1, -1, -1], np.float32)
        return self._masks[window]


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
    query, *new_rows = _for_the_cache(layer, form, kv, inputs)
    query = _on_grid(ops.multiply(query, floats(layer.scale * _SCORE_UNIT)))
    types = (np.dtype(tensor.dtype) for tensor in cache_tensors(0, layer, form, kv))
    return ov.Model([query, *map(ops.convert, new_rows, types)], inputs, "rounding")


def span_model(
    layer: Layer, form: GraphForm, kv: CacheType, block_size: int, shape: SpanShape
) -> ov.Model:
    """Attention itself. Its inputs are the cache tensors, the query, the state and the mask.

    Every block gets a softmax of its own, and the blocks are summed in order, each scaled by a
    power of two. That scaling is exact, so the result does not depend on how a sequence's blocks
    are divided among calls, nor on masked blocks at either end.
    """
    inputs: list[ov.Node] = []

    def given(name: str, dtype: str, *dimensions: int) -> ov.Node:
        inputs.append(parameter(name, dimensions, dtype))
        return inputs[-1] if dtype == "float32" else ops.convert(inputs[-1], "f32")

    stored = {}
    for tensor in cache_tensors(0, layer, form, kv):
        blocks, heads, *matrix = tensor.shape(block_size, shape.blocks)
        # The axis of the queries. A reshape in the graph would be put after a separate conversion.
        rows = given(
            tensor.role, tensor.dtype, blocks, heads, *[1] * (shape.kernel == "dot"), *matrix
        )
        if shape.slots < block_size:
            rows = ops.slice(rows, [0], [shape.slots], [1], [tensor.token_axis - 4])
        stored[tensor.role] = rows
    # Heads that share a key become extra rows, so the cache is never broadcast.
    group = layer.heads // layer.kv_heads
    query = given("query", "float32", 1, layer.kv_heads, group * shape.rows, layer.key_size)
    flat = layer.heads * shape.rows
    sizes = zip(_STATE, (layer.value_size, 1, 1), strict=True) if shape.continues else ()
    earlier = [given(name, "float32", 1, flat, size) for name, size in sizes]

    def by_query(value: ov.Node, group: int = 1) -> ov.Node:
        """The softmax's shape. No product has six axes, so it gets a loop of its own."""
        return reshape(value, shape.blocks, -1, group, value.shape[-2] // group, 1, shape.slots)

    by_head = reshape(
        _product(query, stored["key"], shape), shape.blocks, layer.kv_heads, -1, shape.slots
    )
    scores = by_query(by_head, group)
    if "key_scale" in stored:
        scores = ops.multiply(scores, by_query(stored["key_scale"]))
    scores = _capped(scores, layer.soft_cap and layer.soft_cap * _SCORE_UNIT)
    scales = visible_scales = reshape(stored["value_scale"], shape.blocks, -1, 1, shape.slots)
    if shape.masked:
        mask = given("mask", "float32", shape.blocks, 1, shape.rows, shape.slots)
        scores, visible_scales = ops.add(scores, by_query(mask)), ops.add(scales, mask)

    block_axis, slot_axis = 0, np.int32(5)
    top = ops.reduce_max(scores, slot_axis, True)
    headroom = floats(math.log2(_EXACT_SUM / block_size))
    exponent = ops.maximum(ops.subtract(ops.ceiling(top), headroom), floats(LEAST_EXPONENT))
    weights = _whole(ops.exp(ops.multiply(ops.subtract(scores, exponent), floats(math.log(2)))))
    total = ops.reduce_sum(weights, slot_axis, True)

    # The values' scales go into the weights, which then share all the room that a sum has.
    largest = ops.maximum(ops.reduce_max(visible_scales, np.int32(3), True), floats(LEAST_SCALE))
    weights = ops.multiply(weights, by_query(ops.multiply(scales, _inverse(largest))))
    largest = reshape(largest, shape.blocks, layer.kv_heads, 1, -1, 1, 1)
    room = _EXACT_SUM / _LARGEST_VALUE[kv] - block_size  # less what rounding may add
    bound = ops.maximum(ops.reduce_sum(ops.ceiling(weights), slot_axis, True), floats(1))
    unit = ops.multiply(bound, floats(1 / room))
    weights = _whole(ops.multiply(weights, _inverse(unit)))
    by_head = reshape(weights, shape.blocks, layer.kv_heads, -1, shape.slots)
    weighted, unit, total, exponent = (
        reshape(value, shape.blocks, flat, -1)
        for value in (
            _product(by_head, stored["value"], shape),
            ops.multiply(unit, largest),
            total,
            exponent,
        )
    )
    state = [ops.multiply(weighted, unit), total, exponent]

    if shape.blocks > 1:
        if earlier:
            state = [ops.concat(list(two), block_axis) for two in zip(earlier, state, strict=True)]
        top = ops.reduce_max(state[2], np.int32(block_axis), True)
        sums = (ops.reduce_sum(x, np.int32(block_axis), True) for x in _rescaled(state, top))
        state = [*sums, top]
    elif earlier:
        top = ops.maximum(earlier[2], exponent)
        state = [*map(ops.add, _rescaled(state, top), _rescaled(earlier, top)), top]
    if shape.ends:
        state = [ops.multiply(state[0], _inverse(state[1]))]
    return ov.Model(state, inputs, "attention")


def _rescaled(state: list[ov.Node], top: ov.Node) -> list[ov.Node]:
    """A state's two sums, for the larger exponent ``top``."""
    *sums, exponent = state
    gaps = ops.minimum(ops.subtract(top, exponent), floats(len(_HALVINGS) - 1))
    factors = ops.gather(floats(_HALVINGS), ops.convert(gaps, "i32"), np.int32(0))
    return [ops.multiply(value, factors) for value in sums]


def _for_the_cache(
    layer: Layer, form: GraphForm, kv: CacheType, inputs: list[ov.Node]
) -> list[ov.Node]:
    """From query, key and value to the query and the rows of each cache tensor, still in f32."""
    query, key, value = inputs
    if kv == "int8":
        rotation = floats(key_rotation(layer.key_size))
        query, key = (ops.matmul(rows, rotation, False, False) for rows in (query, key))
        (key, key_scale), (value, value_scale) = (_quantise(x, INT8_LARGEST) for x in (key, value))
        return [query, key, value, key_scale, value_scale]
    if form.call_out:
        return [query, _on_grid(key), *_quantise(value, _LARGEST_VALUE[kv])]
    return inputs


def _product(rows: ov.Node, stored: ov.Node, shape: SpanShape) -> ov.Node:
    """Each of ``rows``, which are ``[blocks or 1, heads, n, size]``, with each stored row."""
    blocks, heads, count, size = rows.shape
    if shape.kernel == "dot":
        terms = ops.multiply(stored, reshape(rows, blocks, heads, count, 1, size))
        return ops.reduce_sum(terms, np.int32(4), True)
    if shape.kernel == "matmul":  # the code generator leaves a product with five axes alone
        rows, stored = (ops.unsqueeze(value, np.int32(2)) for value in (rows, stored))
    return ops.matmul(rows, stored, False, True)


def _capped(scores: ov.Node, cap: float | None) -> ov.Node:
    if not cap:
        return scores
    return ops.multiply(ops.tanh(ops.multiply(scores, floats(1 / cap))), floats(cap))


def _dequantised(tensors: list[CacheTensor], rows: list[ov.Node]) -> list[ov.Node]:
    """Keys and values, from f32 copies of a layer's cache tensors."""
    if len(rows) == 2:
        return rows
    # A scale is stored as [blocks, heads, 1, tokens]. A 0 keeps a dimension.
    return [
        ops.multiply(whole, scale if tensor.transposed else ops.reshape(scale, [0, 0, -1, 1], True))
        for tensor, whole, scale in zip(tensors, rows, rows[2:], strict=False)
    ]


def _by_head(flat: ov.Output, heads: int, size: int) -> ov.Node:
    # Undoing the flattening, rather than adding to it, lets the transposes cancel.
    split = flat.get_node().input_value(0)
    if flat.get_node().get_type_name() != "Reshape" or split.get_partial_shape()[-1] != size:
        split = reshape(flat, 1, -1, heads, size)
    return ops.transpose(split, [0, 2, 1, 3])


def _by_row(by_head: ov.Node) -> ov.Node:
    return ops.transpose(by_head, [0, 2, 1, 3])


def _laid_out(tensor: CacheTensor, rows: ov.Node) -> ov.Node:
    return ops.transpose(rows, [0, 1, 3, 2]) if tensor.transposed else rows


def _quantise(value: ov.Node, largest: int) -> tuple[ov.Node, ov.Node]:
    """Whole numbers up to ``largest``, and a scale for each head and token."""
    size = ops.reduce_max(ops.abs(value), np.int32(3), keep_dims=True)
    scale = ops.maximum(ops.multiply(size, floats(1 / largest)), floats(LEAST_SCALE))
    return _whole(ops.divide(value, scale)), scale


def _on_grid(value: ov.Node) -> ov.Node:
    """Rounds each row to multiples of a power of two, at most ``_GRID_STEPS`` to its length."""
    # A sum with so large a number has no bits left for anything finer.
    length = ops.reduce_l2(value, np.int32(3), keep_dims=True)
    large = ops.multiply(length, floats(_EXACT_SUM / _GRID_STEPS))
    return ops.subtract(ops.add(value, large), large)


def _whole(value: ov.Node) -> ov.Node:
    return ops.round(value, "half_to_even")


def _inverse(value: ov.Node) -> ov.Node:
    return ops.divide(floats(1), value)
