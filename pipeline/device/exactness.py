"""Finds the row counts at which this CPU's kernels give the same bits, by trying them once."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.device.executor import explaining
from pipeline.device.profile import Profile
from pipeline.device.shapes import Shapes
from pipeline.device.stages import Buffers, Stage
from pipeline.graph.mapped import MappedFile
from pipeline.graph.spec import call_out_names
from pipeline.graph.static import Graphs, segment_name
from pipeline.store import Store, digest

# Every other row count must agree with this one, so that no setting changes a reply.
_REFERENCE_ROWS = 32
_TRIAL_ROWS = 32  # that differ from each other; some kernels disagree in only one row of twenty
_RESULT = "rows.json"


def exact_shapes(
    name: str, graphs: Graphs, weights: MappedFile, profile: Profile, shapes: Shapes, store: Store
) -> tuple[Shapes, str]:
    """``shapes`` with only such row counts, and a digest of the arithmetic that they share."""
    wanted = shapes.rows

    def build(folder: Path) -> None:
        found = _nearest_exact(graphs, weights, profile, wanted)
        (folder / _RESULT).write_text(json.dumps(found), "utf-8")

    properties = repr(sorted(profile.properties("decode", graphs.geometry).items()))
    key = [graphs.folder.name, profile.target, properties, wanted, _REFERENCE_ROWS, _TRIAL_ROWS]
    folder = store.fetch("probes", key, build, label=f"{name}: rows that agree on this CPU")
    found, arithmetic = json.loads((folder / _RESULT).read_bytes())
    exact = dict(zip(wanted, found, strict=True))
    prefill_rows = tuple(sorted({exact[rows] for rows in shapes.prefill_rows}))
    return replace(
        shapes, decode_rows=exact[shapes.decode_rows], prefill_rows=prefill_rows
    ), arithmetic


def _nearest_exact(
    graphs: Graphs, weights: MappedFile, profile: Profile, wanted: list[int]
) -> tuple[list[int], str]:
    """A row count that disagrees is doubled or halved towards the reference, until one agrees."""
    chosen = wanted
    results: dict[int, str] = {}
    while untried := sorted({*chosen, _REFERENCE_ROWS} - results.keys()):
        results |= _results(graphs, weights, profile, untried)
        # Experts take their tokens in groups, so that no two row counts need agree.
        if not graphs.geometry.has_experts:
            expected = results[_REFERENCE_ROWS]
            chosen = [
                rows if results.get(rows, expected) == expected else _closer(rows)
                for rows in chosen
            ]
    return chosen, results[_REFERENCE_ROWS]


def _closer(rows: int) -> int:
    return (
        min(2 * rows, _REFERENCE_ROWS)
        if rows < _REFERENCE_ROWS
        else max(rows // 2, _REFERENCE_ROWS)
    )


def _results(
    graphs: Graphs, weights: MappedFile, profile: Profile, row_counts: Sequence[int]
) -> dict[int, str]:
    """For each row count, a digest of what each kind of segment makes of the same rows."""
    seen: dict[int, list[object]] = {rows: [] for rows in row_counts}
    core, properties = profile.core(), profile.properties("decode", graphs.geometry)
    # The last segment always takes one row.
    for index in sorted(set(graphs.distinct_segments) - {len(graphs.geometry.layers)}):
        stage, buffers = Stage(graphs, weights, core), Buffers(max(row_counts))
        model = stage.read(segment_name(index))
        inputs = sorted(node.get_friendly_name() for node in model.get_parameters())
        outputs = sorted(node.get_friendly_name() for node in model.get_results())
        with explaining("The CPU cannot compile the model"):
            stage.compile(model, row_counts, properties, buffers)
        for rows in row_counts:
            found = set()
            for first in range(0, _TRIAL_ROWS, rows):
                numbers = (first + np.arange(rows)) % _TRIAL_ROWS
                for name in inputs:
                    array = buffers.arrays[name]
                    array[:rows] = _trial_rows(array)[numbers]
                stage.run(rows)
                for name in outputs:
                    by_row = zip(
                        numbers.tolist(), _by_row(graphs, index, buffers, name, rows), strict=True
                    )
                    found |= {
                        (name, n, hashlib.sha256(row.tobytes()).hexdigest()) for n, row in by_row
                    }
            seen[rows].append(sorted(found))
    return {rows: digest(found) for rows, found in seen.items()}


def _by_row(graphs: Graphs, index: int, buffers: Buffers, name: str, rows: int) -> np.ndarray:
    values = buffers.arrays[name][:rows]
    if name != call_out_names(index, graphs.kv)[0]:
        return values
    return values.reshape(graphs.geometry.layers[index].heads, rows, -1).swapaxes(0, 1)


def _trial_rows(like: np.ndarray) -> np.ndarray:
    if like.dtype.kind == "i":  # tokens and positions
        return np.arange(1, _TRIAL_ROWS + 1)
    return np.random.RandomState(0).standard_normal((_TRIAL_ROWS, *like.shape[1:]))
