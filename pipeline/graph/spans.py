"""The models without weights that a call-out runs: attention over a span of cache blocks."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.config import CacheType
from pipeline.graph.attention import capped
from pipeline.graph.rounding import EXACT_SUM, LARGEST_VALUE, LEAST_VALUE_SCALE, SCORE_UNIT, whole
from pipeline.graph.spec import (
    GraphForm,
    Layer,
    cache_tensors,
)
from pipeline.ir.nodes import floats, parameter, reshape

# The running state of an online softmax, for each query: the weighted sum of values, the sum of
# the weights, and the power of two by which both have been divided.
_STATE = ("accumulator", "total", "exponent")
# The exponent of a block that is wholly masked: far below any score, and far above the mask.
LEAST_EXPONENT = -(2.0**20)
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
    slots: int  # how many of each block are read. The rest would be masked anyway.
    masked: bool
    continues: bool  # it takes the state that the blocks before these have left
    ends: bool  # it gives the result, instead of a state
    kernel: Kernel

    @property
    def properties(self) -> dict[str, str]:
        return {} if self.kernel == "plain" else {"SNIPPETS_MODE": "IGNORE_CALLBACK"}


def span_model(
    layer: Layer, form: GraphForm, kv: CacheType, block_size: int, shape: SpanShape
) -> ov.Model:
    """Its inputs are the cache tensors, the query, the state and the mask.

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
        if shape.kernel == "dot":  # a reshape in the graph would make it convert the blocks first
            matrix.insert(0, 1)
        rows = given(tensor.role, tensor.dtype, blocks, heads, *matrix)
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
    scores = capped(scores, layer.soft_cap and layer.soft_cap * SCORE_UNIT)
    mask = None
    if shape.masked:
        mask = given("mask", "float32", shape.blocks, 1, shape.rows, shape.slots)
        bias = by_query(mask)
        if layer.slopes:  # ALiBi: the mask of a visible slot encodes its distance from the query
            slopes = np.reshape(layer.slopes, (1, layer.kv_heads, group, 1, 1, 1))
            bias = ops.multiply(bias, floats(slopes * SCORE_UNIT))
            mask = ops.select(ops.greater(mask, floats(form.masked_score)), floats(0), mask)
        scores = ops.add(scores, bias)

    block_axis, slot_axis = 0, np.int32(5)
    top = ops.reduce_max(scores, slot_axis, True)
    headroom = floats(math.log2(EXACT_SUM / block_size))
    exponent = ops.maximum(ops.subtract(ops.ceiling(top), headroom), floats(LEAST_EXPONENT))
    weights = whole(ops.exp(ops.multiply(ops.subtract(scores, exponent), floats(math.log(2)))))
    total = ops.reduce_sum(weights, slot_axis, True)

    largest = floats(1)
    if "value_scale" in stored:  # folded into the weights, so that the values stay integers
        scales = reshape(stored["value_scale"], shape.blocks, -1, 1, shape.slots)
        visible_scales = ops.add(scales, mask) if mask else scales
        largest = ops.maximum(
            ops.reduce_max(visible_scales, np.int32(3), True), floats(LEAST_VALUE_SCALE)
        )
        weights = ops.multiply(weights, by_query(ops.multiply(scales, _inverse(largest))))
        largest = reshape(largest, shape.blocks, layer.kv_heads, 1, -1, 1, 1)
    # The weights are rounded to integers whose sum keeps the product with the values exact.
    room = EXACT_SUM / LARGEST_VALUE[kv] - block_size  # less what rounding may add
    bound = ops.maximum(ops.reduce_sum(ops.ceiling(weights), slot_axis, True), floats(1))
    unit = ops.multiply(bound, floats(1 / room))
    weights = whole(ops.multiply(weights, _inverse(unit)))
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
        state = [*map(ops.add, _rescaled(state, top), _rescaled(earlier, top), strict=True), top]
    if shape.ends:
        state = [ops.multiply(state[0], _inverse(state[1]))]
    return ov.Model(state, inputs, "attention")


def _rescaled(state: list[ov.Node], top: ov.Node) -> list[ov.Node]:
    """A state's two sums, for the larger exponent ``top``."""
    *sums, exponent = state
    gaps = ops.minimum(ops.subtract(top, exponent), floats(len(_HALVINGS) - 1))
    factors = ops.gather(floats(_HALVINGS), ops.convert(gaps, "i32"), np.int32(0))
    return [ops.multiply(value, factors) for value in sums]


def _product(rows: ov.Node, stored: ov.Node, shape: SpanShape) -> ov.Node:
    """Dot products of ``rows``, ``[blocks or 1, heads, n, size]``, with every stored row."""
    blocks, heads, count, size = rows.shape
    if shape.kernel == "dot":
        terms = ops.multiply(stored, reshape(rows, blocks, heads, count, 1, size))
        return ops.reduce_sum(terms, np.int32(4), True)
    if shape.kernel == "matmul":  # the code generator leaves a product with five axes alone
        rows, stored = (ops.unsqueeze(value, np.int32(2)) for value in (rows, stored))
    return ops.matmul(rows, stored, False, True)


def _inverse(value: ov.Node) -> ov.Node:
    return ops.divide(floats(1), value)
