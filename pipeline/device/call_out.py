"""The CPU's executor: stages that hold the weights once, and call out for attention."""

import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise

import numpy as np
import openvino as ov

from pipeline.config import Config
from pipeline.device.balance import Sample, key_units
from pipeline.device.block_attention import BlockAttention, Rounding
from pipeline.device.callbacks import Callbacks
from pipeline.device.exactness import exact_shapes
from pipeline.device.executor import Call, Executor, explaining, fill_rows
from pipeline.device.kv_cache import KVCache
from pipeline.device.memory import Memory, release_heap
from pipeline.device.profile import Profile, Role
from pipeline.device.shapes import Shapes, choose_shapes
from pipeline.device.stages import Attend, Buffers, Stage
from pipeline.errors import NumericalError
from pipeline.graph.mapped import MappedFile
from pipeline.graph.spec import LENGTH, LOGITS, POSITIONS, TOKENS
from pipeline.graph.static import HEAD, Graphs, segment_name
from pipeline.sources import ModelFiles
from pipeline.store import Store, digest

# While a stage compiles, its weights are in memory twice. More stages cost a step more time.
_LARGEST_STAGE, _SMALLEST_STAGE = 256 << 20, 32 << 20  # bytes
_COMPILING_AT_ONCE = 4


def cpu_executor(config: Config, store: Store, files: ModelFiles, profile: Profile) -> Executor:
    weights = MappedFile(files.weights)  # first, so that no later change to the file goes unseen
    graphs = Graphs.of(files, profile.form, config.kv, store)
    shapes = choose_shapes(graphs, profile, config, Memory.now())
    shapes, projections = exact_shapes(files.name, graphs, weights, profile, shapes, store)
    units = partial(key_units, files.name, graphs, projections, store=store)
    return CallOutExecutor(graphs, profile, shapes, weights, projections, units)


class CallOutExecutor(Executor):
    """The layers run in a few stages. What follows the last attention runs one row at a time."""

    def __init__(
        self,
        graphs: Graphs,
        profile: Profile,
        shapes: Shapes,
        weights: MappedFile,
        projections: str,
        find_key_units: Callable[[Sample], list[np.ndarray]],
    ) -> None:
        """``projections`` stands for the arithmetic of the layers, as a probe has found it."""
        super().__init__(graphs, profile, shapes)
        self._projections, self._find_key_units = projections, find_key_units
        self._key_units: list[ov.Tensor] = []
        self._weights = weights
        layers, most_rows = graphs.geometry.layers, shapes.rows[-1]
        size = graphs.geometry.weight_bytes
        count = math.ceil(
            max(size / _LARGEST_STAGE, min(size / _SMALLEST_STAGE, _COMPILING_AT_ONCE))
        )
        edges = sorted({len(layers) * number // count for number in range(count + 1)})
        self._layer_runs = [range(*edge) for edge in pairwise(edges)]
        self._last_segment = segment_name(len(layers))
        self._last_inputs = [name for name in graphs.segment_inputs[-1] if name != LENGTH]
        # By their layers, or by the name of their graph.
        self._stages: dict[range | str, Stage] = {}
        self._buffers, self._row_buffers = Buffers(most_rows), Buffers(1)

        properties = profile.properties("decode", graphs.geometry)
        # Layers of one geometry share their attention. Each is known by the last such layer.
        last = {layer: index for index, layer in enumerate(layers)}
        self._shared = {
            index: (
                BlockAttention(graphs, index, shapes.rows, properties),
                {rows: Rounding(graphs, index, rows, properties) for rows in shapes.rows},
            )
            for index in last.values()
        }
        self._attention = [self._shared[last[layer]] for layer in layers]
        self._cache = self.new_cache(shapes.windows[-1])
        self._loaded = False
        self._at_call_out: Attend | None = None
        self._callbacks = Callbacks()

    def load(self, wanted: Callable[[], bool] = lambda: True, start: int = 0) -> None:
        self._load_stages(wanted)
        room = self.shapes.max_context - start
        for index, (attention, _) in self._shared.items():
            for rows in {1, *self.shapes.rows}:
                if room > 0 and wanted():
                    attention.prepare(self._cache.layers[index], start, min(rows, room))

    def cache_for(self, window: int) -> KVCache:
        return self._cache

    def clear(self) -> None:
        self._cache.clear()

    def run(self, cache: KVCache, call: Call) -> None:
        if not self._loaded:
            self._load_stages(lambda: True)
        self._weights.check_unchanged()
        arrays, count = self._buffers.arrays, len(call.token_ids)
        fill_rows(
            arrays[TOKENS][: call.rows], arrays[POSITIONS][: call.rows], call, len(cache.tokens)
        )
        arrays[LENGTH][0] = self._row_buffers.arrays[LENGTH][0] = call.length
        with self._calling():
            self._run_layers(call.rows, partial(self._attend, cache, call))
            # Rounding to 8 bits can keep a NaN from the logits, but not from the residual stream.
            if not all(math.isfinite(arrays[name][:count].sum()) for name in self._last_inputs):
                # These rows are not committed, but would spread the NaN to any that follow.
                for layer in cache.layers:
                    layer.erase(len(cache.tokens), count)
                raise NumericalError

    def logits(self, row: int) -> np.ndarray:
        arrays = self._row_buffers.arrays
        for name in self._last_inputs:
            arrays[name][0] = self._buffers.arrays[name][row]
        with self._calling():
            self._stages[self._last_segment].run(1)
            self._stages[HEAD].run(1)
        return arrays[LOGITS][0]

    def commit(self, cache: KVCache, token_ids: Sequence[int]) -> None:
        cache.tokens += token_ids  # each call-out has put its rows in place, to attend to them

    @property
    def arithmetic(self) -> str:
        return digest([self._projections, *(each.arithmetic for each, _ in self._shared.values())])

    def _run_layers(self, rows: int, attend: Attend) -> None:
        try:
            self._at_call_out = attend
            for layers in self._layer_runs:
                self._stages[layers].run(rows)
        finally:
            self._at_call_out = None

    def _call_out(self, index: int, inputs: Sequence[ov.Tensor], output: ov.Tensor) -> None:
        assert self._at_call_out is not None
        self._at_call_out(index, inputs, output)

    def _sample(self, tokens: np.ndarray, positions: np.ndarray) -> list[list[np.ndarray]]:
        """Each layer's queries and keys, with attention left out."""
        rows = min(self.shapes.rows, key=lambda rows: abs(math.log(rows / len(tokens))))
        found: list[tuple[list[np.ndarray], ...]] = [([], []) for _ in self._attention]

        def record(index: int, inputs: Sequence[ov.Tensor], output: ov.Tensor) -> None:
            for port, chunks in enumerate(found[index]):
                chunks.append(inputs[port].data[0].copy())
            output.data[...] = 0

        self._buffers.arrays[LENGTH][0] = 1
        for start in range(0, len(tokens), rows):
            for name, values in ((TOKENS, tokens), (POSITIONS, positions)):
                self._buffers.arrays[name][:rows] = np.resize(values[start:], rows)
            with self._calling():
                self._run_layers(rows, record)
        return [[np.hstack(chunks)[:, : len(tokens)] for chunks in layer] for layer in found]

    def _attend(
        self, cache: KVCache, call: Call, index: int, inputs: Sequence[ov.Tensor], output: ov.Tensor
    ) -> None:
        layer, (attention, roundings) = cache.layers[index], self._attention[index]
        start, count, rounding = len(cache.tokens), len(call.token_ids), roundings[call.rows]
        rounding.run(inputs, self._key_units[index])
        layer.write(rounding.new_rows, start, count)
        query = rounding.query[0]  # [heads, rows, size]
        attended = output.data.reshape(call.rows, len(query), -1)
        # No later layer reads the last one's result, so only rows with logits need it.
        first = count - call.num_logits if index == len(cache.layers) - 1 else 0
        if count - first < call.rows:
            attended[:first] = attended[count:] = 0
        if first < count:
            out = attended[first:count].swapaxes(0, 1)
            attention.attend(layer, query[:, first:count], start + first, out)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        quietly = np.errstate(all="ignore")  # a NaN is reported once, at the end
        with explaining("The device failed in a call"), self._callbacks.allowed(), quietly:
            yield

    def _load_stages(self, wanted: Callable[[], bool]) -> None:
        parts: list[range | str] = [*self._layer_runs, HEAD, self._last_segment]

        def load(part: range | str) -> None:
            if part not in self._stages and wanted():
                self._stages[part] = self._compile(part)

        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _COMPILING_AT_ONCE), "compile")
        try:
            # Python gives no threads once it is exiting. Any other failure comes again below.
            with suppress(RuntimeError):
                list(pool.map(load, parts))
        finally:
            pool.shutdown(cancel_futures=True)
        with explaining("The CPU cannot compile the model"):
            for part in parts:
                load(part)
        if not self._loaded and len(self._stages) == len(parts):
            self._key_units = [ov.Tensor(units) for units in self._find_key_units(self._sample)]
            self._loaded = True
            release_heap()

    def _compile(self, part: range | str) -> Stage:
        stage = Stage(self.graphs, self._weights)
        role: Role = "head" if part == HEAD else "decode"
        properties = self.profile.properties(role, self.graphs.geometry)
        if isinstance(part, str):
            stage.compile(stage.read(part), [1], properties, self._row_buffers)
        else:
            # Without a cycle, the weights are freed as soon as the executor is.
            stage.attend = partial(
                self._callbacks.call, CallOutExecutor._call_out, weakref.proxy(self)
            )
            stage.compile(stage.join(part), self.shapes.rows, properties, self._buffers)
        return stage
