"""The executor for whole graphs, with attention inline: a model for each rows and window."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import openvino as ov

from pipeline.device.executor import Call, Executor, explaining, fill_rows
from pipeline.device.kv_cache import KVCache, first_visible, visible
from pipeline.device.profile import Profile, Role
from pipeline.device.shapes import Shapes
from pipeline.device.shared_window import SharedWindow
from pipeline.errors import NumericalError
from pipeline.graph.spec import HIDDEN, LENGTH, LOGITS, POSITIONS, TOKENS, mask_name
from pipeline.graph.static import Graphs, Shape


def roles_of(shapes: Shapes) -> dict[Shape, Role]:
    """Every compiled model."""
    roles: dict[Shape, Role] = {Shape(shapes.decode_rows): "head"}
    for window in shapes.windows:
        for rows in shapes.rows:
            roles[Shape(rows, window)] = "decode" if rows == shapes.decode_rows else "prefill"
    return roles


class InlineExecutor(Executor):
    """The models share their weights, so all stay loaded."""

    def __init__(
        self,
        graphs: Graphs,
        profile: Profile,
        shapes: Shapes,
        load_model: Callable[[Shape], ov.CompiledModel],
    ) -> None:
        super().__init__(graphs, profile, shapes)
        self._load_model = load_model
        self._bodies: dict[Shape, Body] = {}
        self._shared: SharedWindow | None = None
        self._last: Body | None = None
        self._head_rows: list[int] = []  # those of the last call whose logits the head holds

    def load(self, wanted: Callable[[], bool] = lambda: True, start: int = 0) -> None:
        _ = self._head
        for shape in roles_of(self.shapes):
            if shape.window and wanted():
                self._body(shape)

    def clear(self) -> None:
        self._shared = None

    def run(self, call: Call) -> None:
        caches = [part.cache for part in call.parts]
        if len(caches) == 1:
            window, slots = caches[0], [np.arange(len(caches[0].tokens))]
        else:
            size = self.shapes.window_for(sum(len(cache.tokens) for cache in caches))
            if self._shared is None or self._shared.cache.slots != size:
                self._shared = SharedWindow(self.new_cache(size))
            window, slots = self._shared.cache, self._shared.place(caches)
        self._last, self._head_rows = self._body(Shape(call.rows, window.slots)), []
        self._last.run(window, call, slots)
        # A NaN in one row reaches all the others, masked or not. None of them may be committed.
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
        for layer, rows in zip(cache.layers, self._last.new_rows, strict=True):
            layer.write(rows, row, len(cache.tokens), len(token_ids))
        cache.tokens += token_ids

    @cached_property
    def _head(self) -> _Request:
        return _Request(self._load_model(Shape(self.shapes.decode_rows)))

    def _body(self, shape: Shape) -> Body:
        if shape not in self._bodies:
            self._bodies[shape] = Body(self._load_model(shape), self.graphs, shape.rows)
        return self._bodies[shape]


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

    def __init__(self, compiled: ov.CompiledModel, graphs: Graphs, rows: int) -> None:
        super().__init__(compiled)
        self._masked_score, self._geometry = graphs.form.masked_score, graphs.geometry
        names = {name for port in compiled.inputs for name in port.get_names()}
        # A graph may have no use for the last two.
        self._tokens, self._positions, self._length = (
            self.array(name) if name in names else np.zeros(rows, np.int32)
            for name in (TOKENS, POSITIONS, LENGTH)
        )
        self._tables = [(t, self.array(t.name)[0]) for t in graphs.geometry.rope_tables]
        windows = graphs.geometry.sliding_windows
        self._masks = {size: self.array(mask_name(size))[0, 0] for size in windows}
        self._bound: KVCache | None = None
        self.hidden = self.array(HIDDEN)[0]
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
                for row, position in enumerate(positions.tolist(), span.start):
                    mask[row, earlier[first_visible(position, size) :]] = 0
                own = positions[0] + np.arange(len(positions))
                mask[span, cache.slots :][:, span][visible(positions, own, size, own)] = 0
            mask[count:] = mask[count - 1]
        super().run()

    def _bind(self, cache: KVCache) -> None:
        self._bound = None
        for layer in cache.layers:
            for tensor, array in zip(layer.tensors, layer.arrays, strict=True):
                self.request.set_tensor(tensor.name, ov.Tensor(array, shared_memory=True))
        self._bound = cache
