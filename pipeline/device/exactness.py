"""Finds the row counts at which this CPU's kernels give the same bits, by trying them once."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import openvino as ov

from pipeline.device.block_attention import Rounding
from pipeline.device.executor import explaining
from pipeline.device.profile import Profile
from pipeline.device.shapes import Shapes
from pipeline.device.stages import Buffers, Stage
from pipeline.graph.spec import call_out_names
from pipeline.graph.static import Graphs, segment_name
from pipeline.ir.mapped import MappedFile
from pipeline.store import Store, digest

# Every other row count must agree with this one, so that no setting changes a reply.
_REFERENCE_ROWS = 32
TRIAL_ROWS = 32  # distinct inputs, since some kernels disagree in only one row of twenty


def exact_shapes(
    name: str, graphs: Graphs, weights: MappedFile, profile: Profile, shapes: Shapes, store: Store
) -> tuple[Shapes, str]:
    """``shapes`` with only such row counts, and a digest of the arithmetic that they share."""
    wanted = shapes.rows

    def probe() -> bytes:
        return json.dumps(_nearest_exact(graphs, weights, profile, wanted)).encode()

    properties = repr(sorted(profile.properties("decode", graphs.geometry).items()))
    key = [graphs.folder.name, profile.target, properties, wanted, _REFERENCE_ROWS, TRIAL_ROWS]
    label = f"{name}: rows that agree on this CPU"
    found, arithmetic = json.loads(store.remember("probes", key, probe, label=label))
    exact = dict(zip(wanted, found, strict=True))
    prefill_rows = tuple(sorted({exact[rows] for rows in shapes.prefill_rows}))
    shapes = replace(shapes, decode_rows=exact[shapes.decode_rows], prefill_rows=prefill_rows)
    return shapes, arithmetic


def _nearest_exact(
    graphs: Graphs, weights: MappedFile, profile: Profile, wanted: list[int]
) -> tuple[list[int], str]:
    """A row count that disagrees is doubled or halved towards the reference, until one agrees."""
    chosen = wanted
    results: dict[int, str] = {}
    while untried := sorted({*chosen, _REFERENCE_ROWS} - results.keys()):
        results |= _results(graphs, weights, profile, untried)
        expected = results[_REFERENCE_ROWS]
        chosen = [n if results.get(n, expected) == expected else _closer(n) for n in chosen]
    return chosen, results[_REFERENCE_ROWS]


def _closer(rows: int) -> int:
    if rows < _REFERENCE_ROWS:
        return min(2 * rows, _REFERENCE_ROWS)
    return max(rows // 2, _REFERENCE_ROWS)


def _results(
    graphs: Graphs, weights: MappedFile, profile: Profile, row_counts: Sequence[int]
) -> dict[int, str]:
    """For each row count, a digest of what each kind of layer makes of the same rows."""
    seen: dict[int, list[object]] = {rows: [] for rows in row_counts}
    properties = profile.properties("decode", graphs.geometry)
    mixers = graphs.geometry.mixers
    layers = [None if m.is_recurrent else graphs.geometry.layers[m.index] for m in mixers]
    # The last segment is tried with the head. Each other one leads to a mixer.
    kinds = {*graphs.distinct_segments, *map(layers.index, layers)} - {len(mixers)}
    for index in sorted(kinds):
        mixer = mixers[index]
        by_head = [] if mixer.is_recurrent else call_out_names(index, mixer)
        stage, buffers = Stage(graphs, weights), Buffers(max(row_counts))
        model = stage.read(segment_name(index))
        inputs = sorted(node.get_friendly_name() for node in model.get_parameters())
        by_row = {node.get_friendly_name() for node in model.get_results()} - set(by_head)
        with explaining("The CPU cannot compile the model"):
            stage.compile(model, row_counts, properties, buffers)
        for rows in row_counts:
            rounding = Rounding(graphs, mixer.index, rows, properties) if by_head else None
            found = set()
            for first in range(0, TRIAL_ROWS, rows):
                numbers = (first + np.arange(rows)) % TRIAL_ROWS
                for name in inputs:
                    array = buffers.arrays[name]
                    array[:rows] = _trial_rows(array)[numbers]
                stage.run(rows)
                outputs = [buffers.arrays[name][:rows] for name in sorted(by_row)]
                outputs += _rounded(rounding, buffers, by_head, rows) if rounding else []
                for number, *parts in zip(numbers.tolist(), *outputs, strict=True):
                    bits = b"".join(part.tobytes() for part in parts)
                    found.add((number, hashlib.sha256(bits).hexdigest()))
            seen[rows].append(sorted(found))
    return {rows: digest(found) for rows, found in seen.items()}


def _rounded(rounding: Rounding, buffers: Buffers, names: list[str], rows: int) -> list[np.ndarray]:
    """A call-out's inputs before and after their rounding, by row."""
    *shapes, units_shape = rounding.input_shapes
    pairs = zip(names, shapes, strict=True)
    given = [buffers.arrays[name][:rows].reshape(shape) for name, shape in pairs]
    units = np.resize(np.array([1, 4, 0.5], np.float32), units_shape)
    rounding.run([ov.Tensor(array) for array in given], ov.Tensor(units))
    return [array[0].swapaxes(0, 1) for array in (*given, rounding.query, *rounding.new_rows)]


def _trial_rows(like: np.ndarray) -> np.ndarray:
    if like.dtype.kind == "i":  # tokens and positions
        return np.arange(1, TRIAL_ROWS + 1)
    return np.random.RandomState(0).standard_normal((TRIAL_ROWS, *like.shape[1:]))
