"""Attention over a fixed window, in plain operations. The host owns the cache and the mask."""

from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.graph.nodes import floats, parameter, reshape, result
from pipeline.graph.spec import (
    CacheTensor,
    CacheType,
    GraphForm,
    Layer,
    cache_tensors,
    key_rotation,
    mask_name,
)


@dataclass(frozen=True)
class AttentionInputs:
    """One layer's activations, each in the order rows, heads, size, with RoPE applied."""

    query: ov.Output
    key: ov.Output
    value: ov.Output
    scale: float
    soft_cap: float | None


class AttentionBuilder:
    """Builds each layer's attention, and collects the outputs that carry new cache rows."""

    def __init__(self, form: GraphForm, kv: CacheType, positions: ov.Node) -> None:
        self._form = form
        self._kv = kv
        self._positions = positions
        self._masks: dict[int, ov.Node] = {}
        self.results: list[ov.Node] = []

    def build(self, index: int, layer: Layer, inputs: AttentionInputs) -> ov.Node:
        """Returns ``[1, rows, heads, value_size]``."""
        query = _by_head(inputs.query, layer.heads, layer.key_size)
        key = _by_head(inputs.key, layer.kv_heads, layer.key_size)
        value = _by_head(inputs.value, layer.kv_heads, layer.value_size)
        query = ops.multiply(query, floats(inputs.scale))
        # Heads that share a key become extra rows, so the cache is never broadcast.
        query = reshape(query, 1, layer.kv_heads, -1, layer.key_size)

        new_rows = [key, value]
        if self._kv == "int8":
            rotation = floats(key_rotation(layer.key_size))
            query = ops.matmul(query, rotation, False, False)
            key, key_scale = _quantise(ops.matmul(key, rotation, False, False))
            value, value_scale = _quantise(value)
            new_rows = [key, value, key_scale, value_scale]
        elif not self._form.half_precision:
            new_rows = [_round_to_fp16(key), _round_to_fp16(value)]

        tensors = cache_tensors(index, layer, self._form, self._kv)
        joined = map(self._with_past, tensors, new_rows)
        mixed = [
            self._attend(layer, inputs.soft_cap, *part)
            for part in zip(_split(query, tensors[0].parts), *joined, strict=True)
        ]
        by_head = reshape(ops.concat(mixed, 1), 1, layer.heads, -1, layer.value_size)
        return ops.transpose(by_head, [0, 2, 1, 3])

    def _attend(
        self,
        layer: Layer,
        soft_cap: float | None,
        query: ov.Output,
        keys: ov.Node,
        values: ov.Node,
        key_scales: ov.Node | None = None,
        value_scales: ov.Node | None = None,
    ) -> ov.Node:
        scores = ops.matmul(query, keys, False, not self._form.transposed_keys)
        if key_scales is not None:
            scores = ops.multiply(scores, key_scales)
        if soft_cap:
            scores = ops.tanh(ops.multiply(scores, floats(1 / soft_cap)))
            scores = ops.multiply(scores, floats(soft_cap))
        # One mask serves every head. The reshapes also keep the CPU plugin from fusing all of this
        # into one kernel, which is slower for few rows. A 0 keeps the number of slots.
        kv_heads, group = query.get_partial_shape()[1].get_length(), layer.heads // layer.kv_heads
        scores = ops.reshape(scores, [1, kv_heads * group, -1, 0], special_zero=True)
        weights = ops.softmax(ops.add(scores, self._mask(layer)), 3)
        weights = ops.reshape(weights, [1, kv_heads, -1, 0], special_zero=True)
        if value_scales is not None and self._form.half_precision and self._form.transposed_values:
            values = ops.multiply(values, value_scales)  # a weight times a scale underflows fp16
        elif value_scales is not None:
            weights = ops.multiply(weights, value_scales)
        return ops.matmul(weights, values, False, self._form.transposed_values)

    def _with_past(self, tensor: CacheTensor, rows: ov.Node) -> list[ov.Node]:
        """Joins new rows to the cached ones, and returns them to the host as an output."""
        if tensor.transposed:
            rows = ops.transpose(rows, [0, 1, 3, 2])
        self.results.append(result(tensor.output_name, ops.convert(rows, np.dtype(tensor.dtype))))
        joined, axis = [], tensor.token_axis
        for name, part in zip(tensor.input_names, _split(rows, tensor.parts), strict=True):
            past = ops.convert(parameter(name, tensor.input_shape(-1), tensor.dtype), "f32")
            if self._form.scatter:
                joined.append(ops.scatter_update(past, self._positions, part, np.int32(axis)))
            else:
                joined.append(ops.concat([past, part], axis))
        return joined

    def _mask(self, layer: Layer) -> ov.Node:
        window = layer.sliding_window
        if window not in self._masks:
            self._masks[window] = parameter(mask_name(window), [1, 1, -1, -1], np.float32)
        return self._masks[window]


def _by_head(flat: ov.Output, heads: int, size: int) -> ov.Node:
    # Undoing the flattening, rather than adding to it, lets the transposes cancel.
    split = flat.get_node().input_value(0)
    if flat.get_node().get_type_name() != "Reshape" or split.get_partial_shape()[-1] != size:
        split = reshape(flat, 1, -1, heads, size)
    return ops.transpose(split, [0, 2, 1, 3])


def _split(value: ov.Node, parts: int) -> list[ov.Output]:
    return (ops.split(value, np.int32(1), parts) if parts > 1 else value).outputs()


def _round_to_fp16(value: ov.Node) -> ov.Node:
    """Gives new rows the values that they will have once they are cached.

    The CPU plugin removes a conversion to fp16 and back, so this adds and removes a multiple that
    pushes all but 11 bits out of an f32, then rounds to the spacing of fp16's subnormal numbers.
    """
    larger = ops.add(ops.multiply(value, floats(2**13)), value)
    top_bits = ops.subtract(ops.multiply(larger, floats(2.0**-13)), value)  # times 2**-13
    units = ops.round(ops.multiply(top_bits, floats(2.0**37)), "half_to_even")
    return ops.multiply(units, floats(2.0**-24))


def _quantise(value: ov.Node) -> tuple[ov.Node, ov.Node]:
    """Whole numbers from -127 to 127, and a scale for each head and token."""
    largest = ops.reduce_max(ops.abs(value), np.int32(3), keep_dims=True)
    # The floor is fp16's least normal number, so that no device divides by zero.
    scale = ops.maximum(ops.multiply(largest, floats(1 / 127)), floats(2.0**-14))
    return ops.round(ops.divide(value, scale), "half_to_even"), scale
