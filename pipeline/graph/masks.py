"""Finds out what each layer may attend to, by running the exported model's own mask logic.

OpenVINO's attention pass discards that logic, and recognises only some ways to write a sliding
window or ALiBi. Whatever it missed would be computed wrongly, without an error.
"""

from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.core import CORE
from pipeline.errors import UnsupportedModel
from pipeline.ir.nodes import model_of, of_type, redirect, result, upstream

_ROWS = 2  # enough to see whether a token can look ahead
_MASKED_BELOW = -9_000


@dataclass(frozen=True)
class Mask:
    sliding_window: int = 0  # 0: the last token still sees the first
    slopes: tuple[float, ...] = ()


def masks_of(exported: ov.Model, length: int) -> list[Mask]:
    """The mask of each attention layer, for a sequence of ``length`` tokens."""
    model = _at_end_of_sequence(exported, length)
    attentions = of_type(model.get_ordered_ops(), "ScaledDotProductAttention")
    masked = {index: node for index, node in enumerate(attentions) if not node.get_causal()}
    if any(node.get_input_size() < 4 for node in masked.values()):
        raise UnsupportedModel("The model's attention is not causal.")
    found = [Mask()] * len(attentions)
    masks = _run_masks([node.input_value(3) for node in masked.values()], length)
    for index, mask in zip(masked, masks, strict=True):
        found[index] = _read_mask(mask, length, index)
    return found


def _at_end_of_sequence(exported: ov.Model, length: int) -> ov.Model:
    """A copy with the fixed shapes that it has for the last rows of a sequence."""
    model = exported.clone()
    for state in of_type(model.get_ordered_ops(), "ReadValue"):
        _, *rest = state.get_output_partial_shape(0)
        shape = [1] + [size.get_length() if size.is_static else length - _ROWS for size in rest]
        redirect(state, ops.parameter(shape, state.get_element_type()))
    model = model_of(model.get_results(), "probe")
    model.reshape({name: list(value.shape) for name, value in _inputs(model, length).items()})
    return model


def _inputs(model: ov.Model, length: int) -> dict[str, np.ndarray]:
    known = {
        "input_ids": np.zeros((1, _ROWS)),
        "token_type_ids": np.zeros((1, _ROWS)),
        "position_ids": np.arange(length - _ROWS, length)[None],
        "attention_mask": np.ones((1, length)),
        "beam_idx": np.zeros(1),
    }
    names = {name for port in model.inputs for name in port.get_names()}
    return {name: value for name, value in known.items() if name in names}


def _run_masks(masks: list[ov.Output], length: int) -> list[np.ndarray]:
    if not masks:
        return []
    results = [result(f"mask {index}", mask) for index, mask in enumerate(masks)]
    # The masks read only the shapes of activations. With those as constants, no layer has to run.
    for node in of_type(upstream(results, _is_fixed_shape), "ShapeOf"):
        if _is_fixed_shape(node):
            shape = list(node.get_input_shape(0))
            redirect(node, ops.constant(shape, node.get_element_type()))
    model = model_of(results, "masks")
    inputs = _inputs(model, length)
    if len(inputs) < len(model.inputs):
        raise UnsupportedModel("The model's attention mask depends on its activations.")
    compiled = CORE.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    outputs = compiled(inputs)
    return [outputs[index] for index in range(len(masks))]


def _is_fixed_shape(node: ov.Node) -> bool:
    return node.get_type_name() == "ShapeOf" and node.get_input_partial_shape(0).is_static


def _read_mask(mask: np.ndarray, length: int, layer: int) -> Mask:
    visible = mask if mask.dtype == bool else mask > _MASKED_BELOW
    window = int(visible.reshape(-1, visible.shape[-1])[-1].sum())
    distance = np.arange(length - _ROWS, length)[:, None] - np.arange(length)
    expected = (distance >= 0) & (distance < window)
    if visible.shape[-2:] != expected.shape or (visible != expected).any():
        raise UnsupportedModel(
            f"The attention mask of layer {layer} is neither causal nor a sliding window."
        )
    is_biased = mask.dtype != bool and mask[visible].any()
    slopes = _slopes(mask.reshape(-1, _ROWS, length), distance, window, layer) if is_biased else ()
    return Mask(window if window < length else 0, slopes)


def _slopes(bias: np.ndarray, distance: np.ndarray, window: int, layer: int) -> tuple[float, ...]:
    """ALiBi's slopes, from ``bias`` of ``[heads, rows, length]``.

    Each row is taken relative to the token's own slot, since softmax ignores a common offset.
    """
    bias = bias.astype(np.float64)
    own = bias[:, distance == 0]
    slopes = (own[:, -1] - bias[:, -1, -window]) / max(window - 1, 1)
    errors = np.abs(own[:, :, None] - slopes[:, None, None] * distance - bias)
    rounding = 1e-6 * (1 + slopes.max() * bias.shape[-1])  # of the export's own f32
    if slopes.min() <= 0 or errors[:, (distance >= 0) & (distance < window)].max() > rounding:
        raise UnsupportedModel(f"Layer {layer} adds a bias other than ALiBi to its scores.")
    return tuple(slopes.tolist())
