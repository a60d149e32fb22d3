"""Finds RoPE's frequencies, and moves its sines and cosines to the host for an fp16 device.

fp16 cannot represent every integer past 2,048, so the device would round the positions.
"""

from collections.abc import Iterable

import numpy as np
import openvino as ov

from pipeline.errors import UnsupportedModel
from pipeline.graph.spec import LENGTH, POSITIONS, TOKENS, RopeTable
from pipeline.ir.nodes import evaluate, model_of, of_type, parameter, redirect, result, upstream


def take_rope_tables_from_host(
    outputs: list[ov.Node], rope_switches: tuple[int, ...], max_positions: int
) -> tuple[RopeTable, ...]:
    """Replaces each sine and cosine of the positions with an input, and describes those inputs."""
    tables: list[RopeTable] = []
    inputs: dict[tuple[object, ...], ov.Node] = {}
    for node in sines_and_cosines(upstream(outputs)):
        function = node.get_type_name().lower()
        steps = tuple(frequencies(node, last + 1, max_positions) for last in (0, *rope_switches))
        if (function, steps) not in inputs:
            tables.append(RopeTable(f"rope.{len(tables)}", function, steps))
            inputs[function, steps] = parameter(tables[-1].name, [1, -1, len(steps[0])], "f4")
        redirect(node, inputs[function, steps])
    return tuple(tables)


def sines_and_cosines(nodes: Iterable[ov.Node]) -> list[ov.Node]:
    """The Sin and Cos nodes that depend only on the positions, the length and tensors' shapes."""
    found = []
    for node in of_type(nodes, "Sin", "Cos"):
        values = upstream([node], stop=lambda node: node.get_type_name() == "ShapeOf")
        if {p.get_friendly_name() for p in of_type(values, "Parameter")} - {LENGTH} == {POSITIONS}:
            found.append(node)
    return found


def frequencies(function: ov.Node, length: int, max_positions: int) -> tuple[float, ...]:
    """The frequencies of one of ``sines_and_cosines``, in a sequence of ``length`` tokens."""
    positions = np.array([1, 0, max_positions - 1])
    angles = model_of([result("angles", function.input_value(0))], "angles").clone()
    angles.reshape({p: [len(positions)] for p in angles.inputs if p.partial_shape.is_dynamic})
    (found,) = evaluate(angles, {POSITIONS: positions, TOKENS: 0 * positions, LENGTH: [length]})
    if found.shape[:-1] != (1, len(positions)) or not np.allclose(
        found[0], np.outer(positions, found[0, 0])
    ):
        raise UnsupportedModel("The model's RoPE angles are not positions times frequencies.")
    return tuple(found[0, 0].tolist())
