"""RoPE for a GGUF model, in the form that an export has and with all that the file says of it.

OpenVINO's front end leaves out Llama 3's factors and LongRoPE, and scales Gemma 3's local layers
too. The NPU's plugin also computes its form wrongly.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.ir.nodes import (
    behind,
    consumers,
    evaluate,
    floats,
    model_of,
    of_type,
    redirect,
    source,
    upstream,
)
from pipeline.ir.weights import find_projections
from pipeline.sources.gguf.reading import GgufModel

_USUAL_BASE = 10_000.0


class Rope:
    def __init__(self, model: GgufModel, positions: ov.Node) -> None:
        self._model, self._positions = model, positions
        self._tables: dict[bool, list[ov.Node]] = {}

    def replacing(self, rotated: ov.Node, heads: int, size: int, is_local: bool) -> ov.Node:
        """From the front end's query or key to ours, ``[batch, heads, tokens, size]``."""
        is_local &= self._model.architecture == "gemma3"
        if is_local not in self._tables:
            self._tables[is_local] = self._cosines_and_sines(_cosines(rotated)[0], is_local)
        cosines, sines = self._tables[is_local]
        channels = cosines.get_output_partial_shape(0)[3].get_length()
        while _cosines(rotated):
            rotated = source(rotated)
        plain = behind(rotated, "VariadicSplit", "Slice", "Transpose", "Reshape")
        if self._model.architecture == "llama":
            # Its files pair neighbouring channels, where others pair the halves of a head.
            order = np.r_[0:channels:2, 1:channels:2, channels:size]
            _reorder_outputs(plain, (np.arange(heads)[:, None] * size + order).ravel())
        rows = by_head(plain, heads, size)

        def part(start: int, stop: int) -> ov.Node:
            return ops.slice(rows, [start], [stop], [1], [3])

        negated = ops.multiply(part(channels // 2, channels), floats(-1))
        turned = ops.multiply(ops.concat([negated, part(0, channels // 2)], -1), sines)
        if channels == size:
            return ops.add(ops.multiply(rows, cosines), turned)
        first = ops.add(ops.multiply(part(0, channels), cosines), turned)
        return ops.concat([first, part(channels, size)], -1)

    def _cosines_and_sines(self, cosine: ov.Node, is_local: bool) -> list[ov.Node]:
        """``cosine`` is the front end's, which knows the channels and computes YaRN."""
        positions = ops.unsqueeze(ops.convert(self._positions, "f32"), 2)
        angles = ops.multiply(positions, self._with_long_rope(self._frequencies(cosine, is_local)))
        angles = ops.concat([angles, angles], -1)
        tables = [ops.cos(angles), ops.sin(angles)]
        (scaled,) = consumers(cosine)
        factor = source(scaled, 1).get_data().item()
        if (factor := factor * self._model.setting("rope.scaling.attn_factor", 1)) != 1:
            tables = [ops.multiply(table, floats(factor)) for table in tables]
        return [ops.unsqueeze(table, 1) for table in tables]

    def _frequencies(self, cosine: ov.Node, is_local: bool) -> np.ndarray:
        model, angles = self._model, model_of([ops.result(cosine.input_value(0))], "angles")
        found = evaluate(angles, {"inp_pos": [[[[1]]]]})[0].ravel()
        exponents = -np.linspace(0, 1, len(found), endpoint=False)
        if is_local:
            return model.setting("rope.freq_base_swa", _USUAL_BASE) ** exponents
        if (scaling := model.setting("rope.scaling.type")) != "yarn":
            found = model.setting("rope.freq_base", _USUAL_BASE) ** exponents
            factor = model.setting("rope.scaling.factor") or model.setting("rope.scale_linear")
            found /= factor if factor and scaling != "none" else 1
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


def by_head(rows: ov.Node, heads: int, size: int) -> ov.Node:
    return ops.transpose(ops.reshape(rows, [0, 0, heads, size], True), [0, 2, 1, 3])


def _cosines(rows: ov.Node) -> list[ov.Node]:
    """The Cos nodes between a projection and ``rows``."""
    return of_type(upstream([rows], stop=lambda node: node.get_type_name() == "MatMul"), "Cos")


def _reorder_outputs(node: ov.Node, order: np.ndarray) -> None:
    """Permutes the output channels of a projection, and of its bias if it has one."""
    (projection,) = find_projections([behind(node, "Add")])
    bias = behind(source(node, 1), "Convert") if node.get_type_name() == "Add" else None
    for constant in filter(
        None, (projection.stored, projection.scale, projection.zero_point, bias)
    ):
        tensor = ov.Tensor(constant.get_element_type(), constant.shape)
        rows = constant.get_data().reshape(-1).view(np.uint8).reshape(len(order), -1)
        tensor.data.reshape(-1).view(np.uint8)[:] = rows[order].ravel()
        redirect(constant, ov.op.Constant(tensor, shared_memory=True))
