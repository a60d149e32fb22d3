"""Keeps a graph's values within fp16, for a device that computes in nothing wider.

Trained models carry a few huge values in their residual stream. So the stream runs scaled down, and
each norm, whose result does not depend on scale, gets its input back as large as is safe to square.
The norms and the weights keep the patterns that the NPU's compiler matches.
"""

from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.ir.nodes import constant_value, consumers, floats, of_type, source, upstream

_SAFE_TO_SQUARE = 128.0
_LINEAR = ("Add", "Reshape")


@dataclass(frozen=True)
class _Norm:
    value: ov.Output
    readers: list[ov.Node]  # the norm's own operations that read it


def keep_in_range(outputs: list[ov.Node], factor: float) -> None:
    """Divides the residual stream by ``factor``, and guards every norm."""
    norms = [norm for node in upstream(outputs) if (norm := _as_norm(node))]
    # Norms of single heads, which have a fourth axis, are not on the stream.
    scaled = _shrink_stream([n for n in norms if len(n.value.get_partial_shape()) < 4], factor)
    for norm in norms:
        value = norm.readers[0].input_value(0)
        on_stream = scaled and len(value.get_partial_shape()) < 4
        guarded = _guard(value, factor if on_stream else 1.0)
        for reader in norm.readers:
            for port in reader.inputs():
                if port.get_source_output() == value:
                    port.replace_source_output(guarded.output(0))


def _as_norm(node: ov.Node) -> _Norm | None:
    """A LayerNorm, or the square that begins an RMSNorm."""
    if node.get_type_name() == "MVN":
        return _Norm(node.input_value(0), [node])
    if node.get_type_name() != "Power" or not np.all(constant_value(node.input_value(1)) == 2):
        return None
    chain = [node]
    while len(chain) < 6 and len(following := consumers(chain[-1])) == 1:
        chain += following
    kinds = [link.get_type_name() for link in chain[1:]]
    if kinds[:3] != ["ReduceMean", "Add", "Sqrt"]:
        return None
    value = node.input_value(0)
    users = [
        link for link in of_type(chain[4:], "Multiply", "Divide") if value in link.input_values()
    ]
    return _Norm(value, [node, users[0]]) if users else None


def _shrink_stream(norms: list[_Norm], factor: float) -> bool:
    """Scales every term of the sums that the norms read, unless something else reads them too."""
    starts = [norm.value.get_node() for norm in norms]
    sums: dict[str, ov.Node] = {}
    terms: dict[str, ov.Node] = {}
    while starts:
        node = starts.pop()
        if node.get_type_name() not in _LINEAR:
            terms[node.get_name()] = node
        elif sums.setdefault(node.get_name(), node) is node:
            operands = 2 if node.get_type_name() == "Add" else 1
            starts += [source(node, index) for index in range(operands)]
    inside = sums.keys() | {reader.get_name() for norm in norms for reader in norm.readers}
    for node in (*sums.values(), *terms.values()):
        others = [reader for reader in consumers(node) if reader.get_name() not in inside]
        if node.get_output_size() > 1 or len(of_type(others, "ShapeOf")) < len(others):
            return False
    for term in terms.values():
        _shrink(term, factor)
    return True


def _shrink(term: ov.Node, factor: float) -> None:
    """Divides a term by ``factor``, ahead of its projection and gating, which could overflow."""
    ports = list(term.output(0).get_target_inputs())
    for kind, operand in (("MatMul", 0), ("Multiply", 1)):
        node = ports[0].get_source_output().get_node()
        if node.get_type_name() == kind and len(consumers(node)) == len(ports):
            ports = [node.input(operand)]
    smaller = ops.multiply(ports[0].get_source_output(), floats(1 / factor))
    for port in ports:
        port.replace_source_output(smaller.output(0))


def _guard(value: ov.Output, factor: float) -> ov.Node:
    """``value * factor``, with each row scaled down as needed to stay within ``_SAFE_TO_SQUARE``.

    That leaves the norm's result unchanged, since its epsilon is negligible in so large a row.
    """
    largest = ops.reduce_max(ops.abs(value), np.int32(-1), keep_dims=True)
    divisor = ops.multiply(largest, floats(1 / _SAFE_TO_SQUARE))
    return ops.divide(value, ops.maximum(divisor, floats(1 / factor)))
