"""Attention over a fixed window, in plain operations. The host owns the cache and the mask."""

from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.graph.nodes import floats, parameter, reshape, result
from pipeline.graph.spec import (
    INT8_LARGEST,
    INT8_LEAST_SCALE,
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

        tensors = cache_tensors(index, layer, self._form, self._kv)
        if self._kv == "int8":
            rotation = floats(key_rotation(layer.key_size))
            query = ops.matmul(query, rotation, False, False)
            keys = self._quantised(tensors[0], tensors[2], ops.matmul(key, rotation, False, False))
            values = self._quantised(tensors[1], tensors[3], value)
        else:
            keys, values = self._rounded(tensors[0], key), self._rounded(tensors[1], value)

        parts = zip(_split(query, tensors[0].parts), keys, values, strict=True)
        mixed = ops.concat([self._attend(layer, inputs.soft_cap, *part) for part in parts], 1)
        return ops.transpose(reshape(mixed, 1, layer.heads, -1, layer.value_size), [0, 2, 1, 3])

    def _attend(
        self, layer: Layer, soft_cap: float | None, query: ov.Output, keys: ov.Node, values: ov.Node
    ) -> ov.Node:
        scores = ops.matmul(query, keys, False, not self._form.transposed_keys)
        if soft_cap:
            scores = ops.tanh(ops.multiply(scores, floats(1 / soft_cap)))
            scores = ops.multiply(scores, floats(soft_cap))
        # One mask serves every head. With the heads first, the CPU plugin cannot fuse all of this
        # into one kernel, which is up to twice as slow for few rows. A 0 keeps the number of slots.
        kv_heads, group = query.get_partial_shape()[1].get_length(), layer.heads // layer.kv_heads
        by_head = [kv_heads * group, 1] if self._form.scatter else [1, kv_heads * group]
        scores = ops.reshape(scores, [*by_head, -1, 0], special_zero=True)
        weights = ops.softmax(ops.add(scores, self._mask(layer)), 3)
        weights = ops.reshape(weights, [1, kv_heads, -1, 0], special_zero=True)
        return ops.matmul(weights, values, False, self._form.transposed_values)

    def _rounded(self, tensor: CacheTensor, rows: ov.Node) -> list[ov.Node]:
        """Each part of an fp16 cache, with the new rows."""
        rows = rows if self._form.half_precision else _round_to_fp16(rows)
        return self._joined(tensor, self._exchange(tensor, rows), rows)

    def _quantised(self, tensor: CacheTensor, scales: CacheTensor, rows: ov.Node) -> list[ov.Node]:
        """Each part of an int8 cache, scaled back as it is expanded, with the new rows."""
        whole, scale = _quantise(rows)
        per_token = (1, -1) if tensor.transposed else (-1, 1)
        past = [
            ops.multiply(part, reshape(factors, 1, tensor.heads // tensor.parts, *per_token))
            for part, factors in zip(
                self._exchange(tensor, whole), self._exchange(scales, scale), strict=True
            )
        ]
        return self._joined(tensor, past, ops.multiply(whole, scale))

    def _exchange(self, tensor: CacheTensor, rows: ov.Node) -> list[ov.Node]:
        """Gives the host the new rows as an output, and takes the cached ones as inputs."""
        stored = ops.convert(_laid_out(tensor, rows), np.dtype(tensor.dtype))
        self.results.append(result(tensor.output_name, stored))
        shape = tensor.input_shape(-1)
        return [
            ops.convert(parameter(name, shape, tensor.dtype), "f32") for name in tensor.input_names
        ]

    def _joined(self, tensor: CacheTensor, past: list[ov.Node], rows: ov.Node) -> list[ov.Node]:
        axis = tensor.token_axis
        parts = zip(past, _split(_laid_out(tensor, rows), tensor.parts), strict=True)
        if self._form.scatter:
            return [
                ops.scatter_update(old, self._positions, new, np.int32(axis)) for old, new in parts
            ]
        return [ops.concat([old, new], axis) for old, new in parts]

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


def _laid_out(tensor: CacheTensor, rows: ov.Node) -> ov.Node:
    return ops.transpose(rows, [0, 1, 3, 2]) if tensor.transposed else rows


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
    """Whole numbers that fit a signed byte, and a scale for each head and token."""
    largest = ops.reduce_max(ops.abs(value), np.int32(3), keep_dims=True)
    scale = ops.maximum(ops.multiply(largest, floats(1 / INT8_LARGEST)), floats(INT8_LEAST_SCALE))
    return ops.round(ops.divide(value, scale), "half_to_even"), scale
