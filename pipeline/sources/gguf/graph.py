"""Gives the graph of OpenVINO's GGUF front end the inputs, state and layout of an exported model.

The front end follows llama.cpp: activations have four axes, and the caller owns the cache and the
mask. It also leaves out some of what a file says about positions, which is put right here.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.op.util import Variable, VariableInfo

from pipeline.ir.nodes import (
    behind,
    consumers,
    evaluate,
    floats,
    model_of,
    of_type,
    parameter,
    redirect,
    reshape,
    result,
    source,
    upstream,
)
from pipeline.sources.gguf.reading import GgufModel

_BY_HEAD = [0, 2, 1, 3]
_MASKED = np.finfo(np.float16).min
_USUAL_BASE = 10_000.0
_GEMMA_27B_LAYERS = 62


def as_exported(converted: ov.Model, model: GgufModel) -> ov.Model:
    """Consumes ``converted``."""
    given = {node.friendly_name: node for node in converted.get_parameters()}
    attentions = of_type(converted.get_ordered_ops(), "ScaledDotProductAttention")
    if len(attentions) != model.setting("block_count"):
        raise ValueError("its attention has a form that is not supported.")
    builder = _Builder(model)
    _drop_fourth_axis(converted, given, builder.tokens)
    for attention in attentions:
        builder.replace(attention)
    logits = result("logits", converted.get_results()[0].input_value(0))
    _share_equal_nodes(model_of([logits], "logits").get_ordered_ops())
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
        self.tokens, self._padding, self._positions, self._beams = self.inputs
        self.sinks: list[ov.Node] = []

    def replace(self, attention: ov.Node) -> None:
        model = self._model
        query = source(behind(source(attention), "Transpose"))  # before it is rounded to fp16
        _, heads, _, size = (d.get_min_length() for d in attention.get_input_partial_shape(0))
        key, value = (
            behind(source(attention, port), "Transpose", "Reshape", "Broadcast", "Unsqueeze")
            for port in (1, 2)
        )
        is_local = "swa" in behind(source(attention, 3), "Convert", "Slice").friendly_name
        for rows in (query, _new_rows(key)):
            self._mend_rope(rows, is_local)
        scale = float(source(attention, 4).get_data().ravel()[0])
        if model.architecture == "gemma3" and model.setting("block_count") == _GEMMA_27B_LAYERS:
            scale = (model.setting("embedding_length") / heads) ** -0.5
        slides = {"gemma3": is_local, "phi3": True}.get(model.architecture)
        attended = ops.scaled_dot_product_attention(
            _by_head(query, heads, size),
            self._cached(key, heads),
            self._cached(value, heads),
            self._mask(model.setting("attention.sliding_window", 0) if slides else 0),
            floats(size**-0.5 if scale == np.float16(size**-0.5) else scale),  # it rounds to fp16
        )
        (merged,) = consumers(attention)
        while merged.get_type_name() != "Reshape":
            (merged,) = consumers(merged)
        width = merged.get_output_partial_shape(0)[-1].get_length()
        redirect(merged, ops.reshape(ops.transpose(attended, _BY_HEAD), [0, 0, width], True))

    def _cached(self, update: ov.Node, heads: int) -> ov.Node:
        """Every token's rows, for each of the query's heads. ``update`` wrote the new ones."""
        *_, kv_heads, size = (d.get_min_length() for d in update.get_input_partial_shape(0))
        info = VariableInfo()
        info.data_shape, info.data_type = ov.PartialShape([-1, kv_heads, -1, size]), ov.Type.f32
        layer, role = divmod(len(self.sinks), 2)
        info.variable_id = f"past_key_values.{layer}.{('key', 'value')[role]}"
        variable = Variable(info)
        shape = ops.concat([_length(self.tokens, [0]), ops.constant([kv_heads, 0, size])], 0)
        past = ops.read_value(ops.broadcast(floats(0), shape), variable)
        past = ops.gather(past, self._beams, np.int32(0))
        whole = ops.concat([past, _by_head(_new_rows(update), kv_heads, size)], 2)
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

    def _mend_rope(self, rows: ov.Node, is_local: bool) -> None:
        model, ends = self._model, ("MatMul", "Sin", "Cos")
        nodes = upstream([rows], stop=lambda node: node.get_type_name() in ends)
        for function in of_type(list(nodes), "Sin", "Cos"):
            if len(function.get_output_partial_shape(0)) == 3:  # already mended
                continue
            positions = ops.unsqueeze(ops.convert(self._positions, "f32"), 2)
            angles = ops.multiply(
                positions, self._with_long_rope(self._frequencies(function, is_local))
            )
            mended = (ops.sin if function.get_type_name() == "Sin" else ops.cos)(angles)
            if (factor := model.setting("rope.scaling.attn_factor", 1)) != 1:
                mended = ops.multiply(mended, floats(factor))
            redirect(function, ops.unsqueeze(mended, 2))

    def _frequencies(self, function: ov.Node, is_local: bool) -> np.ndarray:
        """The front end leaves out Llama 3's factors, and scales Gemma 3's local layers too."""
        model, angles = self._model, model_of([ops.result(function.input_value(0))], "angles")
        found = evaluate(angles, {"inp_pos": [[[[1]]]]})[0].ravel()
        exponents = -np.linspace(0, 1, len(found), endpoint=False)
        if is_local and model.architecture == "gemma3":
            return model.setting("rope.freq_base_swa", _USUAL_BASE) ** exponents
        if (scaling := model.setting("rope.scaling.type")) != "yarn":
            found = model.setting("rope.freq_base", _USUAL_BASE) ** exponents
            found /= (scaling != "none" and model.setting("rope.scaling.factor")) or 1
        has_factors = "rope_freqs.weight" in model.tensors
        return found / model.vector("rope_freqs.weight") if has_factors else found

    def _with_long_rope(self, frequencies: np.ndarray) -> ov.Node:
        model = self._model
        if "rope_factors_long.weight" not in model.tensors:
            return floats(frequencies)
        long, short = (model.vector(f"rope_factors_{name}.weight") for name in ("long", "short"))
        original = np.int64(model.setting("rope.scaling.original_context_length"))
        is_long = ops.greater_equal(ops.reduce_max(self._positions, [0, 1]), original)
        return ops.select(is_long, floats(frequencies / long), floats(frequencies / short))


def _new_rows(update: ov.Node) -> ov.Node:
    """Before they are rounded to fp16."""
    return source(behind(source(update, 2), "Reshape"))


def _by_head(rows: ov.Node, heads: int, size: int) -> ov.Node:
    return ops.transpose(ops.reshape(rows, [0, -1, heads, size], True), _BY_HEAD)


def _share_equal_nodes(nodes: list[ov.Node]) -> None:
    """Of those that read no weights. Each layer would compute them again."""
    known: dict[object, ov.Node] = {}
    shared = set()
    for node in nodes:
        values = node.input_values()
        if node.get_type_name() == "Constant":
            if len(node.shape) > 1 and node.get_byte_size() > 64:  # weights
                continue
            key: object = str(node.get_element_type()), str(node.shape), node.get_data().tobytes()
        elif node.get_type_name() == "Parameter":
            key = node.get_name()
        elif node.get_type_name() == "ReadValue":
            continue
        elif all(value.get_node().get_name() in shared for value in values):
            key = node.get_type_name(), str(node.get_attributes()), *values
        else:
            continue
        if node.get_output_size() == 1 and known.setdefault(key, node) is not node:
            redirect(node, known[key])
        shared.add(node.get_name())


def _length(value: ov.Node, axis: int | list[int]) -> ov.Node:
    return ops.gather(ops.shape_of(value), axis, np.int32(0))
