"""The CPU's executor: stages that hold the weights once, and call out for each mixer."""

import math
import os
import time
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
from pipeline.device.block_attention import BlockAttention, Plan, Rounding, Sinks, attend
from pipeline.device.callbacks import Callbacks
from pipeline.device.exactness import TRIAL_ROWS, exact_shapes
from pipeline.device.executor import Call, Executor, explaining, fill_rows
from pipeline.device.kv_cache import BLOCK_SIZE, KVCache, num_blocks
from pipeline.device.memory import Memory, release_heap
from pipeline.device.profile import Profile
from pipeline.device.retro import Contexts, CrossAttention
from pipeline.device.scans import Scans
from pipeline.device.shapes import Shapes, choose_shapes
from pipeline.device.stages import Attend, Buffers, Stage
from pipeline.device.tables import SAME_MODEL, Tables
from pipeline.errors import InvalidInput, NumericalError
from pipeline.graph.retro_file import Retrofit, read_retrofit
from pipeline.graph.spec import HIDDEN, LENGTH, LOGITS, POSITIONS, TOKENS, tap_name
from pipeline.graph.static import HEAD, Graphs, segment_name
from pipeline.ir.mapped import MappedFile
from pipeline.sources import ModelFiles
from pipeline.store import Store, digest

# While a stage compiles, its weights are in memory twice. More stages cost a step more time.
_LARGEST_STAGE, _SMALLEST_STAGE = 256 << 20, 32 << 20  # bytes
_COMPILING_AT_ONCE = 4

_Plans = dict[tuple[BlockAttention, int, int], list[Plan]]  # for a range of one call's rows


def cpu_executor(config: Config, store: Store, files: ModelFiles, profile: Profile) -> Executor:
    weights = MappedFile(files.weights)  # first, so that no later change to the file goes unseen
    graphs = Graphs.of(files, profile.form, config.kv, store, config.extend_context)
    shapes = choose_shapes(graphs, profile, config, Memory.now())
    shapes, projections = exact_shapes(files.name, graphs, weights, profile, shapes, store)
    units = partial(key_units, files.name, graphs, projections, store=store)
    retrofit = retrofit_for(config, files, graphs, weights)
    return CallOutExecutor(graphs, profile, shapes, weights, projections, units, retrofit)


def retrofit_for(
    config: Config, files: ModelFiles, graphs: Graphs, weights: MappedFile
) -> Retrofit | None:
    """The one that ``config`` names, if it was fitted to this model. ``graphs`` are the CPU's."""
    if config.retrieval is None:
        return None
    retrofit, tables = read_retrofit(config.retrieval), Tables(graphs, weights)
    shape = retrofit.shape
    fits = shape.vocabulary == tables.vocabulary and shape.layers[-1] < len(graphs.geometry.mixers)
    if not (fits and tables.likeness(retrofit.signature) >= SAME_MODEL):
        raise InvalidInput(
            f"{config.retrieval} was fitted to {retrofit.made_with.get('model')}, and "
            f"{files.name} is another model."
        )
    return retrofit


class CallOutExecutor(Executor):
    """The layers run in a few stages. What follows the last mixer runs only for logits."""

    def __init__(
        self,
        graphs: Graphs,
        profile: Profile,
        shapes: Shapes,
        weights: MappedFile,
        projections: str,
        find_key_units: Callable[[Sample], list[np.ndarray]],
        retrofit: Retrofit | None,
    ) -> None:
        """``projections`` is the digest of the layers' arithmetic, from ``exact_shapes``."""
        super().__init__(graphs, profile, shapes)
        self._projections, self._find_key_units = projections, find_key_units
        self._key_units: list[ov.Tensor] = []
        self.weights = weights
        layers, most_rows = graphs.geometry.layers, shapes.rows[-1]
        self._mixers = mixers = graphs.geometry.mixers
        size = graphs.geometry.weight_bytes
        count = math.ceil(
            max(size / _LARGEST_STAGE, min(size / _SMALLEST_STAGE, _COMPILING_AT_ONCE))
        )
        edges = sorted({len(mixers) * number // count for number in range(count + 1)})
        self._layer_runs = [range(*edge) for edge in pairwise(edges)]
        self._last_segment = segment_name(len(mixers))
        self._last_inputs = [name for name in graphs.segment_inputs[-1] if name != LENGTH]
        # By their layers, or by the name of their graph.
        self._stages: dict[range | str, Stage] = {}
        # One set of buffers for the layers, and one for the last segment and the output head.
        self._buffers, self._head_buffers = Buffers(most_rows), Buffers(shapes.head_rows[-1])
        self._head_widths, self._exact_heads = shapes.head_rows, dict[int, bool]()

        properties = profile.properties("decode", graphs.geometry)
        # Layers of one geometry share their attention models, keyed by the last such layer.
        last = {layer: index for index, layer in enumerate(layers)}
        self._shared = {
            index: (
                BlockAttention(graphs, index, most_rows, properties),
                {rows: Rounding(graphs, index, rows, properties) for rows in shapes.rows},
            )
            for index in last.values()
        }
        self._attention = [self._shared[last[layer]] for layer in layers]
        self._sinks = [Sinks(mixer.sinks) if mixer.sinks else None for mixer in mixers]
        self._scans = Scans(graphs, properties)
        self.retro = retrofit.shape if retrofit else None
        self._contexts = Contexts(retrofit) if retrofit else None
        self._cross_attention = CrossAttention(self._contexts) if self._contexts else None
        self._loaded = False
        self._slots: list[int] = []  # of each row of the last call
        self._at_call_out: Attend | None = None
        self._callbacks = Callbacks()
        # [rows, hidden_size]: the final hidden states, of the rows whose logits were read
        self._final = np.zeros((most_rows, graphs.geometry.hidden_size), np.float32)

    def load(self, wanted: Callable[[], bool] = lambda: True, start: int = 0) -> None:
        self._load_stages(wanted)
        if wanted():
            self._scans.load()
        room = self.shapes.max_context - start
        for index, (attention, _) in self._shared.items():
            window, shapes = self.graphs.geometry.layers[index].sliding_window, self.shapes
            ring = num_blocks(window, shapes.windows[-1], BLOCK_SIZE, shapes.rows[-1])
            for rows in {1, *shapes.rows}:
                if room > 0 and wanted():
                    attention.plans(ring, start, range(start, start + min(rows, room)))

    def run(self, call: Call) -> None:
        if not self._loaded:
            self._load_stages(lambda: True)
        self.weights.check_unchanged()
        arrays, count = self._buffers.arrays, call.spans[-1].stop
        fill_rows(arrays[TOKENS][: call.rows], arrays[POSITIONS][: call.rows], call)
        arrays[LENGTH][0] = self._head_buffers.arrays[LENGTH][0] = call.length
        self._slots = [len(p.cache.tokens) + n for p in call.parts for n in range(len(p.token_ids))]
        self._final[:count], self.attention_seconds = 0, [0.0] * len(call.parts)
        self._scans.begin(call)
        with self._calling():
            self._run_layers(call.rows, partial(self._mix, call, {}))
            # Rounding to 8 bits can keep a NaN from the logits, but not from the residual stream.
            if not all(math.isfinite(arrays[name][:count].sum()) for name in self._last_inputs):
                # These rows are not committed, but would spread the NaN to any that follow.
                for part in call.parts:
                    for layer in part.cache.layers:
                        layer.erase(len(part.cache.tokens), len(part.token_ids))
                raise NumericalError

    def logits(self, rows: Sequence[int]) -> Iterator[np.ndarray]:
        done, widths = 0, self._head_widths
        while (left := len(rows) - done) > 0:
            width = next((n for n in widths if n >= left), widths[-1])
            is_shared = left > 1 and self._head_is_exact(width)
            taken = list(rows[done : done + (width if is_shared else 1)])
            given = {name: self._buffers.arrays[name][taken] for name in self._last_inputs}
            logits = self._run_head(given, width if is_shared else widths[0])
            self._final[taken] = self._head_buffers.arrays[HIDDEN][: len(taken)]
            yield from logits[: len(taken)]
            done += len(taken)

    def commit(self, cache: KVCache, row: int, token_ids: Sequence[int]) -> None:
        """Each call-out has put its rows in the cache. Only an alternative's are out of place."""
        if token_ids and (slot := self._slots[row]) != len(cache.tokens):
            for layer in cache.layers:
                layer.move(slot, len(cache.tokens))
        if token_ids and cache.recurrent:
            with self._calling():
                self._scans.commit(cache, row, len(token_ids))
        if self._contexts:
            self._contexts.commit(cache, row, len(token_ids))
        cache.tokens += token_ids

    def clear(self) -> None:
        if self._contexts:
            self._contexts.clear()

    def takes(self, cache: KVCache, window: int) -> bool:
        return cache.slots >= window and cache.layers[0].block_size == BLOCK_SIZE

    def tap(self, layers: Sequence[int]) -> None:
        """Before the first call. The number of mixers stands for the final hidden state."""
        self.taps = tuple(layers)

    def features(self, rows: slice) -> np.ndarray:
        arrays = self._buffers.arrays
        return np.hstack([arrays.get(tap_name(layer), self._final)[rows] for layer in self.taps])

    @property
    def arithmetic(self) -> str | None:
        if not self.profile.batch_invariant:
            return None
        attentions = (each.arithmetic for each, _ in self._shared.values())
        return digest([self._projections, *attentions, *self._scans.arithmetic()])

    def _head_is_exact(self, wide: int) -> bool:
        """Whether ``wide`` rows give the same bits as each alone. Tried only when first needed."""
        if wide not in self._exact_heads:
            self._exact_heads[wide] = self._try_head(wide)
        return self._exact_heads[wide]

    def _try_head(self, wide: int) -> bool:
        arrays, narrow = self._head_buffers.arrays, self._head_widths[0]

        def results(given: dict[str, np.ndarray], width: int) -> np.ndarray:
            """The output layer rounds its input, and so would hide most differences in it."""
            return np.hstack([self._run_head(given, width)[:width], arrays[HIDDEN][:width]])

        for seed in range(0, TRIAL_ROWS, wide):
            random = np.random.RandomState(seed)
            given = {n: random.standard_normal(arrays[n][:wide].shape) for n in self._last_inputs}
            for row, expected in enumerate(results(given, wide)):
                alone = {name: rows[row, None] for name, rows in given.items()}
                if not np.array_equal(results(alone, narrow)[0], expected):
                    return False
        return True

    def _run_head(self, given: dict[str, np.ndarray], width: int) -> np.ndarray:
        arrays = self._head_buffers.arrays
        for name, rows in given.items():
            arrays[name][: len(rows)] = rows
        with self._calling():
            self._stages[self._last_segment].run(width)
            self._stages[HEAD].run(width)
            # The head's rounding can hide a NaN in its input. 0 * NaN carries it into the logits.
            arrays[LOGITS][:width, 0] += 0 * arrays[HIDDEN][:width].sum(axis=1)
        return arrays[LOGITS]

    def _run_layers(self, rows: int, at_call_out: Attend) -> None:
        try:
            self._at_call_out = at_call_out
            for layers in self._layer_runs:
                self._stages[layers].run(rows)
        finally:
            self._at_call_out = None

    def _call_out(self, index: int, inputs: Sequence[ov.Tensor], output: ov.Tensor) -> None:
        assert self._at_call_out is not None
        self._at_call_out(index, inputs, output)

    def _sample(self, tokens: np.ndarray, positions: np.ndarray) -> list[list[np.ndarray]]:
        """Each layer's queries and keys, with the mixers left out."""
        rows = min(self.shapes.rows, key=lambda rows: abs(math.log(rows / len(tokens))))
        found: list[tuple[list[np.ndarray], ...]] = [([], []) for _ in self._attention]

        def record(index: int, inputs: Sequence[ov.Tensor], output: ov.Tensor) -> None:
            if index >= 0 and (mixer := self._mixers[index]).writes and not mixer.is_recurrent:
                for port, chunks in enumerate(found[mixer.index]):
                    chunks.append(inputs[port].data[0].copy())
            output.data[...] = 0

        self._buffers.arrays[LENGTH][0] = 1
        for start in range(0, len(tokens), rows):
            for name, values in ((TOKENS, tokens), (POSITIONS, positions)):
                self._buffers.arrays[name][:rows] = np.resize(values[start:], rows)
            with self._calling():
                self._run_layers(rows, record)
        return [[np.hstack(chunks)[:, : len(tokens)] for chunks in layer] for layer in found]

    def _mix(
        self, call: Call, plans: _Plans, index: int, inputs: Sequence[ov.Tensor], output: ov.Tensor
    ) -> None:
        if index < 0:  # RETRO's cross-attention number ~index
            assert self._cross_attention
            return self._cross_attention.run(call, ~index, inputs[0].data[0, 0], output.data[0])
        if not (mixer := self._mixers[index]).is_recurrent:
            return self._attend(call, plans, index, inputs, output)
        given, out = inputs[0].data[0, 0], output.data[0]
        out[call.spans[-1].stop :] = 0
        for number, (part, span) in enumerate(zip(call.parts, call.spans, strict=True)):
            began = time.perf_counter()
            self._scans.run(mixer.index, part, given[span], out[span])
            self.attention_seconds[number] += time.perf_counter() - began
        return None

    def _attend(
        self, call: Call, plans: _Plans, index: int, inputs: Sequence[ov.Tensor], output: ov.Tensor
    ) -> None:
        mixer = self._mixers[index]
        attention, roundings = self._attention[mixer.index]
        rounding = roundings[call.rows]
        rounding.run(inputs, self._key_units[mixer.index])
        query = rounding.query[0]  # [heads, rows, size]
        attended = output.data.reshape(call.rows, len(query), -1)
        # No later layer reads the last one's result, so only rows with logits need it.
        is_last = index == len(self._mixers) - 1
        if (unused := 0 if is_last else call.spans[-1].stop) < call.rows:
            attended[unused:] = 0
        out = attended.swapaxes(0, 1)
        for number, (part, span) in enumerate(zip(call.parts, call.spans, strict=True)):
            began = time.perf_counter()
            layer, start = part.cache.layers[mixer.index], len(part.cache.tokens)
            if mixer.writes:
                layer.write(rounding.new_rows, span.start, start, span.stop - span.start)
            row = span.stop - part.num_logits if is_last else span.start
            if (key := (attention, row, span.stop)) not in plans:
                skipped = row - span.start
                plans[key] = attention.plans(
                    layer.num_blocks, start + skipped, part.positions[skipped:]
                )
            for plan in plans[key]:
                rows = slice(row, row + plan.count)
                attend(plan, layer, query[:, rows], out[:, rows], self._sinks[index])
                row = rows.stop
            self.attention_seconds[number] += time.perf_counter() - began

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
            # No thread can start while Python exits. Any other failure recurs in the loop below.
            with suppress(RuntimeError):
                list(pool.map(load, parts))
        finally:
            pool.shutdown(cancel_futures=True)
        with explaining("The CPU cannot compile the model"):
            for part in parts:
                load(part)
        if not self._loaded and len(self._stages) == len(parts):
            if self._cross_attention:
                self._cross_attention.load()
            self._key_units = [ov.Tensor(units) for units in self._find_key_units(self._sample)]
            self._loaded = True
            release_heap()

    def _compile(self, part: range | str) -> Stage:
        stage = Stage(self.graphs, self.weights)
        properties = self.profile.properties("decode", self.graphs.geometry)
        if isinstance(part, str):
            stage.compile(stage.read(part), self._head_widths, properties, self._head_buffers)
        else:
            # Without a cycle, the weights are freed as soon as the executor is.
            stage.attend = partial(
                self._callbacks.call, CallOutExecutor._call_out, weakref.proxy(self)
            )
            model = stage.join(part, self.taps, self.retro.layers if self.retro else ())
            stage.compile(model, self.shapes.rows, properties, self._buffers)
        return stage
