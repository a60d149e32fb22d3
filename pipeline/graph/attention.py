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
    Mixer,
    cache_tensors,
    call_out_names,
    mask_name,
    mixed_name,
)
from pipeline.ir.nodes import floats, parameter, reshape, result


class AttentionBuilder:
    def __init__(self, form: GraphForm, kv: CacheType) -> None:
        self._form = form
        self._kv = kv
        self._masks: dict[int, ov.Node] = {}
        self._windows: dict[int, list[ov.Node]] = {}  # each layer's keys and values

    def build(
        self, segment: int, mixer: Mixer, layer: Layer, inputs: list[ov.Output]
    ) -> tuple[ov.Node, list[ov.Node]]:
        """From query, key and value, with RoPE applied, to ``[1, rows, heads, value_size]``.

        Also returns the outputs that the host reads.
        """
        query = _by_head(inputs[0], layer.heads, layer.key_size)
        if mixer.writes:
            key = _by_head(inputs[1], layer.kv_heads, layer.key_size)
            value = _by_head(inputs[2], layer.kv_heads, layer.value_size)
        else:
            # Unread placeholders. The real ones would have to be carried here from the earlier
            # layer whose cache this one shares.
            key, value = (
                ops.slice(query, [0, 0], [layer.kv_heads, size], [1, 1], [1, 3])
                for size in (layer.key_size, layer.value_size)
            )
        if not self._form.call_out:
            return self._inline(mixer, layer, [query, key, value])
        results = map(result, call_out_names(segment, mixer), [query, key, value], strict=True)
        mixed = parameter(mixed_name(segment), [1, -1, layer.heads * layer.value_size], "f4")
        return reshape(mixed, 1, -1, layer.heads, layer.value_size), list(results)

    def _inline(
        self, mixer: Mixer, layer: Layer, inputs: list[ov.Node]
    ) -> tuple[ov.Node, list[ov.Node]]:
        """Attends to the window and to the new rows, which follow it."""
        query, *new_rows = for_the_cache(layer, self._kv, inputs)
        results = self._extend_window(mixer.index, layer, new_rows) if mixer.writes else []
        keys, values = self._windows[mixer.index]
        query = ops.multiply(query, floats(layer.scale))
        transposed, mask = self._form.transposed_values, self._mask(layer)
        if self._form.groups_as_rows:
            return _by_row(_attend_in_groups(layer, query, keys, values, mask, transposed)), results
        # The NPU's plugin matches attention by exactly these operations, with none between them.
        keys = _for_each_head(layer, keys, -1, layer.key_size)
        size = layer.value_size
        values = _for_each_head(layer, values, *((size, -1) if transposed else (-1, size)))
        scores = capped(ops.matmul(query, keys, False, True), layer.soft_cap)
        weights = ops.softmax(ops.add(scores, mask), 3)
        return _by_row(ops.matmul(weights, values, False, transposed)), results

    def _extend_window(self, index: int, layer: Layer, new_rows: list[ov.Node]) -> list[ov.Node]:
        """Appends the new rows to the cached ones. Returns the outputs for the host to commit."""
        tensors = cache_tensors(index, layer, self._form, self._kv)
        new = list(map(_laid_out, tensors, new_rows, strict=True))
        past = [ops.convert(parameter(t.name, t.shape(-1), t.dtype), "f32") for t in tensors]
        pairs = zip(_dequantised(tensors, past), _dequantised(tensors, new), tensors, strict=False)
        self._windows[index] = [ops.concat([old, rows], t.token_axis) for old, rows, t in pairs]
        return [
            result(tensor.output_name, ops.convert(rows, np.dtype(tensor.dtype)))
            for tensor, rows in zip(tensors, new, strict=True)
        ]

    def _mask(self, layer: Layer) -> ov.Node:
        window = layer.sliding_window
        if window not in self._masks:
            self._masks[window] = parameter(mask_name(window), [1, 1, -1, -1], np.float32)
        return self._masks[window]


def capped(scores: ov.Node, cap: float | None) -> ov.Node:
    if not cap:
        return scores
    return ops.multiply(ops.tanh(ops.multiply(scores, floats(1 / cap))), floats(cap))


def _for_each_head(layer: Layer, cached: ov.Node, *matrix: int) -> ov.Node:
    """Repeats each KV head for the query heads of its group: ``[1, heads, *matrix]``."""
    if (group := layer.heads // layer.kv_heads) == 1:
        return cached
    repeats = np.array([1, 1, group, 1, 1])
    repeated = ops.broadcast(ops.unsqueeze(cached, np.int32(2)), repeats, None, "BIDIRECTIONAL")
    return reshape(repeated, 1, layer.heads, *matrix)


def _attend_in_groups(
    layer: Layer, query: ov.Node, keys: ov.Node, values: ov.Node, mask: ov.Node, transposed: bool
) -> ov.Node:
    """Grouped-query attention with a group's heads as extra rows, so the cache is not copied."""
    query = reshape(query, 1, layer.kv_heads, -1, layer.key_size)
    scores = capped(ops.matmul(query, keys, False, True), layer.soft_cap)
    # One mask serves every head. A 0 keeps the number of slots.
    scores = ops.reshape(scores, [1, layer.heads, -1, 0], special_zero=True)
    weights = ops.softmax(ops.add(scores, mask), 3)
    weights = ops.reshape(weights, [1, layer.kv_heads, -1, 0], special_zero=True)
    mixed = ops.matmul(weights, values, False, transposed)
    return reshape(mixed, 1, layer.heads, -1, layer.value_size)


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
