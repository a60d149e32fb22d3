"""Writes the lookup of embeddings in the form that the NPU's plugin moves to the host.

In any other form, the device would decompress the whole table in every call. The plugin leaves a
table that is narrower than 2,048 on the device, and decompresses it once.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.graph.integer import decompress_after_lookup
from pipeline.graph.spec import TOKENS
from pipeline.ir.nodes import behind, of_type, parameter, redirect, reshape, source, upstream
from pipeline.ir.weights import Projection, find_tables

_SIGN_BIT = 128


def look_up_on_host(outputs: list[ov.Node]) -> None:
    """The tokens become int64 ``[1, rows]``, with one conversion between them and the lookup."""
    nodes = list(upstream(outputs))
    (flat,) = (node for node in of_type(nodes, "Parameter") if node.friendly_name == TOKENS)
    tables = find_tables(nodes)
    direct = (
        table
        for table in tables
        if behind(source(table.node, 1), "Convert", "Reshape").get_name() == flat.get_name()
        and len(table.node.get_input_partial_shape(1)) == 2
    )
    # The plugin moves only one lookup to the host.
    embeddings = min(direct, key=lambda table: table.stored.get_byte_size(), default=None)
    tokens = parameter(TOKENS, [1, -1], np.int64)
    redirect(flat, ops.convert(reshape(tokens, -1), "i32"))
    decompress_after_lookup([table for table in tables if table is not embeddings])
    if embeddings:
        redirect(embeddings.node, _rows_of(embeddings, ops.convert(tokens, "i32")))


def _rows_of(table: Projection, ids: ov.Node) -> ov.Node:
    axis, kind = np.int32(0), table.format
    if not kind.quantised:
        return ops.convert(ops.gather(table.stored, ids, axis), "f32")
    if kind.dtype != "int8" or kind.group:
        return ops.gather(table.node.input_value(0), ids, axis)
    return ops.gather(_with_zero_points(table), ids, axis)


def _with_zero_points(table: Projection) -> ov.Node:
    """The same table as uint8 with zero points.

    The plugin keeps that form compressed on the host, but expands a symmetric table to fp16.
    """
    assert table.scale is not None
    stored, column = table.stored.get_data(), (table.stored.shape[0], 1)
    zero_points = np.zeros(column, np.int32) + (
        table.zero_point.get_data() if table.zero_point else 0
    )
    if stored.dtype == np.int8:
        stored, zero_points = stored.view(np.uint8) ^ _SIGN_BIT, zero_points + _SIGN_BIT
    whole, zeros = (ops.convert(ops.constant(a), "f16") for a in (stored, zero_points.astype("u1")))
    scales = ops.constant(np.broadcast_to(table.scale.get_data(), column).astype(np.float16))
    return ops.convert(ops.multiply(ops.subtract(whole, zeros), scales), "f32")
