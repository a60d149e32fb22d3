"""Turns an exported model into a body and an output head, with rows and window left to pin."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.config import CacheType
from pipeline.errors import UnsupportedModel
from pipeline.graph import integer, retro
from pipeline.graph.attention import AttentionBuilder
from pipeline.graph.experts import route_experts
from pipeline.graph.extension import Extension
from pipeline.graph.half import keep_in_range
from pipeline.graph.lookup import look_up_on_host
from pipeline.graph.normalise import EXPORT_AGAIN, Attention, normalise
from pipeline.graph.recurrences import Extracted, extract
from pipeline.graph.retro_file import Retrofit
from pipeline.graph.rope import follow_length, follow_positions
from pipeline.graph.rope_tables import take_rope_tables_from_host
from pipeline.graph.segments import cut
from pipeline.graph.spec import (
    HIDDEN,
    LENGTH,
    LOGITS,
    POSITIONS,
    TOKENS,
    Geometry,
    GraphForm,
    Layer,
    Mixer,
    RopeTable,
)
from pipeline.graph.tidy import merge_transposes
from pipeline.graph.wide import split_wide
from pipeline.ir.nodes import (
    consumers,
    floats,
    model_of,
    of_type,
    parameter,
    redirect,
    reshape,
    result,
    upstream,
)
from pipeline.ir.weights import Projection, decompressed, find_projections, find_tables

_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_MOST_POSITIONS = 2**18
_HOST_INPUTS = ("past.", "mask.", "mixed.", "retro.")
_SCALE_FACTOR = ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"]
_LEAST_SCALE_FACTOR = 8.0  # what the exporter records; older IRs have none


@dataclass(frozen=True)
class Rewritten:
    body: list[ov.Model]  # the whole of it, or its segments
    head: ov.Model
    geometry: Geometry
    tables: ov.Model | None = None  # the embeddings and the output layer, as they were exported
    recurrences: Sequence[Extracted] = ()


def rewrite(
    model: ov.Model,
    config: dict[str, Any],
    form: GraphForm,
    kv: CacheType,
    extended: bool = False,
    retrofit: Retrofit | None = None,
) -> Rewritten:
    """Consumes ``model``. Raises ``UnsupportedModel`` for any part that would come out wrong."""
    limits = (config[key] for key in _POSITION_KEYS if config.get(key))
    declared = min(next(limits, _MOST_POSITIONS), _MOST_POSITIONS)
    found = normalise(model, declared)
    attentions = [each for each in found if isinstance(each, Attention)]
    if not form.call_out:
        _check_inline(found, model)
    route_experts(model)
    logits = result(LOGITS, model.get_results()[0].input_value(0))
    projections = find_projections(model.get_ordered_ops())

    positions, length = _replace_inputs(model), parameter(LENGTH, [1], np.int32)
    follow_positions([logits], positions)
    trained = _trusted_positions(config, attentions, declared)
    extension = Extension(attentions, trained, declared) if extended else None
    if extension:
        extension.scale_queries(positions)
    # Fused attention has no soft cap, so the export loses it.
    mixers = _Mixers(AttentionBuilder(form, kv), config.get("attn_logit_softcapping"))
    results = [mixers.replace(each) for each in found]

    hidden, head_projection, hidden_size = _cut_off_head(logits)
    projections = [p for p in projections if p.node.get_name() != head_projection.node.get_name()]
    outputs = [hidden, *chain.from_iterable(results)]
    if retrofit:
        outputs.append(retro.Builder(retrofit.shape, retrofit.tensors).insert(mixers.sums))
    switches = follow_length(outputs, ops.minimum(length, np.int32(declared)), declared)
    _check_long_rope(config, switches, declared)
    if extension:
        extension.scale_base(length)
        switches += extension.switches
    max_positions = extension.max_positions if extension else trained
    nodes = list(upstream(outputs))
    _check_nothing_is_left(nodes)
    rope_tables: tuple[RopeTable, ...] = ()
    if form.half_precision:
        rope_tables = take_rope_tables_from_host(outputs, switches, max_positions)
        keep_in_range(outputs, _scale_factor(model))
    geometry = Geometry(
        layers=tuple(mixers.layers.values()),
        recurrences=tuple(each.recurrence for each in mixers.extracted),
        mixers=tuple(mixers.replaced),
        hidden_size=hidden_size,
        trained_positions=trained,
        max_positions=max_positions,
        rope_switches=switches,
        weight_formats=tuple(sorted({projection.format for projection in projections})),
        weight_bytes=sum(_held_bytes(projection, form) for projection in projections),
        rope_tables=rope_tables,
        retro=retrofit.shape if retrofit else None,
    )
    head = model_of([logits], "head")
    if not form.call_out:
        look_up_on_host(outputs)
        merge_transposes(body := model_of(outputs, "body"))
        return Rewritten([body], head, geometry)
    tables = _tables(logits, head_projection, nodes)
    _fit_to_kernels(projections, head_projection, nodes, form)
    return Rewritten(cut([*results, [hidden]], positions), head, geometry, tables, mixers.extracted)


class _Mixers:
    """Replaces a model's attentions and recurrences, from first to last."""

    def __init__(self, builder: AttentionBuilder, soft_cap: float | None) -> None:
        self._builder, self._soft_cap = builder, soft_cap
        self.replaced: list[Mixer] = []
        self.layers: dict[str, Layer] = {}  # by their cache
        self.extracted: list[Extracted] = []
        self.sums: list[ov.Node | None] = []  # where each attention joins the residual stream

    def replace(self, found: Attention | ov.Node) -> list[ov.Node]:
        """Returns the outputs that the host reads."""
        segment = len(self.replaced)
        if not isinstance(found, Attention):
            self.replaced.append(Mixer(len(self.extracted), is_recurrent=True))
            self.extracted.append(extract(found, segment, self.replaced[-1]))
            return self.extracted[-1].results
        layer, writes = (
            replace(found.layer, soft_cap=self._soft_cap),
            found.cache not in self.layers,
        )
        if self.layers.setdefault(found.cache, layer) != layer:
            raise UnsupportedModel("Layers that share their keys attend to them in different ways.")
        mixer = Mixer(list(self.layers).index(found.cache), writes=writes, sinks=found.sinks)
        self.replaced.append(mixer)
        mixed, results = self._builder.build(segment, mixer, layer, found.node.input_values()[:3])
        redirect(found.output, mixed)
        self.sums.append(total := retro.attention_sum(mixed))
        if total:
            total.set_friendly_name(retro.sum_name(segment + 1))
        return results


def _check_inline(found: list[Attention | ov.Node], model: ov.Model) -> None:
    layers = [each.layer for each in found if isinstance(each, Attention)]
    for part, is_there in {
        "recurrent state": len(layers) < len(found),
        "a mixture of experts": of_type(model.get_ops(), "TopK"),
        "attention sinks": any(layer.has_sinks for layer in layers),
        "ALiBi": any(layer.slopes for layer in layers),
    }.items():
        if is_there:
            raise UnsupportedModel(f"The model has {part}, which runs only on the CPU.")


def _tables(logits: ov.Node, head: Projection, nodes: list[ov.Node]) -> ov.Model:
    """A copy of the output layer and of the token lookups, which later changes leave alone."""
    vocabulary = head.stored.shape[0]
    lookups = [ops.result(t.node) for t in find_tables(nodes) if t.stored.shape[0] == vocabulary]
    return model_of([logits, *lookups], "tables").clone()


def _held_bytes(projection: Projection, form: GraphForm) -> int:
    widened = projection.format.dtype == "fp16" and not form.half_precision  # to f32
    return projection.stored.get_byte_size() * (2 if widened else 1)


def _fit_to_kernels(
    projections: list[Projection], head: Projection, nodes: list[ov.Node], form: GraphForm
) -> None:
    """Rewrites the projections for fast CPU kernels that give equal bits at any row count."""
    int8 = [p for p in projections if integer.qualifies(p) and not form.has_vnni(p.format)]
    if form.has_vnni(integer.SYMMETRIC_INT8):
        integer.make_symmetric(int8)
    elif form.integer_projections:
        integer.use_integer_arithmetic([*int8, head] if integer.qualifies(head) else int8)
        integer.decompress_after_lookup(find_tables(nodes) if int8 else [])
    done = {projection.node.get_name() for projection in int8}
    others = [p for p in projections if p.node.get_name() not in done and not p.is_of_experts]
    for projection in others:
        if projection.is_plain_matrix:
            weights = decompressed(projection.stored, projection.scale, projection.zero_point)
            projection.node.input(1).replace_source_output(weights.output(0))
    _keep_nan([projection for projection in others if form.has_vnni(projection.format)])
    split_wide([projection for projection in others if not form.has_vnni(projection.format)])


def _keep_nan(projections: list[Projection]) -> None:
    """Turns a NaN into an infinity, which survives the VNNI kernels' rounding to 8 bits.

    On x86, ``min(NaN, inf)`` is inf. An activation that several projections read needs no guard: it
    comes from the residual stream, which carries the NaN on.
    """
    for projection in projections:
        activation = projection.node.input_value(0)
        if len(activation.get_target_inputs()) == 1:
            guarded = ops.minimum(activation, floats(np.inf))
            projection.node.input(0).replace_source_output(guarded.output(0))


def _replace_inputs(model: ov.Model) -> ov.Node:
    """Lays activations out as ``[1, rows, hidden]``, and returns the positions input."""
    inputs = {name: parameter(name, [-1], np.int32) for name in (TOKENS, POSITIONS)}
    for old in model.get_parameters():
        names = old.output(0).get_names()
        name = TOKENS if "input_ids" in names else POSITIONS if "position_ids" in names else None
        if name is not None:
            for unsqueeze in of_type(consumers(old), "Unsqueeze"):
                row = ops.convert(reshape(inputs[name], 1, -1), old.get_element_type())
                redirect(unsqueeze, row)
    return inputs[POSITIONS]


def _cut_off_head(logits: ov.Node) -> tuple[ov.Node, Projection, int]:
    """Gives the last projection its own input, and returns the output that is to feed it."""
    last = of_type(upstream([logits], lambda node: node.get_type_name() == "MatMul"), "MatMul")
    projections = find_projections(last)
    if len(last) != 1 or not projections:
        raise UnsupportedModel("The model's logits do not come from one output layer.")
    matmul = last[0]
    size = matmul.get_input_shape(1)[1 if matmul.get_transpose_b() else 0]
    hidden = result(HIDDEN, reshape(matmul.input_value(0), 1, -1, size))
    matmul.input(0).replace_source_output(parameter(HIDDEN, [1, -1, size], np.float32).output(0))
    if len(of_type(upstream([logits]), "Parameter")) > 1:
        raise UnsupportedModel("The model's output layer reads more than the last hidden state.")
    return hidden, projections[0], size


def _check_nothing_is_left(nodes: list[ov.Node]) -> None:
    """Refuses state, operations across tokens and inputs that the rewrite has not replaced."""
    for node in nodes:
        kind, name = node.get_type_name(), node.get_friendly_name()
        if kind.startswith("Paged") or kind in ("ReadValue", "Loop", "TensorIterator"):
            raise UnsupportedModel(f"The model has an unknown kind of recurrent state ({kind}).")
        if kind == "CumSum" and not of_type(consumers(node), "GroupedMatMul"):
            raise UnsupportedModel(f"The model counts along the sequence ({name}).")
        ours = name in (TOKENS, POSITIONS, LENGTH) or name.startswith(_HOST_INPUTS)
        if kind == "Parameter" and not ours:
            raise UnsupportedModel(f"The model reads '{name}' outside its attention.")


def _check_long_rope(config: dict[str, Any], switches: tuple[int, ...], limit: int) -> None:
    """Some exporters freeze a branch that depends on length. The graph then lacks the feature."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    original = rope.get("original_max_position_embeddings") or config.get(
        "original_max_position_embeddings", 0
    )
    if "long_factor" in rope and original < limit and not switches:
        raise UnsupportedModel(f"The IR has lost the model's LongRoPE switch. {EXPORT_AGAIN}")


def _trusted_positions(config: dict[str, Any], attentions: list[Attention], limit: int) -> int:
    """The longest sequence that the IR computes correctly.

    If the export has lost a sliding or a chunked mask, that is the size of its window.
    """
    slides = config.get("use_sliding_window", True) and "sliding_attention" in config.get(
        "layer_types", ["sliding_attention"]
    )
    if slides and not any(attention.layer.sliding_window for attention in attentions):
        limit = min(limit, config.get("sliding_window") or limit)
    return min(limit, config.get("attention_chunk_size") or limit)


def _scale_factor(exported: ov.Model) -> float:
    """The exporter's divisor for activations in fp16, which the NPU's plugin does not apply."""
    if not exported.has_rt_info(_SCALE_FACTOR):
        return _LEAST_SCALE_FACTOR
    return max(float(exported.get_rt_info(_SCALE_FACTOR).astype(str)), _LEAST_SCALE_FACTOR)
