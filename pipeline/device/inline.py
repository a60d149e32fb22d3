"""The executor for whole graphs, with attention inline: a model for each rows and window."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import openvino as ov

from pipeline.device.executor import Call, Executor, explaining, fill_rows
from pipeline.device.kv_cache import KVCache, LayerRows, visible
from pipeline.device.profile import Profile
from pipeline.device.retro import Contexts, InlineInputs
from pipeline.device.shapes import Shapes
from pipeline.device.shared_window import SharedWindow
from pipeline.errors import NumericalError
from pipeline.graph.retro_file import Retrofit
from pipeline.graph.spec import HIDDEN, LENGTH, LOGITS, POSITIONS, TOKENS, mask_name
from pipeline.graph.static import Graphs, Shape


class InlineExecutor(Executor):
    """The models share their weights, so none is ever unloaded."""

    def __init__(
        self,
        graphs: Graphs,
        profile: Profile,
        shapes: Shapes,
        load_model: Callable[[Shape], ov.CompiledModel],
        retrofit: Retrofit | None = None,
    ) -> None:
        super().__init__(graphs, profile, shapes)
        self.retro, self._contexts = graphs.geometry.retro, Contexts(retrofit) if retrofit else None
        self._load_model = load_model
        self._bodies = [shape for window in shapes.windows for shape in shapes.models(window)]
        self._models: dict[Shape, ov.CompiledModel] = {}
        # A request keeps its bound cache alive, so only two are kept: one that reads a sequence's
        # own cache (True), and one that reads the shared window (False).
        self._requests: dict[bool, Body] = {}
        self._shared: SharedWindow | None = None
        self._last: Body | None = None
        self._head_rows: list[int] = []  # those of the last call whose logits the head holds

    def load(self, wanted: Callable[[], bool] = lambda: True, start: int = 0) -> None:
        _ = self._head
        for shape in self.shapes.models(self.shapes.window_for(start + 1)):
            if wanted():
                self._model(shape)

    def clear(self) -> None:
        self._shared = None
        if self._contexts:
            self._contexts.clear()

    def takes(self, cache: KVCache, window: int) -> bool:
        return cache.slots == cache.layers[0].block_size == self.shapes.cache_slots(window)

    def run(self, call: Call) -> None:
        caches, shapes = [part.cache for part in call.parts], self.shapes
        if is_own := (
            len(caches) == 1
            and call.rows == shapes.decode_rows
            and any(self.takes(caches[0], window) for window in shapes.windows)
        ):
            window, slots = caches[0], [np.arange(len(caches[0].tokens))]
        else:
            used = sum(len(cache.tokens) for cache in caches)
            size = next(s.past for s in self._bodies if s.rows == call.rows and s.past >= used)
            if self._shared is None or self._shared.cache.slots != size:
                self._shared = self._last = None
                self._forget(is_own)
                self._shared = SharedWindow(self.new_cache(size))
            window, slots = self._shared.cache, self._shared.place(caches)
        shape = Shape(call.rows, window.slots + call.rows)
        if is_own not in self._requests or self._requests[is_own].shape != shape:
            self._forget(is_own)
            self._requests[is_own] = Body(self._model(shape), self.graphs, shape, self._contexts)
        self._last, self._head_rows = self._requests[is_own], []
        self._last.run(window, call, slots)
        # 0 * NaN is NaN, so one row's NaN passes the mask into all the others. Commit none.
        if not np.isfinite(self._last.hidden[: call.spans[-1].stop]).all():
            raise NumericalError

    def logits(self, rows: Sequence[int]) -> Iterator[np.ndarray]:
        assert self._last is not None
        head, width = self._head, self.shapes.decode_rows
        for index, row in enumerate(rows):
            if row not in self._head_rows:
                # Spare rows take those that follow, which are drafts.
                wanted = [*rows[index:], *range(rows[-1] + 1, len(self._last.hidden))][:width]
                head.finish()
                hidden = head.array(HIDDEN)[0]
                hidden[: len(wanted)], hidden[len(wanted) :] = self._last.hidden[wanted], 0
                head.run()
                self._head_rows = wanted
            yield head.array(LOGITS)[0, self._head_rows.index(row)]

    def commit(self, cache: KVCache, row: int, token_ids: Sequence[int]) -> None:
        assert self._last is not None
        start, count = len(cache.tokens), len(token_ids)
        for layer, new in zip(cache.layers, self._last.new_rows, strict=True):
            if self._last.shape.rows == self.shapes.decode_rows:
                layer.write(new, row, start, count)
            else:
                arrays = [
                    t.by_token(a[:, :, row:]) for t, a in zip(layer.tensors, new, strict=True)
                ]
                rows = LayerRows(layer.tensors, layer.sliding_window, start, arrays)
                layer.extend(rows, start + count)
        if self._contexts:
            self._contexts.commit(cache, row, count)
        cache.tokens += token_ids

    @cached_property
    def _head(self) -> _Request:
        return _Request(self._load_model(Shape(self.shapes.decode_rows)))

    def _model(self, shape: Shape) -> ov.CompiledModel:
        if shape not in self._models:
            self._models[shape] = self._load_model(shape)
        return self._models[shape]

    def _forget(self, is_own: bool) -> None:
        if body := self._requests.pop(is_own, None):
            body.finish()


class _Request:
    """An inference request. ``infer`` would wrap every output anew, which takes 4% of a step."""

    def __init__(self, compiled: ov.CompiledModel) -> None:
        self.request = compiled.create_infer_request()
        self._running = False

    def array(self, name: str) -> np.ndarray:
        return self.request.get_tensor(name).data

    def run(self) -> None:
        self._running = True
        with explaining("The device failed in a call"):
            self.request.start_async()
            self.request.wait()
        self._running = False

    def finish(self) -> None:
        """Waits for a call that Ctrl-C left running, before its inputs are written again."""
        if self._running:
            with suppress(RuntimeError):
                self.request.wait()
            self._running = False


class Body(_Request):
    """The model's layers for a fixed number of rows and a fixed window: prefill, or decode."""

    def __init__(
        self, compiled: ov.CompiledModel, graphs: Graphs, shape: Shape, contexts: Contexts | None
    ) -> None:
        super().__init__(compiled)
        self.shape, self._contexts = shape, contexts
        self._retro = contexts and InlineInputs(self.request, contexts, graphs.form.masked_score)
        self._masked_score, self._geometry = graphs.form.masked_score, graphs.geometry
        names = {name for port in compiled.inputs for name in port.get_names()}
        # A graph may lack the positions or the length. Those then go to an unused array.
        self._tokens, self._positions, self._length = (
            self.array(name).reshape(-1) if name in names else np.zeros(shape.rows, np.int32)
            for name in (TOKENS, POSITIONS, LENGTH)
        )
        self._tables = [(t, self.array(t.name)[0]) for t in graphs.geometry.rope_tables]
        windows = graphs.geometry.sliding_windows
        self._masks = {size: self.array(mask_name(size))[0, 0] for size in windows}  # [rows, slots]
        self._bound: KVCache | None = None
        self.hidden = self.array(HIDDEN)[0]  # [rows, hidden_size]
        self.new_rows = [
            [tensor.by_token(self.array(tensor.output_name)) for tensor in graphs.layer_tensors(n)]
            for n in range(len(graphs.geometry.layers))
        ]

    def run(self, cache: KVCache, call: Call, slots: list[np.ndarray]) -> None:  # type: ignore[override]
        """``slots`` says for each part where in ``cache`` its earlier tokens are."""
        self.finish()
        if self._bound is not cache:
            self._bind(cache)
        fill_rows(self._tokens, self._positions, call)
        self._length[0] = call.length
        for table, values in self._tables:
            values[:] = table.at(self._positions, self._geometry.rope_step(call.length))
        count = call.spans[-1].stop
        for size, mask in self._masks.items():
            mask.fill(self._masked_score)
            for span, earlier in zip(call.spans, slots, strict=True):
                positions = self._positions[span]
                held = np.full(cache.slots, -1)  # the position of the token in each slot
                held[earlier] = np.arange(len(earlier))
                oldest = np.maximum(positions[:, None] + 1 - size, 0) if size else 0
                np.copyto(mask[span, : cache.slots], 0, where=held >= oldest)
                own = positions[0] + np.arange(len(positions))
                mask[span, cache.slots :][:, span][visible(positions, own, size, own)] = 0
            mask[count:] = mask[count - 1]
        if not (self._contexts and self._retro):
            super().run()
            return
        # A call that ends a chunk runs twice. The first run gives the encoder the chunk's states,
        # which no neighbour affects, and the second attends to the encoder's result.
        ends_chunk = any(part.neighbours for part in call.parts)
        self._retro.fill([] if ends_chunk else self._contexts.of_rows(call))
        super().run()
        self._contexts.note(call, self._retro.states)
        if ends_chunk:
            self._retro.fill(self._contexts.of_rows(call))
            super().run()

    def _bind(self, cache: KVCache) -> None:
        self._bound = None
        for layer in cache.layers:
            for tensor, array in zip(layer.tensors, layer.arrays, strict=True):
                self.request.set_tensor(tensor.name, ov.Tensor(array, shared_memory=True))
        self._bound = cache
