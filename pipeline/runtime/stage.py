"""One compiled model with its tensors: the only place that calls a device."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import inf

import numpy as np
import openvino as ov

import kvcopy
from pipeline.errors import DeviceUnavailable
from pipeline.graph.spec import HIDDEN, LENGTH, LOGITS, POSITIONS, TOKENS, mask_name
from pipeline.graph.static import Graphs, Shape, cause_of
from pipeline.runtime.cache import CopyKind, KVCache
from pipeline.runtime.pages import release_heap


class _Call:
    """An inference request. ``infer`` would wrap every output anew, which takes 4% of a step."""

    def __init__(self, compiled: ov.CompiledModel) -> None:
        self.request = compiled.create_infer_request()
        self._compiled = compiled  # owns the mapped blob that the request reads
        self._running = False

    def run(self) -> None:
        self._running = True
        try:
            self.request.start_async()
            self.request.wait()
        except RuntimeError as error:
            self._running = False
            raise DeviceUnavailable(f"The device failed in a call: {cause_of(error)}") from error
        self._running = False

    def finish(self) -> None:
        """Waits for a call that Ctrl-C left running, before its inputs are written again."""
        if self._running:
            with suppress(RuntimeError):
                self.request.wait()
            self._running = False


class Stage:
    """The model's layers for a fixed number of rows and a fixed window: prefill, or decode."""

    def __init__(self, compiled: ov.CompiledModel, graphs: Graphs, shape: Shape) -> None:
        self._form = graphs.form
        self._call = _Call(compiled)
        request = self._call.request
        self._rows = np.arange(shape.rows, dtype=np.int32)
        self._tokens = request.get_tensor(TOKENS).data
        has_positions = _has_input(compiled, POSITIONS)  # not if the waves are all that need them
        self._positions = request.get_tensor(POSITIONS).data if has_positions else self._rows.copy()
        self._waves = [(w, request.get_tensor(w.name).data[0]) for w in graphs.geometry.waves]
        self._rope_switch = graphs.geometry.rope_switch or 0
        self._length = request.get_tensor(LENGTH).data if _has_input(compiled, LENGTH) else None
        self._masks = {
            size: request.get_tensor(mask_name(size)).data[0, 0]
            for size in graphs.geometry.sliding_windows
        }
        self._hidden = request.get_tensor(HIDDEN).data[0]
        self._new_rows = [request.get_tensor(t.output_name).data for t in graphs.cache_tensors]
        self._bound: tuple[KVCache, kvcopy.Plan] | None = None
        self.calls, self.best_seconds = 0, inf

    def run(self, cache: KVCache, tokens: Sequence[int], length: int) -> np.ndarray:
        """Returns the hidden states of ``tokens``, which follow the cached ones. Commits nothing.

        ``length`` is that of the whole sequence, for RoPE factors that depend on it.
        """
        self._call.finish()
        if self._bound is None or self._bound[0] is not cache:
            self._bind(cache)
        start, count = len(cache.tokens), len(tokens)
        # Spare rows repeat the last one, so they have a valid position and slot even at the end.
        self._tokens[:count] = tokens
        self._tokens[count:] = tokens[-1]
        self._positions[:] = start + np.minimum(self._rows, count - 1)
        if self._length is not None:
            self._length[0] = length
        for wave, values in self._waves:
            values[:] = wave.at(self._positions, long_rope=length > self._rope_switch)
        for sliding_window, mask in self._masks.items():
            self._fill_mask(mask, sliding_window, start, count, cache.window)
        began = time.perf_counter()
        self._call.run()
        self.calls += 1
        self.best_seconds = min(self.best_seconds, time.perf_counter() - began)
        if self.calls == 1:  # the CPU plugin has now freed its own buffer, as large as the cache
            release_heap()
        return self._hidden[:count]

    def warm_up(self, cache: KVCache) -> None:
        """Makes the first call, which is the slowest and after which the model is smallest."""
        if not self.calls:
            self.run(cache, [0], len(cache.tokens) + 1)

    def commit(self, tokens: Sequence[int], first_row: int, kind: CopyKind) -> None:
        """Moves rows of the last call into the cache."""
        assert self._bound is not None
        cache, plan = self._bound
        cache.extend(tokens, plan, first_row, kind)

    def _bind(self, cache: KVCache) -> None:
        self._bound = None
        for tensor, array in zip(cache.tensors, cache.arrays, strict=True):
            for name, part in zip(
                tensor.input_names, np.split(array, tensor.parts, 1), strict=True
            ):
                self._call.request.set_tensor(name, ov.Tensor(part, shared_memory=True))
        self._bound = cache, cache.plan_from(self._new_rows)

    def _fill_mask(
        self, mask: np.ndarray, sliding_window: int, start: int, count: int, window: int
    ) -> None:
        first_new_slot = start if self._form.scatter else window
        mask.fill(self._form.masked_score)
        for row in range(len(mask)):
            seen = min(row + 1, count)  # of the new rows
            oldest = max(0, start + seen - sliding_window) if sliding_window else 0
            mask[row, oldest:start] = 0
            mask[row, first_new_slot + max(0, oldest - start) : first_new_slot + seen] = 0


class Head:
    """The output layer, which every stage shares."""

    def __init__(self, compiled: ov.CompiledModel) -> None:
        self._call = _Call(compiled)
        self._hidden = self._call.request.get_tensor(HIDDEN).data[0]
        self._logits = self._call.request.get_tensor(LOGITS).data[0]

    def logits(self, hidden: np.ndarray) -> Iterator[np.ndarray]:
        """Computes rows only as they are asked for. Each is valid until the next is."""
        for start in range(0, len(hidden), len(self._hidden)):
            rows = hidden[start : start + len(self._hidden)]
            self._call.finish()
            self._hidden[: len(rows)] = rows
            self._hidden[len(rows) :] = 0
            self._call.run()
            yield from self._logits[: len(rows)]


def _has_input(compiled: ov.CompiledModel, name: str) -> bool:
    return any(name in port.get_names() for port in compiled.inputs)
