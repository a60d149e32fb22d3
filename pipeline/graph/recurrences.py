"""Takes each operation with a recurrent state out of the body, into a model without weights.

They are the CPU plugin's own: a causal convolution, a gated delta net and a selective state space.
Each goes through its tokens one by one, so no result depends on where a call begins or ends.
"""

import math
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.errors import UnsupportedModel
from pipeline.graph.spec import Mixer, Recurrence, call_out_names, mixed_name
from pipeline.ir.nodes import constant_value, consumers, parameter, redirect, reshape, result

OPERATIONS = ("PagedCausalConv1D", "PagedGatedDeltaNet", "PagedSelectiveSSM")

# Inputs of an extracted model. STATES is [2, *state_shape]. SLOTS has the index of the state to
# read and of the one to write. SPAN has the start and the end of the rows to process.
STATES, SLOTS, SPAN = "states", "slots", "span"

_FOR_ONE_SEQUENCE = {
    "la.block_indices_begins": [0, 2],
    "la.past_lens": [0],
    "la.cache_interval": [1 << 20],  # so only the last state is written. With 0, none may be.
}
_RENAMED = {"la.block_indices": SLOTS, "subsequence_begins": SPAN}


@dataclass(frozen=True)
class Extracted:
    recurrence: Recurrence
    model: ov.Model  # with its rows left open. It serves every equal recurrence.
    constants: list[np.ndarray]
    results: list[ov.Node]  # of the body, for the call-out


def rows_name(port: int) -> str:
    return f"rows.{port}"


def constant_name(port: int) -> str:
    return f"constant.{port}"


def extract(node: ov.Node, segment: int, mixer: Mixer) -> Extracted:
    """Leaves a gap for a call-out where ``node`` was."""
    shape = _one_row(node.output(0))
    mixed = parameter(mixed_name(segment), [1, -1, math.prod(shape)], "f4")
    for reader in consumers(node):
        # The reader brings back the export's layout, and the pass miscounts grouped heads in it.
        match reader.get_type_name(), len(shape):
            case "Unsqueeze", 1:
                redirect(reader, ops.transpose(mixed, [0, 2, 1]))
            case "Reshape", 2:
                redirect(reader, reshape(mixed, 1, -1, *shape))
            case _:
                raise UnsupportedModel(
                    f"The model reads its recurrent state ({node.get_type_name()}) in a new way."
                )

    rows: list[ov.Output] = []
    constants: list[np.ndarray] = []
    parameters = []
    for port in node.inputs():
        value = port.get_source_output()
        name = value.get_node().get_friendly_name()
        if name in _FOR_ONE_SEQUENCE:
            port.replace_source_output(ops.constant(_FOR_ONE_SEQUENCE[name], np.int32).output(0))
            continue
        if name in _RENAMED:
            given = parameter(_RENAMED[name], [2], np.int32)
        elif value.get_node().get_type_name() == "Parameter":
            state_shape = _one_row(value)
            given = parameter(STATES, [2, *state_shape], "f4")
        elif (constant := constant_value(value)) is None:
            given = parameter(rows_name(len(rows)), [-1, *_one_row(value)], "f4")
            rows.append(value)
        elif constant.size:
            given = parameter(constant_name(len(constants)), constant.shape, "f4")
            constants.append(constant.astype(np.float32))
        else:  # an absent bias
            continue
        port.replace_source_output(given.output(0))
        parameters.append(given)

    shapes = tuple(map(_one_row, rows))
    flat = [reshape(v, 1, 1, -1, math.prod(size)) for v, size in zip(rows, shapes, strict=True)]
    recurrence = Recurrence(
        f"{node.get_type_name()} {node.get_attributes()}",
        shapes,
        tuple(constant.shape for constant in constants),
        state_shape,
        math.prod(shape),
    )
    (name,) = call_out_names(segment, mixer)
    model = ov.Model([ops.result(node)], parameters, "recurrence")
    return Extracted(recurrence, model, constants, [result(name, ops.concat(flat, 3))])


def _one_row(value: ov.Output) -> tuple[int, ...]:
    return tuple(size.get_length() for size in list(value.get_partial_shape())[1:])
