"""Rewrites a text encoder so that one row of tokens holds several texts.

The host gives each token's position within its own text, and a mask that keeps the texts apart.
"""

from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.core import CORE
from pipeline.errors import UnsupportedModel
from pipeline.graph.spec import HIDDEN, POSITIONS, TOKENS
from pipeline.ir.nodes import model_of, of_type, parameter, redirect, result, upstream
from pipeline.ir.weights import find_tables

MASK = "mask"
_MASKED_SCORE = -(2.0**14)  # within fp16's range
_IDS, _PADDING = "input_ids", "attention_mask"
_SOME_TOKENS = [7, 8, 9]  # ids that are not a padding token


def for_packed_texts(model: ov.Model) -> ov.Model:
    """Consumes ``model``. Whoever runs the result must check it against the original."""
    given = {port.any_name: port.get_node() for port in model.inputs}
    if not {_IDS, _PADDING} <= given.keys():
        raise UnsupportedModel("The model does not read token ids and a mask.")
    positions = parameter(POSITIONS, [1, -1], np.int64)
    for table in find_tables(model.get_ops()):
        if (first := _first_position(table.node.input_value(1))) is not None:
            table.node.input(1).replace_source_output(ops.add(positions, first).output(0))

    mask = parameter(MASK, [1, 1, -1, -1], np.float32)
    of_tokens, of_padding = (_readers(model, given[name]) for name in (_IDS, _PADDING))
    for node in of_type(model.get_ops(), "ScaledDotProductAttention", "Add"):
        for port in node.inputs() if node.get_name() in of_tokens else ():
            if port.get_source_output().get_node().get_name() in of_padding - of_tokens:
                port.replace_source_output(mask.output(0))

    tokens = parameter(TOKENS, [1, -1], np.int64)
    for name, node in given.items():
        constant = ops.broadcast(np.int64(name == _PADDING), ops.shape_of(tokens))
        redirect(node, tokens if name == _IDS else constant)
    states = model.output(0).get_node().input_value(0)
    # Listed explicitly, since a model with only relative positions never reads ``positions``.
    return ov.Model([result(HIDDEN, states)], [tokens, positions, mask], "encoder")


def pinned(model: ov.Model, rows: int) -> ov.Model:
    model = model.clone()
    model.reshape(
        {p: [1, 1, rows, rows] if p.any_name == MASK else [1, rows] for p in model.inputs}
    )
    return model


def inputs_for(texts: Sequence[Sequence[int]], rows: int) -> dict[str, np.ndarray]:
    """Spare rows attend to the first token, so that no row is wholly masked."""
    tokens, positions = np.zeros((2, 1, rows), np.int64)
    mask, start = np.full((1, 1, rows, rows), _MASKED_SCORE, np.float32), 0
    for ids in texts:
        span = slice(start, start := start + len(ids))
        tokens[0, span], positions[0, span], mask[0, 0, span, span] = ids, range(len(ids)), 0
    mask[0, 0, start:, 0] = 0
    return {TOKENS: tokens, POSITIONS: positions, MASK: mask}


def _first_position(indices: ov.Output) -> np.int64 | None:
    """The first of ``indices`` if they are position ids, else None. RoBERTa's begin at 2."""
    nodes = list(upstream([indices.get_node()]))
    if of_type(nodes, "MatMul"):
        return None
    lookup = model_of([result("indices", indices)], "indices").clone()
    lookup.reshape({port: [1, len(_SOME_TOKENS)] for port in lookup.inputs})
    # Tokens that are out of order, so that they are not taken for positions themselves.
    ids = np.array([_SOME_TOKENS[::-1]])
    given = {_IDS: ids, _PADDING: np.ones_like(ids), "token_type_ids": 0 * ids}
    given = {port.any_name: given[port.any_name] for port in lookup.inputs}
    found = CORE.compile_model(lookup, "CPU")(given)[0].ravel()
    counts = len(found) == ids.size and (np.diff(found) == 1).all()
    return np.int64(found[0]) if counts else None


def _readers(model: ov.Model, source: ov.Node) -> set[str]:
    """Names of the nodes that depend on the values of ``source``, and not only on its shape."""
    names = {source.get_name()}
    for node in model.get_ordered_ops():
        reads = any(value.get_node().get_name() in names for value in node.input_values())
        if reads and node.get_type_name() != "ShapeOf":
            names.add(node.get_name())
    return names
