"""Finds out what each layer may attend to, by running the exported model's own mask logic.

OpenVINO's attention pass discards that logic, and recognises only some ways to write a sliding
window. Whatever it missed would be computed wrongly, without an error.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.core import CORE
from pipeline.errors import UnsupportedModel
from pipeline.ir.nodes import model_of, of_type, redirect, result, upstream

_ROWS = 2  # enough to see whether a token can look ahead
_MASKED_BELOW = -9_000


def sliding_windows(exported: ov.Model, length: int) -> list[int]:
    """Each layer's window, or 0 where the last of ``length`` tokens still sees the first."""
    model = _at_end_of_sequence(exported, length)
    attentions = of_type(model.get_ordered_ops(), "ScaledDotProductAttention")
    masked = {index: node for index, node in enumerate(attentions) if not node.get_causal()}
    if any(node.get_input_size() < 4 for node in masked.values()):
        raise UnsupportedModel("The model's attention is not causal.")
    windows = [0] * len(attentions)
    masks = _run_masks([node.input_value(3) for node in masked.values()], length)
    for index, mask in zip(masked, masks, strict=True):
        windows[index] = _window_of(mask, length, index)
    return windows


def _at_end_of_sequence(exported: ov.Model, length: int) -> ov.Model:
    """A copy with the fixed shapes that it has for the last rows of a sequence."""
    model = exported.clone()
    for state in of_type(model.get_ordered_ops(), "ReadValue"):
        _, *rest = state.get_output_partial_shape(0)
        shape = [1] + [size.get_length() if size.is_static else length - _ROWS for size in rest]
        if all(size.is_static for size in rest):
            raise UnsupportedModel(
                "The model has recurrent state, which cannot be rolled back to an earlier token."
            )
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
    # The masks ask activations for their shapes only, and must not make the layers run.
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


def _window_of(mask: np.ndarray, length: int, layer: int) -> int:
    visible = mask if mask.dtype == bool else mask > _MASKED_BELOW
    if mask.dtype != bool and mask[visible].any():
        raise UnsupportedModel(f"Layer {layer} adds a bias to its attention scores, such as ALiBi.")
    window = int(visible.reshape(-1, visible.shape[-1])[-1].sum())
    distance = np.arange(length - _ROWS, length)[:, None] - np.arange(length)
    expected = (distance >= 0) & (distance < window)
    if visible.shape[-2:] != expected.shape or (visible != expected).any():
        raise UnsupportedModel(
            f"The attention mask of layer {layer} is neither causal nor a sliding window."
        )
    return window if window < length else 0
