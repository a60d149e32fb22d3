"""Brings any decoder to one form: a single node for each attention or recurrence, and no state."""

from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino._offline_transformations import paged_attention_transformation

from pipeline.errors import UnsupportedModel
from pipeline.graph import recurrences
from pipeline.graph.masks import Mask, masks_of
from pipeline.graph.spec import Layer
from pipeline.ir.nodes import constant_value, consumers, of_type

EXPORT_AGAIN = "If an older tool exported it, pass the original checkpoint to export it again."

_KNOWN_INPUTS = {"input_ids", "attention_mask", "position_ids", "token_type_ids", "beam_idx"}
_ATTENTION = "PagedAttentionExtension"
_CACHE_PORT, _SCALE_PORT, _WINDOW_PORT, _SLOPES_PORT, _SINKS_PORT = 3, 9, 10, 11, 20
# The paged cache and its bookkeeping, which the host's cache replaces.
_PAGING_PORTS = {3, 4, 5, 6, 7, 8, 12}


@dataclass(frozen=True)
class Attention:
    node: ov.Node  # its first inputs are query, key and value
    output: ov.Node  # its result, as [batch, rows, heads, size]
    layer: Layer
    cache: str  # its name, which is equal for attentions that share keys and values
    sinks: tuple[float, ...] = ()


def normalise(model: ov.Model, max_positions: int) -> list[Attention | ov.Node]:
    """Changes ``model`` in place, and returns its attentions and recurrences from first to last."""
    _check_exported_form(model)
    masks = masks_of(model, max_positions)
    shapes = (variable.get_info().data_shape for variable in model.get_variables())
    growing = [shape for shape in shapes if any(size.is_dynamic for size in list(shape)[1:])]
    if (cached_layers := len(growing) // 2) > len(masks):
        raise UnsupportedModel(
            f"Only {len(masks)} of the model's {cached_layers} layers use fused attention."
        )
    paged_attention_transformation(model)
    nodes = of_type(model.get_ordered_ops(), _ATTENTION, *recurrences.OPERATIONS)
    if (matched := len(of_type(nodes, _ATTENTION))) != len(masks):
        raise UnsupportedModel(
            f"The rewrite matched {matched} of the model's {len(masks)} attention layers."
        )
    return [
        _read(node, masks.pop(0), max_positions) if node.get_type_name() == _ATTENTION else node
        for node in nodes
    ]


def _check_exported_form(model: ov.Model) -> None:
    names = {port.any_name for port in model.inputs}
    if "encoder_hidden_states" in names:
        raise UnsupportedModel("The model is an encoder-decoder; only decoders are supported.")
    if not model.get_sinks():
        raise UnsupportedModel(f"The IR keeps no KV cache as its state. {EXPORT_AGAIN}")
    if unknown := [port.any_name for port in model.inputs if not port.names & _KNOWN_INPUTS]:
        raise UnsupportedModel(f"The model needs inputs that text does not give: {unknown}.")
    if not of_type(model.get_ordered_ops(), "ScaledDotProductAttention"):
        raise UnsupportedModel(
            f"The rewrite matched nothing: the IR has no fused attention operation. {EXPORT_AGAIN}"
        )


def _read(node: ov.Node, mask: Mask, max_positions: int) -> Attention:
    ports, window = node.input_values(), mask.sliding_window
    computed = {_SCALE_PORT, _WINDOW_PORT, _SINKS_PORT, *([_SLOPES_PORT] if mask.slopes else [])}
    for port in set(range(3, len(ports))) - _PAGING_PORTS - computed:
        value = constant_value(ports[port])
        # A scalar 0 switches a feature off; a vector of zeros does not.
        if value is None or (value.size > 0 if value.ndim else value != 0):
            raise UnsupportedModel(
                f"The model uses input {port} of OpenVINO's paged attention, which is not "
                "supported."
            )

    scale, declared_window = (constant_value(ports[port]) for port in (_SCALE_PORT, _WINDOW_PORT))
    if scale is None or scale.size != 1:
        raise UnsupportedModel("The model's attention scale is not one constant.")
    if not window and declared_window is not None and 0 < declared_window.item() < max_positions:
        raise UnsupportedModel("The model's sliding window contradicts its attention mask.")

    kv_heads, key_size, value_size = (
        int(node.rt_info[key].value) for key in ("num_k_heads", "k_head_size", "v_head_size")
    )
    width = ports[0].get_partial_shape()[1]
    outputs = consumers(node)
    if width.is_dynamic or [output.get_type_name() for output in outputs] != ["Reshape"]:
        raise UnsupportedModel("The number of the model's attention heads is left open.")
    heads = width.get_length() // key_size
    sinks = constant_value(ports[_SINKS_PORT])
    if sinks is None or not {sinks.size, len(mask.slopes)} <= {0, heads}:
        raise UnsupportedModel("The model's attention has not one sink or slope for each head.")
    layer = Layer(
        heads,
        kv_heads,
        key_size,
        value_size,
        window,
        float(np.ravel(scale)[0]),
        slopes=mask.slopes,
        has_sinks=bool(sinks.size),
    )
    cache = ports[_CACHE_PORT].get_node().get_friendly_name()
    return Attention(node, outputs[0], layer, cache, tuple(sinks.ravel().tolist()))
