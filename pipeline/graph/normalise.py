"""Brings any exported decoder to one form: a single attention node in each layer, and no state."""

from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino._offline_transformations import paged_attention_transformation

from pipeline.errors import UnsupportedModel
from pipeline.graph.masks import sliding_windows
from pipeline.graph.spec import Layer
from pipeline.ir.nodes import constant_value, consumers, of_type

EXPORT_AGAIN = "If an older tool exported it, pass the original checkpoint to export it again."

_KNOWN_INPUTS = {"input_ids", "attention_mask", "position_ids", "token_type_ids", "beam_idx"}
_SCALE_PORT, _WINDOW_PORT = 9, 10
# The paged cache and its bookkeeping, which the host's cache replaces.
_PAGING_PORTS = {3, 4, 5, 6, 7, 8, 12}
_FEATURE_PORTS = {11: "ALiBi slopes", 20: "attention sinks"}


@dataclass(frozen=True)
class Attention:
    node: ov.Node  # its first inputs are query, key and value
    output: ov.Node  # the reshape that splits its result into heads
    layer: Layer


def normalise(model: ov.Model, max_positions: int) -> list[Attention]:
    """Changes ``model`` in place, and returns its attention nodes from first to last."""
    _check_exported_form(model)
    windows = sliding_windows(model, max_positions)
    if (cached_layers := len(model.get_sinks()) // 2) > len(windows):
        raise UnsupportedModel(
            f"Only {len(windows)} of the model's {cached_layers} layers use fused attention."
        )
    paged_attention_transformation(model)
    nodes = of_type(model.get_ordered_ops(), "PagedAttentionExtension")
    if len(nodes) != len(windows):
        raise UnsupportedModel(
            f"The rewrite matched {len(nodes)} of the model's {len(windows)} attention layers."
        )
    return [_read(node, window, max_positions) for node, window in zip(nodes, windows, strict=True)]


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


def _read(node: ov.Node, window: int, max_positions: int) -> Attention:
    ports = node.input_values()
    for port in set(range(3, len(ports))) - _PAGING_PORTS - {_SCALE_PORT, _WINDOW_PORT}:
        value = constant_value(ports[port])
        # A scalar 0 switches a feature off; a vector of zeros does not.
        if value is None or (value.size > 0 if value.ndim else value != 0):
            feature = _FEATURE_PORTS.get(port, f"input {port} of OpenVINO's paged attention")
            raise UnsupportedModel(f"The model's attention uses {feature}, which is not supported.")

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
    layer = Layer(heads, kv_heads, key_size, value_size, window, float(np.ravel(scale)[0]))
    return Attention(node, outputs[0], layer)
