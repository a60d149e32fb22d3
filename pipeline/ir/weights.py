"""Recognises the weights of a projection, as the export tools compress them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.ir.nodes import behind, floats, of_type, reshape, source

_WIDTHS = {"i8": "int8", "u8": "int8", "i4": "int4", "u4": "int4", "f16": "fp16", "f32": "fp32"}


@dataclass(frozen=True, order=True)
class WeightFormat:
    dtype: str  # "int4", "int8", "fp16", "fp32", or OpenVINO's name for any other
    quantised: bool = False
    symmetric: bool = True
    group: int = 0  # the weights that share a scale; 0: all those of an output channel

    def __str__(self) -> str:
        if not self.quantised:
            return self.dtype
        grouping = f"in groups of {self.group}" if self.group else "per channel"
        return f"{self.dtype} {'symmetric' if self.symmetric else 'asymmetric'} {grouping}"


@dataclass(frozen=True)
class Projection:
    """A MatMul (or a Gather from a table) whose weights are ``(stored - zero_point) * scale``."""

    node: ov.Node
    stored: ov.Node
    scale: ov.Node | None
    zero_point: ov.Node | None

    @property
    def is_of_experts(self) -> bool:
        """Whether the weights are a stack of matrices, one for each expert."""
        return self.node.get_type_name() != "Gather" and len(self.node.get_input_shape(1)) == 3

    @property
    def is_plain_matrix(self) -> bool:
        """Whether the weights are a quantised ``[outputs, inputs]``, as ``decompressed`` builds."""
        node, scale = self.node, self.scale
        if scale is None or scale.get_element_type() not in (ov.Type.f16, ov.Type.f32):
            return False
        outputs, *inputs = self.stored.shape
        is_matrix = list(node.get_input_shape(1)) == [outputs, np.prod(inputs)]
        return is_matrix and node.get_transpose_b()

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """Dequantises these rows of the weights, to f32 ``[len(ids), inputs]``."""
        stored, element, shape, scale, zero_point = self._by_row
        chosen = ov.Tensor(stored[ids].ravel(), [len(ids), *shape], element)
        values = _as_floats(ov.op.Constant(chosen, shared_memory=True))
        return ((values - zero_point[ids]) * scale[ids]).reshape(len(ids), -1)

    def matrix(self) -> np.ndarray:
        return self.rows(np.arange(self.stored.shape[0]))

    @cached_property
    def _by_row(self) -> tuple[np.ndarray, ov.Type, list[int], np.ndarray, np.ndarray]:
        count, *shape = self.stored.shape
        scale, zero_point = (
            np.broadcast_to(
                _as_floats(part) if part else np.float32(absent), [count, *shape[:-1], 1]
            )
            for part, absent in ((self.scale, 1), (self.zero_point, 0))
        )
        stored = self.stored.get_data().reshape(-1).view(np.uint8).reshape(count, -1)
        return stored, self.stored.get_element_type(), shape, scale, zero_point

    @property
    def format(self) -> WeightFormat:
        type_name = self.stored.get_element_type().get_type_name()
        width = _WIDTHS.get(type_name, type_name)
        if self.scale is None:
            return WeightFormat(width)
        # Older exports store symmetric weights unsigned, with one zero point for them all.
        symmetric = self.zero_point is None or np.prod(self.zero_point.shape) == 1
        group = int(np.prod(self.stored.shape) // np.prod(self.scale.shape))
        is_grouped = len(self.stored.shape) == 3 + self.is_of_experts
        return WeightFormat(width, True, bool(symmetric), group * is_grouped)


def find_projections(nodes: list[ov.Node]) -> list[Projection]:
    readers = of_type(nodes, "MatMul", "GroupedMatMul")
    return [found for node in readers if (found := _match(node, port=1))]


def find_tables(nodes: list[ov.Node]) -> list[Projection]:
    return [found for node in of_type(nodes, "Gather") if (found := _match(node, port=0))]


def decompressed(stored: ov.Node, scale: ov.Node, zero_point: ov.Node | None) -> ov.Node:
    """A matrix ``[outputs, inputs]``, in the shortest form that the CPU plugin recognises."""
    weights = ops.convert(stored, "f32")
    if zero_point is not None:
        weights = ops.subtract(weights, ops.convert(zero_point, "f32"))
    weights = ops.multiply(weights, floats(scale.get_data()))
    return reshape(weights, weights.shape[0], -1) if len(weights.shape) == 3 else weights


def packed(values: np.ndarray, element: ov.Type) -> ov.Node:
    """A constant. Values of four bits are given one to a byte, and stored low half first."""
    tensor = ov.Tensor(element, list(values.shape))
    if element.bitwidth == 4:
        flat = np.append(values.astype(np.uint8), np.zeros(values.size % 2, np.uint8))
        values = (flat[::2] & 15 | flat[1::2] << 4).view(tensor.data.dtype)
    tensor.data[:] = values
    return ov.op.Constant(tensor)


def _as_floats(constant: ov.Node) -> np.ndarray:
    data = constant.get_data()
    if ov.Type(data.dtype) == constant.get_element_type():
        return data.astype(np.float32)
    # A type that numpy lacks, such as int4 or bf16.
    return constant.get_data(dtype=np.float32, copy=True).reshape(constant.shape)


def _match(reader: ov.Node, port: int) -> Projection | None:
    node = behind(source(reader, port), "Convert", "Reshape")
    operands: dict[str, ov.Node] = {}
    for operation in ("Multiply", "Subtract"):
        if node.get_type_name() == operation:
            operands[operation] = behind(source(node, 1), "Convert")
            node = behind(source(node), "Convert")
    if any(part.get_type_name() != "Constant" for part in (node, *operands.values())):
        return None
    return Projection(reader, node, operands.get("Multiply"), operands.get("Subtract"))
