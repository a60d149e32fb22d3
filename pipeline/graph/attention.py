"""Attention in plain operations: inline over a fixed window, or as a call-out over cache blocks.

The host owns the cache and the mask in both forms.
"""

import math
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.config import CacheType
from pipeline.graph.nodes import floats, parameter, reshape, result
from pipeline.graph.spec import (
    INT8_LARGEST,
    INT8_LEAST_SCALE,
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

_F32_BITS = 24
_HALVINGS = np.append(0.5 ** np.arange(100), 0)  # stops short of the slow subnormal numbers


@dataclass(frozen=True)
class SpanShape:
    """One compiled attention model, which takes ``rows`` queries through ``blocks`` blocks."""

    rows: int
    blocks: int
    slots: int  # the first of each block, where the rest would be masked
    masked: bool
    continues: bool  # it takes the state that the blocks before these have left
    ends: bool  # it gives the result, instead of a state
    # OpenVINO's code generator makes one loop of a block, so no f32 copy leaves a core's cache.
    fused: bool

    @property
    def properties(self) -> dict[str, str]:
        return {"SNIPPETS_MODE": "IGNORE_CALLBACK"} if self.fused else {}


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
        new_rows = [key, value]
        if self._kv == "int8":
            rotation = floats(key_rotation(layer.key_size))
            query, key = (ops.matmul(rows, rotation, False, False) for rows in (query, key))
            (key, key_scale), (value, value_scale) = _quantise(key), _quantise(value)
            new_rows = [key, value, key_scale, value_scale]
        tensors = cache_tensors(index, layer, self._form, self._kv)
        attend = self._call_out if self._form.call_out else self._inline
        return attend(index, layer, query, dict(zip(tensors, new_rows, strict=True)))

    def _call_out(
        self, index: int, layer: Layer, query: ov.Node, new_rows: dict[CacheTensor, ov.Node]
    ) -> ov.Node:
        """Leaves a gap in the graph. New rows go out as f32, keys beside values."""
        flat = [reshape(_by_row(rows), 1, -1, t.heads * t.size) for t, rows in new_rows.items()]
        query = ops.multiply(query, floats(layer.scale * _SCORE_UNIT))
        outputs = [query, *(ops.concat(flat[n : n + 2], 2) for n in range(0, len(flat), 2))]
        names = call_out_names(index, self._kv)
        self.results.append([result(*pair) for pair in zip(names, outputs, strict=True)])
        attended = parameter(attended_name(index), [1, -1, layer.heads * layer.value_size], "f4")
        return reshape(attended, 1, -1, layer.heads, layer.value_size)

    def _inline(
        self, index: int, layer: Layer, query: ov.Node, new_rows: dict[CacheTensor, ov.Node]
    ) -> ov.Node:
        """Attends to the window and to the new rows, which follow it."""
        tensors = list(new_rows)
        new = [_laid_out(tensor, rows) for tensor, rows in new_rows.items()]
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
        scores = _scores(layer, self._form, query, keys)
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


def span_model(
    layer: Layer, form: GraphForm, kv: CacheType, block_size: int, shape: SpanShape
) -> ov.Model:
    """What a call-out runs. Its inputs are the cache tensors, the query, the state and the mask.

    Every block gets a softmax of its own, and the blocks are summed in order, each scaled by a
    power of two. That scaling is exact, so the result does not depend on how a sequence's blocks
    are divided among calls, nor on masked blocks at either end.
    """
    tensors = cache_tensors(0, layer, form, kv)
    inputs: list[ov.Node] = []

    def given(name: str, dtype: str, *dimensions: int) -> ov.Node:
        inputs.append(parameter(name, dimensions, dtype))
        return inputs[-1] if dtype == "float32" else ops.convert(inputs[-1], "f32")

    stored = [given(t.role, t.dtype, *t.shape(block_size, shape.blocks)) for t in tensors]
    if shape.slots < block_size:
        axes = (tensor.token_axis for tensor in tensors)
        stored = [
            ops.slice(x, [0], [shape.slots], [1], [axis])
            for x, axis in zip(stored, axes, strict=True)
        ]
    keys, values = _dequantised(tensors, stored)
    # Heads that share a key become extra rows, so the cache is never broadcast.
    queries = layer.heads // layer.kv_heads * shape.rows
    query = given("query", "float32", 1, layer.kv_heads, queries, layer.key_size)
    # From here on each query is one row. The reshapes cost nothing, and keep the code generator to
    # three loops that it can always make: one for each product, and one for the softmax.
    flat = layer.kv_heads * queries
    sizes = zip(_STATE, (layer.value_size, 1, 1), strict=True) if shape.continues else ()
    earlier = [given(name, "float32", 1, flat, size) for name, size in sizes]

    scores = _scores(layer, form, query, keys)
    if shape.masked:
        scores = ops.add(scores, given("mask", "float32", shape.blocks, 1, queries, shape.slots))
    scores = reshape(scores, shape.blocks, flat, shape.slots)
    block_axis, slot_axis = 0, np.int32(2)
    top = ops.reduce_max(scores, slot_axis, True)
    # Weights are whole numbers, so small that f32 sums a block's exactly, in any order.
    headroom = floats(_F32_BITS - math.log2(block_size))
    exponent = ops.maximum(ops.subtract(ops.ceiling(top), headroom), floats(LEAST_EXPONENT))
    weights = ops.exp(ops.multiply(ops.subtract(scores, exponent), floats(math.log(2))))
    weights = ops.round(weights, "half_to_even")
    by_head = reshape(weights, shape.blocks, layer.kv_heads, queries, shape.slots)
    weighted = ops.matmul(by_head, values, False, form.transposed_values)
    total = ops.reduce_sum(weights, slot_axis, True)
    state = [reshape(weighted, shape.blocks, flat, layer.value_size), total, exponent]

    if shape.blocks > 1:
        if earlier:
            state = [ops.concat(list(two), block_axis) for two in zip(earlier, state, strict=True)]
        top = ops.reduce_max(state[2], np.int32(block_axis), True)
        sums = (ops.reduce_sum(x, np.int32(block_axis), True) for x in _rescaled(state, top))
        state = [*sums, top]
    elif earlier:
        top = ops.maximum(earlier[2], exponent)
        state = [*map(ops.add, _rescaled(earlier, top), _rescaled(state, top)), top]
    if shape.ends:
        state = [ops.multiply(state[0], ops.divide(floats(1), state[1]))]
    return ov.Model(state, inputs, "attention")


def _rescaled(state: list[ov.Node], top: ov.Node) -> list[ov.Node]:
    """A state's two sums, for the larger exponent ``top``."""
    *sums, exponent = state
    gaps = ops.minimum(ops.subtract(top, exponent), floats(len(_HALVINGS) - 1))
    factors = ops.gather(floats(_HALVINGS), ops.convert(gaps, "i32"), np.int32(0))
    return [ops.multiply(value, factors) for value in sums]


def _scores(layer: Layer, form: GraphForm, query: ov.Node, keys: ov.Node) -> ov.Node:
    scores = ops.matmul(query, keys, False, not form.transposed_keys)
    if layer.soft_cap:
        cap = layer.soft_cap * (_SCORE_UNIT if form.call_out else 1)
        scores = ops.multiply(ops.tanh(ops.multiply(scores, floats(1 / cap))), floats(cap))
    return scores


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


def _quantise(value: ov.Node) -> tuple[ov.Node, ov.Node]:
    """Whole numbers that fit a signed byte, and a scale for each head and token."""
    largest = ops.reduce_max(ops.abs(value), np.int32(3), keep_dims=True)
    scale = ops.maximum(ops.multiply(largest, floats(1 / INT8_LARGEST)), floats(INT8_LEAST_SCALE))
    return ops.round(ops.divide(value, scale), "half_to_even"), scale
