"""Moves RoPE's sines and cosines to the host. fp16 cannot even hold the positions past 2,048."""

import numpy as np
import openvino as ov

from pipeline.errors import UnsupportedModel
from pipeline.graph.spec import LENGTH, POSITIONS, RopeTable
from pipeline.ir.nodes import evaluate, model_of, of_type, parameter, redirect, result, upstream


def take_rope_tables_from_host(
    outputs: list[ov.Node], rope_switch: int | None, max_positions: int
) -> tuple[RopeTable, ...]:
    """Replaces each sine and cosine of the positions with an input, and describes those inputs."""
    tables: list[RopeTable] = []
    inputs: dict[tuple[object, ...], ov.Node] = {}
    for node in of_type(list(upstream(outputs)), "Sin", "Cos"):
        read = {p.get_friendly_name() for p in of_type(upstream([node]), "Parameter")}
        if read - {LENGTH} != {POSITIONS}:
            continue
        angles = model_of([result("angles", node.input_value(0))], "angles").clone()
        function = node.get_type_name().lower()
        short, long = (
            _frequencies(angles, length, max_positions) for length in (1, (rope_switch or 0) + 1)
        )
        if (function, short, long) not in inputs:
            tables.append(RopeTable(f"rope.{len(tables)}", function, short, long))
            inputs[function, short, long] = parameter(tables[-1].name, [1, -1, len(short)], "f4")
        redirect(node, inputs[function, short, long])
    return tuple(tables)


def _frequencies(angles: ov.Model, length: int, max_positions: int) -> tuple[float, ...]:
    positions = np.array([1, 0, max_positions - 1])
    angles.reshape({POSITIONS: [len(positions)]})
    (found,) = evaluate(angles, {POSITIONS: positions, LENGTH: [length]})
    if found.shape[:-1] != (1, len(positions)) or not np.allclose(
        found[0], np.outer(positions, found[0, 0])
    ):
        raise UnsupportedModel(
            "The model's RoPE angles are not positions times frequencies, so they cannot be "
            "computed for an fp16 device."
        )
    return tuple(found[0, 0].tolist())
