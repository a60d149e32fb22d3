"""Gives the graph of OpenVINO's GGUF front end the inputs, state and layout of an exported model.

The front end follows llama.cpp: activations have four axes, and the caller owns the cache and the
mask.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.op.util import Variable, VariableInfo

from pipeline.ir.nodes import (
    behind,
    consumers,
    floats,
    of_type,
    parameter,
    redirect,
    reshape,
    result,
    source,
)
from pipeline.sources.gguf.reading import GgufModel
from pipeline.sources.gguf.rope import Rope, by_head

_BY_TOKEN = [0, 2, 1, 3]
_MASKED = np.finfo(np.float16).min
_GEMMA_27B_LAYERS = 62


def as_exported(converted: ov.Model, model: GgufModel) -> ov.Model:
    """Consumes ``converted``."""
    given = {node.friendly_name: node for node in converted.get_parameters()}
    attentions = of_type(converted.get_ordered_ops(), "ScaledDotProductAttention")
    if len(attentions) != model.setting("block_count"):
        raise ValueError("its attention has a form that is not supported.")
    builder = _Builder(model)
    _drop_fourth_axis(converted, given, builder.tokens)
    for node in of_type(converted.get_ops(), "Power"):
        if (
            source(node).get_type_name() == "Sqrt"
        ):  # the NPU's plugin matches a norm by its division
            redirect(node, ops.divide(floats(1), source(node)))
    for attention in attentions:
        builder.replace(attention)
    logits = result("logits", converted.get_results()[0].input_value(0))
    return ov.Model([logits], builder.sinks, builder.inputs, "model")


def _drop_fourth_axis(converted: ov.Model, given: dict[str, ov.Node], tokens: ov.Node) -> None:
    for node in converted.get_ordered_ops():
        if (
            node.get_type_name() == "Unsqueeze"
            and (lookup := source(node)).get_type_name() == "Gather"
        ):
            if behind(source(lookup, 1), "Squeeze").get_name() == given["inp_tokens"].get_name():
                redirect(node, ops.gather(lookup.input_value(0), tokens, np.int32(0)))
            else:  # picks the rows whose logits are wanted
                node.output(0).replace(source(lookup).input_value(0))


class _Builder:
    """Replaces each attention with one that keeps its cache as the model's state."""

    def __init__(self, model: GgufModel) -> None:
        self._model = model
        names = ("input_ids", "attention_mask", "position_ids")
        self.inputs = [parameter(name, [-1, -1], np.int64) for name in names]
        self.inputs.append(parameter("beam_idx", [-1], np.int32))
        self.tokens, self._padding, positions, self._beams = self.inputs
        self.sinks: list[ov.Node] = []
        self._rope = Rope(model, positions)

    def replace(self, attention: ov.Node) -> None:
        model = self._model
        query = source(behind(source(attention), "Transpose"))  # before it is rounded to fp16
        _, heads, _, size = (d.get_min_length() for d in attention.get_input_partial_shape(0))
        key, value = (
            behind(source(attention, port), "Transpose", "Reshape", "Broadcast", "Unsqueeze")
            for port in (1, 2)
        )
        kv_heads = key.get_input_partial_shape(0)[2].get_length()
        is_local = "swa" in behind(source(attention, 3), "Convert", "Slice").friendly_name
        scale = float(source(attention, 4).get_data().ravel()[0])
        if model.architecture == "gemma3" and model.setting("block_count") == _GEMMA_27B_LAYERS:
            scale = (model.setting("embedding_length") / heads) ** -0.5
        slides = {"gemma3": is_local, "phi3": True}.get(model.architecture)
        attended = ops.scaled_dot_product_attention(
            self._rope.replacing(query, heads, size, is_local),
            self._cached(self._rope.replacing(_new_rows(key), kv_heads, size, is_local), heads),
            self._cached(by_head(_new_rows(value), kv_heads, size), heads),
            self._mask(model.setting("attention.sliding_window", 0) if slides else 0),
            floats(size**-0.5 if scale == np.float16(size**-0.5) else scale),  # it rounds to fp16
        )
        (merged,) = consumers(attention)
        while merged.get_type_name() != "Reshape":
            (merged,) = consumers(merged)
        width = merged.get_output_partial_shape(0)[-1].get_length()
        redirect(merged, ops.reshape(ops.transpose(attended, _BY_TOKEN), [0, 0, width], True))

    def _cached(self, rows: ov.Node, heads: int) -> ov.Node:
        """Appends ``rows`` to a new cache. Returns ``[batch, heads, tokens, size]``."""
        _, kv_heads, _, size = (d.get_min_length() for d in rows.get_output_partial_shape(0))
        info = VariableInfo()
        info.data_shape, info.data_type = ov.PartialShape([-1, kv_heads, -1, size]), ov.Type.f32
        layer, role = divmod(len(self.sinks), 2)
        info.variable_id = f"past_key_values.{layer}.{('key', 'value')[role]}"
        variable = Variable(info)
        shape = ops.concat([_length(self.tokens, [0]), ops.constant([kv_heads, 0, size])], 0)
        past = ops.read_value(ops.broadcast(floats(0), shape), variable)
        past = ops.gather(past, self._beams, np.int32(0))
        whole = ops.concat([past, rows], 2)
        self.sinks.append(ops.assign(whole, variable))
        if heads == kv_heads:
            return whole
        copies = [1, 1, heads // kv_heads, 1, 1]
        grouped = ops.broadcast(ops.unsqueeze(whole, 2), copies, broadcast_spec="BIDIRECTIONAL")
        return ops.reshape(grouped, [0, heads, -1, size], True)

    def _mask(self, window: int) -> ov.Node:
        total, rows = _length(self._padding, 1), _length(self.tokens, 1)
        slots = ops.range(np.int64(0), total, np.int64(1), "i64")
        own = ops.range(ops.subtract(total, rows), total, np.int64(1), "i64")
        distances = ops.subtract(reshape(own, 1, 1, -1, 1), slots)
        visible = ops.greater_equal(distances, np.int64(0))
        if window:
            visible = ops.logical_and(visible, ops.less(distances, np.int64(window)))
        present = ops.convert(ops.unsqueeze(self._padding, [1, 2]), "boolean")
        return ops.select(ops.logical_and(visible, present), floats(0), floats(_MASKED))


def _new_rows(update: ov.Node) -> ov.Node:
    """The rows that ``update`` writes into a cache, before rounding to fp16."""
    return source(behind(source(update, 2), "Reshape"))


def _length(value: ov.Node, axis: int | list[int]) -> ov.Node:
    return ops.gather(ops.shape_of(value), axis, np.int32(0))
