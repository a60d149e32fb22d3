"""Attention in plain operations: inline over a fixed window, or as a gap for a call-out.

The host owns the cache and the mask in both forms.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.config import CacheType
from pipeline.graph.rounding import for_the_cache
from pipeline.graph.spec import (
    CacheTensor,
    GraphForm,
    Layer,
    attended_name,
    cache_tensors,
    call_out_names,
    mask_name,
)
from pipeline.ir.nodes import floats, parameter, reshape, result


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
        self.results.append([*map(result, call_out_names(index), inputs, strict=True)])
        attended = parameter(attended_name(index), [1, -1, layer.heads * layer.value_size], "f4")
        return reshape(attended, 1, -1, layer.heads, layer.value_size)

    def _inline(self, index: int, layer: Layer, inputs: list[ov.Node]) -> ov.Node:
        """Attends to the window and to the new rows, which follow it."""
        tensors = cache_tensors(index, layer, self._form, self._kv)
        query, *new_rows = for_the_cache(layer, self._kv, inputs)
        new = list(map(_laid_out, tensors, new_rows, strict=True))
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
        scores = capped(ops.matmul(query, keys, False, True), layer.soft_cap)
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


def capped(scores: ov.Node, cap: float | None) -> ov.Node:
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
