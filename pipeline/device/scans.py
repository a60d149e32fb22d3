"""Runs a model's recurrences over each sequence's rows, through small models with no weights."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise, starmap
from weakref import WeakKeyDictionary

import numpy as np
import openvino as ov

from pipeline.config import Properties
from pipeline.core import CORE
from pipeline.device.executor import Call, Part
from pipeline.device.kv_cache import KVCache
from pipeline.device.recurrent_state import SLOTS, thin_out
from pipeline.device.stages import infer
from pipeline.graph import recurrences
from pipeline.graph.static import Graphs, recurrence_name

_ROW_COUNTS = (1, 2, 4, 8, 32)
_TRIAL_ROWS = 3


class _Request:
    """A recurrence, compiled for exactly ``rows`` tokens."""

    def __init__(self, model: ov.Model, rows: int, properties: Properties) -> None:
        by_row = [port for port in model.inputs if port.partial_shape.is_dynamic]
        shapes = {p.any_name: [rows, *list(p.partial_shape)[1:]] for p in by_row}
        model.reshape({name: ov.PartialShape(shape) for name, shape in shapes.items()})
        compiled = CORE.compile_model(model, "CPU", {**properties, "CACHE_DIR": ""})
        self._request = request = compiled.create_infer_request()
        request.get_tensor(recurrences.SPAN).data[:] = 0, rows
        self._slots = request.get_tensor(recurrences.SLOTS).data
        names = map(recurrences.rows_name, range(len(by_row)))
        arrays = [request.get_tensor(name).data.reshape(rows, -1) for name in names]
        edges = pairwise(accumulate((array.shape[1] for array in arrays), initial=0))
        self._inputs = list(zip(arrays, starmap(slice, edges), strict=True))
        self._output = request.get_output_tensor().data.reshape(rows, -1)

    def run(
        self, tensors: dict[str, ov.Tensor], slots: tuple[int, int], rows: np.ndarray
    ) -> np.ndarray:
        for array, columns in self._inputs:
            array[...] = rows[:, columns]
        self._slots[:] = slots
        infer(self._request, tensors)
        return self._output


class _Scan:
    """The recurrence at ``index``. It shares its compiled models with those that equal it."""

    def __init__(self, graphs: Graphs, index: int, request: Callable[[int], _Request]) -> None:
        self._request = request
        constants = enumerate(graphs.constants(index))
        self._constants = {recurrences.constant_name(n): ov.Tensor(each) for n, each in constants}

    def run(
        self,
        table: np.ndarray,
        slots: tuple[int, int],
        rows: np.ndarray,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """From the state in the first of ``slots`` to the second. Returns the last row's result."""
        tensors = self._constants | {recurrences.STATES: ov.Tensor(table, shared_memory=True)}
        done = 0
        while done < len(rows):  # no padding, since a spare row would change the state
            count = max(count for count in _ROW_COUNTS if count <= len(rows) - done)
            results = self._request(count).run(tensors, slots, rows[done : done + count])
            if out is not None:
                out[done : done + count] = results
            done, slots = done + count, (slots[1], slots[1])
        return results[-1]


@dataclass
class _Uncommitted:
    """What the last call has left for one sequence."""

    first_row: int
    scanned: int  # the rows that have led to the state in the spare slot
    checkpoints: dict[int, list[np.ndarray]]  # by length
    inputs: list[np.ndarray] = field(default_factory=list)  # of each recurrence, if it has drafts


class Scans:
    def __init__(self, graphs: Graphs, properties: Properties) -> None:
        self._graphs = graphs
        self._requests = {
            recurrence: cache(partial(_compile, graphs, index, properties))
            for index, recurrence in enumerate(graphs.geometry.recurrences)
        }
        self._uncommitted: WeakKeyDictionary[KVCache, _Uncommitted] = WeakKeyDictionary()

    def begin(self, call: Call) -> None:
        self._uncommitted.clear()
        for part, span in zip(call.parts, call.spans, strict=True):
            if state := part.cache.recurrent:
                start, chain = len(part.cache.tokens), part.chain_length
                lengths = sorted(n for n in state.wanted if start < n <= start + chain)
                checkpoints: dict[int, list[np.ndarray]] = {length: [] for length in lengths}
                self._uncommitted[part.cache] = _Uncommitted(span.start, chain, checkpoints)

    def run(self, index: int, part: Part, given: np.ndarray, out: np.ndarray) -> None:
        """``given`` and ``out`` have a row for each of the part's tokens."""
        state, uncommitted = part.cache.recurrent, self._uncommitted[part.cache]
        assert state is not None
        scan, table = self._scans[index], state.tables[index]
        if part.num_logits > 1:
            uncommitted.inputs.append(given.copy())
        slots, start = (state.current, state.spare), len(part.cache.tokens)
        for row, replaced in enumerate(part.replaces, uncommitted.scanned):
            out[row] = scan.run(table, slots, given[[*range(replaced), row]])
        stops = sorted({uncommitted.scanned, *(n - start for n in uncommitted.checkpoints)})
        for first, stop in pairwise([0, *stops]):
            scan.run(table, slots, given[first:stop], out[first:stop])
            slots = state.spare, state.spare
            if start + stop in uncommitted.checkpoints:
                uncommitted.checkpoints[start + stop].append(table[state.spare].copy())

    def commit(self, cache: KVCache, row: int, count: int) -> None:
        """If a draft was wrong, the rows that are kept go through the recurrences again."""
        state, uncommitted = cache.recurrent, self._uncommitted[cache]
        assert state is not None and cache.checkpoints is not None
        first = row - uncommitted.first_row
        if (first, count) != (0, uncommitted.scanned):
            layers = zip(self._scans, state.tables, uncommitted.inputs, strict=True)
            for scan, table, given in layers:
                scan.run(table, (state.current, state.spare), given[first:][:count])
        state.swap()
        length, made, uncommitted.checkpoints = len(cache.tokens), uncommitted.checkpoints, {}
        cache.checkpoints |= {n: each for n, each in made.items() if n <= length + count}
        thin_out(cache.checkpoints)

    def arithmetic(self) -> Iterator[str]:
        """A digest of what each kind of recurrence makes of fixed rows."""
        kinds = dict(zip(self._graphs.geometry.recurrences, self._scans, strict=True))
        for recurrence, scan in kinds.items():
            width = sum(map(math.prod, recurrence.input_shapes))
            rows = np.random.RandomState(0).random((_TRIAL_ROWS, width))
            table = np.zeros((SLOTS, *recurrence.state_shape), np.float32)
            yield hashlib.sha256(scan.run(table, (0, 1), rows).tobytes()).hexdigest()

    def load(self) -> None:
        for recurrence in set(self._graphs.geometry.recurrences):
            for rows in _ROW_COUNTS:
                self._requests[recurrence](rows)

    @cached_property
    def _scans(self) -> list[_Scan]:
        found = enumerate(self._graphs.geometry.recurrences)
        return [_Scan(self._graphs, index, self._requests[each]) for index, each in found]


def _compile(graphs: Graphs, index: int, properties: Properties, rows: int) -> _Request:
    graphs.check_present()
    return _Request(CORE.read_model(graphs.graph(recurrence_name(index))), rows, properties)
