"""Position scaling that depends on the length of the sequence, such as LongRoPE.

The exported graph takes that length from the highest position in the call. With chunks, padding
and drafts that is wrong, so the host passes the true length instead.
"""

from bisect import bisect_left

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.errors import UnsupportedModel
from pipeline.graph.spec import LENGTH, POSITIONS, TOKENS
from pipeline.ir.nodes import (
    consumers,
    evaluate,
    model_of,
    of_type,
    redirect,
    reshape,
    result,
    source,
    upstream,
)

_CACHE_LENGTH = "max_context_len"  # an input that the paged-attention pass adds
_COMPARISONS = ("Greater", "GreaterEqual", "Less", "LessEqual")


def follow_positions(outputs: list[ov.Node], positions: ov.Node) -> None:
    """Makes RoPE read ``positions``.

    Some exports count positions from the cache's length, which differs between the sequences of a
    batch.
    """
    functions = of_type(upstream(outputs), "Sin", "Cos")
    for node in list(upstream(functions, stop=lambda node: node.get_type_name() == "ShapeOf")):
        counts = node.get_type_name() == "Range" or (
            node.get_type_name() == "Add" and source(node).get_type_name() == "Range"
        )
        if counts and _CACHE_LENGTH in _inputs_of(node) and _is_position(node):
            redirect(node, ops.convert(positions, node.get_element_type()))


def _is_position(counter: ov.Node) -> bool:
    """Whether ``counter`` gives 99 for the last token of a sequence of 100."""
    given = {TOKENS: [0], _CACHE_LENGTH: 100}
    if not _inputs_of(counter) <= given.keys():
        return False
    model = model_of([result("counted", counter)], "counted").clone()
    model.reshape({port: [1] for port in model.inputs if port.partial_shape.is_dynamic})
    return evaluate(model, given)[0].tolist() == [99]


def follow_length(outputs: list[ov.Node], length: ov.Node, max_positions: int) -> tuple[int, ...]:
    """Makes the graph read ``length``. Returns the last length before RoPE switches, if it does."""
    nodes = list(upstream(outputs))
    for node in of_type(nodes, "ReduceMax", "Parameter"):
        if node.get_friendly_name() == _CACHE_LENGTH:
            redirect(node, _shaped_like(node, length))
        elif node.get_type_name() == "ReduceMax" and _reads_only(node, POSITIONS):
            redirect(node, _shaped_like(node, ops.subtract(length, np.int32(1))))
    if not consumers(length):
        return ()

    switches = [n for n in of_type(upstream(outputs), *_COMPARISONS) if _reads_only(n, LENGTH)]
    names = {node.get_name() for node in switches}
    past_switches = upstream(outputs, stop=lambda node: node.get_name() in names)
    thresholds = {_threshold(node, max_positions) for node in switches} - {max_positions}
    if len(thresholds) > 1 or any(node.get_friendly_name() == LENGTH for node in past_switches):
        raise UnsupportedModel(
            "The model's position scaling changes with the length of the text, "
            "in another way than by one switch."
        )
    return tuple(thresholds)


def _inputs_of(node: ov.Node) -> set[str]:
    return {each.get_friendly_name() for each in of_type(upstream([node]), "Parameter")}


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
