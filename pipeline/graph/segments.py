"""Cuts a body at its call-outs, and joins the pieces into models of fixed shape.

Segment ``n`` runs from mixer ``n - 1`` to mixer ``n``. The last one ends in the hidden state.
Values that pass between segments are ``[1, rows, width]``, and go by name.
"""

import math
from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.errors import UnsupportedModel
from pipeline.graph.spec import POSITIONS, TOKENS, mixed_name
from pipeline.graph.tidy import tidy
from pipeline.ir.nodes import (
    check_fixed,
    consumers,
    model_of,
    of_type,
    parameter,
    redirect,
    reshape,
    result,
    upstream,
)

ENABLED = "enabled"

_SOME_ROWS = 3  # shapes are compared at this row count and the next, to find the axis of the rows


def cut(outputs: list[list[ov.Node]], positions: ov.Node) -> list[ov.Model]:
    """``outputs`` has the results of each segment: those for a call-out, or the hidden state."""
    body = model_of([node for results in outputs for node in results], "body")
    if of_type(body.get_ops(), "ShapeOf"):
        _take_shapes_from(positions, body)
        body = model_of(body.get_results(), "body")
    tidy(body)
    nodes = body.get_ordered_ops()
    axes = _rows_axes(body, nodes)
    segment_of = _place(nodes, outputs, axes)
    crossings: dict[tuple[ov.Output, int], list[ov.Input]] = {}
    for node in nodes:
        own = segment_of[node.get_name()]
        for index, value in enumerate(node.input_values()):
            if 0 <= segment_of[value.get_node().get_name()] < own:
                crossings.setdefault((value, own), []).append(node.input(index))

    outputs = [list(results) for results in outputs]
    names: dict[ov.Output, str] = {}
    for (value, _), readers in crossings.items():
        if (axis := axes.get(value)) is None:
            raise UnsupportedModel(
                f"The model passes '{value.get_node().get_friendly_name()}' between its layers, "
                "which is not one row of numbers for each token."
            )
        shape = [-1 if index == axis else size for index, size in enumerate(value.shape)]
        standard = [1, -1, -math.prod(shape)]
        order = [axis, *(index for index in range(len(shape)) if index != axis)]
        is_by_row = math.prod(shape[:axis]) == 1
        if value not in names:
            names[value] = f"carried.{len(names)}"
            given = value if is_by_row else ops.transpose(value, order)
            given = given if shape == standard else reshape(given, *standard)
            outputs[segment_of[value.get_node().get_name()]].append(result(names[value], given))
        taken = parameter(names[value], standard, np.float32)
        if not is_by_row:
            taken = ops.transpose(reshape(taken, *(shape[n] for n in order)), np.argsort(order))
        elif shape != standard:
            taken = reshape(taken, *shape)
        for reader in readers:
            reader.replace_source_output(taken.output(0))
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


def _rows_axes(body: ov.Model, nodes: list[ov.Node]) -> dict[ov.Output, int]:
    """The axis of the rows, for each f32 value that has exactly one."""
    values = [v for node in nodes for v in node.outputs() if v.get_element_type() == ov.Type.f32]
    trials = []
    for rows in (_SOME_ROWS + 1, _SOME_ROWS):
        check_fixed(pin_rows(body, rows))
        trials.append([list(value.shape) for value in values])
    axes = {}
    for value, more, fewer in zip(values, *trials, strict=True):
        varying = [axis for axis, size in enumerate(fewer) if size != more[axis]]
        if [(fewer[axis], more[axis]) for axis in varying] == [(_SOME_ROWS, _SOME_ROWS + 1)]:
            axes[value] = varying[0]
    return axes


def _place(
    nodes: list[ov.Node], outputs: list[list[ov.Node]], axes: dict[ov.Output, int]
) -> dict[str, int]:
    """Each node's segment, which is the first that can compute it.

    Nodes that no token affects get -1, so each segment that reads them has its own copy. RoPE's
    sines and cosines are computed once, in the first.
    """
    starts = {TOKENS: 0} | {mixed_name(segment): segment + 1 for segment in range(len(outputs))}
    segment_of = {node.get_name(): n for n, results in enumerate(outputs) for node in results}
    for node in nodes:
        earlier = [segment_of[value.get_node().get_name()] for value in node.input_values()]
        own = max(earlier) if earlier else starts.get(node.get_friendly_name(), -1)
        if node.get_type_name() in ("Sin", "Cos") and node.output(0) in axes:
            own = max(own, 0)
        segment_of.setdefault(node.get_name(), own)
    # A value that cannot be carried is computed where it is read.
    for node in reversed(nodes):
        if segment_of[node.get_name()] >= 0 and node.inputs() and node.output(0) not in axes:
            readers = (segment_of.get(reader.get_name(), -1) for reader in consumers(node))
            own = segment_of[node.get_name()]
            segment_of[node.get_name()] = min((n for n in readers if n >= 0), default=own)
    return segment_of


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
