"""Position scaling that depends on the length of the sequence, such as LongRoPE.

The exported graph takes that length from the highest position in the call. With chunks, padding
and drafts that is wrong, so the host passes the true length instead.
"""

from bisect import bisect_left

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.errors import UnsupportedModel
from pipeline.graph.spec import LENGTH, POSITIONS
from pipeline.ir.nodes import (
    consumers,
    evaluate,
    model_of,
    of_type,
    parameter,
    redirect,
    reshape,
    result,
    upstream,
)

_COMPARISONS = ("Greater", "GreaterEqual", "Less", "LessEqual")


def follow_length(outputs: list[ov.Node], max_positions: int) -> int | None:
    """Adds the length input if need be, and returns the last length before the factors switch."""
    length = parameter(LENGTH, [1], np.int32)
    nodes = list(upstream(outputs))
    for node in of_type(nodes, "ReduceMax", "Parameter"):
        if node.get_friendly_name() == "max_context_len":
            redirect(node, _shaped_like(node, length))
        elif node.get_type_name() == "ReduceMax" and _reads_only(node, POSITIONS):
            redirect(node, _shaped_like(node, ops.subtract(length, np.int32(1))))
    if not consumers(length):
        return None

    switches = [n for n in of_type(upstream(outputs), *_COMPARISONS) if _reads_only(n, LENGTH)]
    names = {node.get_name() for node in switches}
    past_switches = upstream(outputs, stop=lambda node: node.get_name() in names)
    thresholds = {_threshold(node, max_positions) for node in switches} - {max_positions}
    if len(thresholds) > 1 or any(node.get_friendly_name() == LENGTH for node in past_switches):
        raise UnsupportedModel(
            "The model's position scaling changes with the length of the text, "
            "in another way than by one switch."
        )
    return thresholds.pop() if thresholds else None


def _reads_only(node: ov.Node, name: str) -> bool:
    inputs = (n for n in upstream([node]) if n.get_type_name() == "Parameter")
    first = next(inputs, None)
    return first is not None and first.get_friendly_name() == name and next(inputs, None) is None


def _shaped_like(node: ov.Node, value: ov.Node) -> ov.Node:
    rank = node.get_output_partial_shape(0).rank.get_length()
    return ops.convert(reshape(value, *[1] * rank), node.get_element_type())


def _threshold(comparison: ov.Node, max_positions: int) -> int:
    model = model_of([result("switch", comparison)], "switch")

    def outcome(length: int) -> bytes:
        return evaluate(model, {LENGTH: [length]})[0].tobytes()

    short = outcome(1)
    return bisect_left(range(1, max_positions + 1), True, key=lambda n: outcome(n) != short)
