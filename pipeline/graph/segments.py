"""Cuts a body at its call-outs, and joins the pieces into models of fixed shape.

Segment ``n`` runs from the attention of layer ``n - 1`` to that of layer ``n``. The last one ends
in the hidden state. Values that pass between segments are ``[1, rows, width]``, and go by name.
"""

from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.errors import UnsupportedModel
from pipeline.graph.spec import POSITIONS, TOKENS, attended_name
from pipeline.graph.tidy import tidy
from pipeline.ir.nodes import (
    check_fixed,
    model_of,
    of_type,
    parameter,
    redirect,
    reshape,
    result,
    upstream,
)

ENABLED = "enabled"

_SOME_ROWS = 3  # to find the shapes at


def cut(outputs: list[list[ov.Node]], positions: ov.Node) -> list[ov.Model]:
    """``outputs`` has the results of each segment: those for a call-out, or the hidden state."""
    body = model_of([node for results in outputs for node in results], "body")
    if of_type(body.get_ops(), "ShapeOf"):
        _take_shapes_from(positions, body)
        body = model_of(body.get_results(), "body")
    tidy(body)
    check_fixed(pin_rows(body, _SOME_ROWS))

    # Nodes that no token affects have no segment, so each that reads them gets its own copy.
    # RoPE's sines and cosines are computed once, in the first.
    starts = {TOKENS: 0} | {attended_name(layer): layer + 1 for layer in range(len(outputs))}
    segment_of = {node.get_name(): n for n, results in enumerate(outputs) for node in results}
    crossings: dict[tuple[ov.Output, int], list[ov.Input]] = {}
    for node in body.get_ordered_ops():
        values, name = node.input_values(), node.get_name()
        earlier = [segment_of.get(value.get_node().get_name(), -1) for value in values]
        own = max(earlier) if earlier else starts.get(node.get_friendly_name(), -1)
        if node.get_type_name() in ("Sin", "Cos") and _rows_axis(node.output(0)) is not None:
            own = max(own, 0)
        own = segment_of.setdefault(name, own)
        for index, segment in enumerate(earlier):
            if 0 <= segment < own:
                crossings.setdefault((values[index], own), []).append(node.input(index))

    outputs = [list(results) for results in outputs]
    names: dict[ov.Output, str] = {}
    for (value, _), readers in crossings.items():
        shape = _with_open_rows(value)
        standard = [1, -1, int(np.prod(value.shape)) // _SOME_ROWS]
        if value not in names:
            names[value] = f"carried.{len(names)}"
            given = value if shape == standard else reshape(value, *standard)
            outputs[segment_of[value.get_node().get_name()]].append(result(names[value], given))
        taken = parameter(names[value], standard, np.float32)
        for reader in readers:
            reader.replace_source_output(
                (taken if shape == standard else reshape(taken, *shape)).output(0)
            )
    for node in body.get_parameters():
        node.set_partial_shape(_open(node))
    return [model_of(results, "segment").clone() for results in outputs]


def pin_rows(model: ov.Model, rows: int) -> ov.Model:
    """Fixes the rows of every input, in place."""
    for node in model.get_parameters():
        shape = [rows if size.is_dynamic else size.get_length() for size in _open(node)]
        node.set_partial_shape(ov.PartialShape(shape))
    model.validate_nodes_and_infer_types()
    return model


def side_by_side(model: ov.Model, row_counts: Sequence[int]) -> ov.Model:
    """One model with a copy of ``model`` for each row count, of which a call runs one.

    The CPU plugin packs a weight once for all the graphs of a compiled model. Each copy is the
    body of a loop that runs once or not at all, which unlike ``If`` costs nothing when it is off.
    Ports are named by ``port_name``, and the input ``ENABLED`` switches a copy on.
    """
    inputs, outputs = [], []
    whole = (0, 1, 1, -1, 0)  # a loop's one slice of axis 0
    for rows in row_counts:
        body = pin_rows(model.clone(), rows)
        parameters, results = body.get_parameters(), body.get_results()
        body.add_results([ops.result(ops.constant([True]))])
        inputs.append(parameter(port_name(ENABLED, rows), [1], bool))
        loop = ops.loop(ops.constant([1]), inputs[-1])
        loop.set_function(body)
        loop.set_special_body_ports([-1, len(results)])
        for inner in parameters:
            name, dtype = inner.get_friendly_name(), inner.get_element_type().to_dtype()
            inputs.append(parameter(port_name(name, rows), inner.shape, dtype))
            if len(inner.shape) == 1:
                loop.set_invariant_input(inner, inputs[-1].output(0))
            else:  # a sliced input is copied only if the loop runs
                loop.set_sliced_input(inner, inputs[-1].output(0), *whole)
        for inner in results:
            value = loop.get_concatenated_slices(inner.output(0), *whole)
            outputs.append(result(port_name(inner.get_friendly_name(), rows), value))
    return ov.Model(outputs, inputs, "stage")


def port_name(name: str, rows: int) -> str:
    return f"{name}/{rows}"


def port_name_parts(port: str) -> tuple[str, int]:
    name, _, rows = port.rpartition("/")
    return name, int(rows)


def _open(node: ov.Node) -> ov.PartialShape:
    """The shape of an input with its rows left open."""
    shape = list(node.get_partial_shape())
    if len(shape) == 3 or node.get_friendly_name() in (TOKENS, POSITIONS):
        shape[len(shape) // 2] = ov.Dimension(-1)
    return ov.PartialShape(shape)


def _rows_axis(value: ov.Output) -> int | None:
    """None unless the value is one row of numbers for each token."""
    wide = [(axis, size) for axis, size in enumerate(value.shape) if size != 1]
    fits = wide and wide[0][1] == _SOME_ROWS and value.get_element_type() == ov.Type.f32
    return wide[0][0] if fits else None


def _with_open_rows(value: ov.Output) -> list[int]:
    shape = list(value.shape)
    if (axis := _rows_axis(value)) is None:
        raise UnsupportedModel(
            f"The model passes '{value.get_node().get_friendly_name()}' between its layers, "
            "which is not one row of numbers for each token."
        )
    shape[axis] = -1
    return shape


def _take_shapes_from(positions: ov.Node, body: ov.Model) -> None:
    """Computes each shape from the number of rows, so that no activation is kept for its shape."""
    nodes = of_type(upstream(body.get_results()), "ShapeOf")
    trials = []
    for rows in (_SOME_ROWS, _SOME_ROWS + 1):
        check_fixed(pin_rows(body, rows))
        trials.append([np.array(node.get_input_shape(0), np.int64) for node in nodes])
    for node, fewer, more in zip(nodes, *trials, strict=True):
        step = more - fewer
        shape = ops.add(ops.multiply(ops.shape_of(positions), step), fewer - step * _SOME_ROWS)
        redirect(node, ops.convert(shape, node.get_element_type()))
