"""Routes each token of a mixture of experts through its chosen experts only.

Most exports run every expert on every token, and weight the others with zero. The CPU plugin undoes
that only in a graph with open shapes. It runs a ``GroupedMatMul`` token by token, so that a token's
result does not depend on the rest of the call.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.utils.node_factory import NodeFactory

from pipeline.ir.nodes import behind, constant_value, of_type, redirect, reshape, source, upstream

_LAYOUT = ("Reshape", "Unsqueeze", "Transpose")
_FIRST_AXIS = np.int32(0)


def route_experts(model: ov.Model) -> None:
    """A pattern that is not recognised stays dense, which is slow but correct."""
    for total in of_type(model.get_ordered_ops(), "ReduceSum"):
        product = source(total)
        if product.get_type_name() != "Multiply" or not _is(total.input_value(1), 0):
            continue
        last, scatter = behind(source(product), "Reshape"), behind(source(product, 1), *_LAYOUT)
        if scatter.get_type_name() != "ScatterElementsUpdate":
            continue
        zeros = behind(source(scatter), "Broadcast")
        if _is(zeros.output(0), 0) and (experts := _experts_before(last)):
            mixed = _through_chosen(experts, *scatter.input_values()[1:3])
            ones = [1] * (len(total.get_output_partial_shape(0)) - 2)
            redirect(total, reshape(mixed, *ones, -1, _width(last)))


def _experts_before(last: ov.Node) -> list[ov.Node]:
    """The tokens' copies, the experts' MatMuls and Adds, and ``last``. Empty if not recognised."""

    def is_copies(node: ov.Node) -> bool:
        return node.get_type_name() == "Reshape" and source(node).get_type_name() == "Tile"

    nodes = list(upstream([last], stop=is_copies))
    copies, matmuls = list(filter(is_copies, nodes)), of_type(nodes, "MatMul")
    is_plain = all(n.get_transpose_b() and len(n.get_input_partial_shape(1)) == 3 for n in matmuls)
    if len(copies) != 1 or of_type(nodes, "Parameter") or not is_plain:
        return []
    return [*copies, *matmuls, *of_type(nodes, "Add"), last]


def _through_chosen(experts: list[ov.Node], chosen: ov.Output, weights: ov.Output) -> ov.Node:
    """``chosen`` and ``weights`` are ``[rows, experts of a token]``."""
    copies, *operations, last = experts
    count = copies.get_output_partial_shape(0)[0].get_length()
    per_token, width = chosen.get_partial_shape()[1].get_length(), _width(last)
    flat = reshape(ops.convert(chosen, "i32"), -1)
    by_expert, order = _sorted(flat)
    passed = ops.less_equal(flat, np.arange(count, dtype=np.int32)[:, None])
    ends = ops.reduce_sum(ops.convert(passed, "i32"), np.int32(1))

    tokens = reshape(source(copies).input_value(0), -1, _width(copies))
    rows = ops.gather(tokens, ops.divide(order, np.int32(per_token)), _FIRST_AXIS)
    result = ops.unsqueeze(last, _FIRST_AXIS)  # a handle that survives replacing ``last``
    redirect(copies, ops.unsqueeze(rows, _FIRST_AXIS))
    for node in operations:
        first, second = node.input_values()
        if node.get_type_name() == "MatMul":
            given = reshape(first, -1, second.shape[2])
            grouped = NodeFactory("opset17").create("GroupedMatMul", [given, second, ends])
            redirect(node, ops.unsqueeze(grouped, _FIRST_AXIS))
        elif second.partial_shape.is_static and list(second.shape)[:-1] == [count, 1]:  # a bias
            own = ops.gather(reshape(second, count, -1), by_expert, _FIRST_AXIS)
            node.input(1).replace_source_output(own.output(0))
    by_token = ops.gather(reshape(source(result), -1, width), _sorted(order)[1], _FIRST_AXIS)
    weighted = ops.multiply(
        reshape(by_token, -1, per_token, width), reshape(weights, -1, per_token, 1)
    )
    return ops.reduce_sum(weighted, np.int32(1))


def _sorted(values: ov.Node | ov.Output) -> list[ov.Output]:
    """The values in ascending order, and where each was."""
    count = ops.squeeze(ops.shape_of(values), _FIRST_AXIS)
    return ops.topk(values, count, 0, "min", "value", stable=True).outputs()


def _is(value: ov.Output, number: int) -> bool:
    found = constant_value(value)
    return found is not None and bool(np.all(found == number))


def _width(node: ov.Node) -> int:
    return node.get_output_partial_shape(0)[-1].get_length()
