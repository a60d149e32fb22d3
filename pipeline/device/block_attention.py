"""Runs a layer's attention over the cache blocks in use, through small models with no weights."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import openvino as ov

from pipeline.config import CacheType, Properties
from pipeline.core import CORE
from pipeline.device.kv_cache import BLOCK_SIZE, LayerCache, first_visible, visible
from pipeline.device.shapes import cheapest_rows
from pipeline.device.stages import infer
from pipeline.graph.rounding import SCORE_UNIT, rounding_model
from pipeline.graph.spans import LEAST_EXPONENT, Kernel, SpanShape, span_model
from pipeline.graph.spec import GraphForm, Layer
from pipeline.graph.static import Graphs

_ROW_COUNTS = (1, 4, 8, 16, 24, 32, 128)
_BALANCE = 8  # the rows whose arithmetic takes as long as reading the blocks does
# Up to here a call is so short that it should take many blocks. Wider ones take one or two.
_NARROW_ROWS = 8
_MOST_FUSED_ROWS = 32  # for heads that share a key, which the matrix kernels are slower for
_MOST_BLOCKS = 16
_FEW_BLOCKS = 2  # where a model holds much for each: an f32 copy of it, or many scores
_MOST_DOT_QUERIES = 4  # for one key, unless they are all of one row
_TRIAL_MASKED = 39  # slots that a trial masks at the end of its last block
_LAST_BLOCK_SLOTS = (64, 128, BLOCK_SIZE)  # a wide call reads the least that is enough
# Every other model must agree with this one, bit for bit, or it is not used.
_REFERENCE = SpanShape(
    rows=32, blocks=1, slots=BLOCK_SIZE, masked=True, continues=True, ends=False, kernel="plain"
)


class Rounding:
    """Rounds queries, keys and values for exact sums. Arrays are ``[1, heads, rows, size]``."""

    def __init__(self, graphs: Graphs, index: int, rows: int, properties: Properties) -> None:
        layer = graphs.geometry.layers[index]
        compiled = _compile_rounding(layer, graphs.form, graphs.kv, rows, properties)
        self._request = compiled.create_infer_request()
        self.input_shapes = [list(port.shape) for port in compiled.inputs]
        self.query, *self.new_rows = (
            np.zeros(list(port.shape), port.element_type.to_dtype()) for port in compiled.outputs
        )
        for port, array in zip(compiled.outputs, [self.query, *self.new_rows], strict=True):
            self._request.set_tensor(port, ov.Tensor(array, shared_memory=True))

    def run(self, inputs: Sequence[ov.Tensor], key_units: ov.Tensor) -> None:
        # Iterating over a call-out's inputs would end in a C++ exception, which is slow.
        infer(self._request, {0: inputs[0], 1: inputs[1], 2: inputs[2], 3: key_units})


def _compile_rounding(
    layer: Layer, form: GraphForm, kv: CacheType, rows: int, properties: Properties
) -> ov.CompiledModel:
    if rows <= _NARROW_ROWS:  # done before a second thread could start
        properties = {**properties, "INFERENCE_NUM_THREADS": 1}
    return CORE.compile_model(rounding_model(layer, form, kv, rows), "CPU", properties)


def _compile_span(
    layer: Layer, form: GraphForm, kv: CacheType, shape: SpanShape, properties: Properties
) -> ov.CompiledModel:
    model = span_model(layer, form, kv, BLOCK_SIZE, shape)
    return CORE.compile_model(model, "CPU", {**properties, **shape.properties})


class _Workspace:
    """What the models for one number of rows share. Arrays are ``[heads, rows, size]``."""

    def __init__(self, heads: int, rows: int, key_size: int, value_size: int) -> None:
        self.query = np.zeros((heads, rows, key_size), np.float32)
        # Online softmax states (accumulator, total, exponent): the initial one, and two that calls
        # write in turn.
        self._states = [
            [np.zeros((heads, rows, size), np.float32) for size in (value_size, 1, 1)]
            for _ in range(3)
        ]
        self._states[0][-1].fill(LEAST_EXPONENT)

    def state_after(self, calls: int) -> list[np.ndarray]:
        return self._states[_state_after(calls)]


class _Request:
    """A model, bound to a workspace as the call at ``index`` needs."""

    def __init__(
        self, model: ov.CompiledModel, shape: SpanShape, workspace: _Workspace, index: int
    ) -> None:
        self.request = model.create_infer_request()
        inputs = [workspace.query, *(workspace.state_after(index) if shape.continues else ())]
        ports = (model.inputs[:-1] if shape.masked else model.inputs)[-len(inputs) :]
        arrays = [*inputs, *workspace.state_after(index + 1)]
        for port, array in zip([*ports, *model.outputs], arrays, strict=False):
            tensor = ov.Tensor(array.reshape(port.shape), shared_memory=True)
            self.request.set_tensor(port, tensor)
        self._mask_port, self._mask = len(model.inputs) - 1, None

    def run(self, blocks: dict[int, ov.Tensor], mask: ov.Tensor | None) -> None:
        if mask is not self._mask:  # a single sequence has the same one in every layer
            self.request.set_input_tensor(self._mask_port, mask)
            self._mask = mask
        infer(self.request, blocks)


@dataclass(frozen=True)
class Plan:
    """The calls that take ``count`` rows through their blocks, in any layer."""

    count: int
    query: np.ndarray  # [heads, count, key_size]
    # Each with what ``LayerCache.inputs`` takes, and with its mask if it has one.
    calls: list[tuple[_Request, tuple[int, int, bool], ov.Tensor | None]]
    accumulator: np.ndarray  # [heads, count, value_size]
    total: np.ndarray | None  # [heads, count, 1]. None if the last call divides by it.
    exponent: np.ndarray  # [heads, count, 1]


class Sinks:
    """Attention sinks: one score for each head, which adds only to the softmax's denominator."""

    def __init__(self, scores: Sequence[float]) -> None:
        powers = np.reshape(scores, (-1, 1, 1)) * SCORE_UNIT
        self._exponents = np.ceil(powers)
        self._fractions = np.exp2(powers - self._exponents).astype(np.float32)

    def weights(self, exponent: np.ndarray) -> np.ndarray:
        """Divided by two to the power of ``exponent``, which is exact."""
        return np.ldexp(self._fractions, (self._exponents - exponent).astype(np.int32))


class BlockAttention:
    """For all the layers that have the geometry of layer ``index``."""

    def __init__(self, graphs: Graphs, index: int, most_rows: int, properties: Properties) -> None:
        self._graphs, self._properties = graphs, properties
        self._layer, self._tensors = graphs.geometry.layers[index], graphs.layer_tensors(index)
        self._row_counts = tuple(sorted({min(rows, most_rows) for rows in _ROW_COUNTS}))
        self._workspaces: dict[int, _Workspace] = {}
        self._models: dict[SpanShape, ov.CompiledModel] = {}
        self._requests: dict[tuple[SpanShape, int], _Request] = {}
        self._agrees = {_REFERENCE: True}

    def plans(self, ring: int, start: int, positions: Sequence[int]) -> list[Plan]:
        """For tokens in the slots from ``start`` on, of ``ring`` blocks. Compiles what is new."""
        plans, done = [], 0
        while done < len(positions):
            plans.append(self._first_plan(ring, start + done, positions[done:]))
            done += plans[-1].count
        return plans

    def _first_plan(self, ring: int, start: int, positions: Sequence[int]) -> Plan:
        fitting = cheapest_rows(self._row_counts, _BALANCE, len(positions))
        choices: list[tuple[int, Kernel]] = [
            (fitting, self._fastest_kernel(fitting)),
            (fitting, "plain"),
            (_REFERENCE.rows, "plain"),
        ]
        for rows, kernel in choices:
            taken = positions[:rows]
            shapes = self._shapes(rows, kernel, ring, min(taken), start + len(taken) - 1)
            if all(map(self._is_exact, shapes.values())):
                break
        else:
            shapes = dict.fromkeys(shapes, _REFERENCE)
        own = start + np.arange(len(taken))
        return self._plan(shapes, ring, self._layer.sliding_window, np.array(taken), own)

    @cached_property
    def arithmetic(self) -> str:
        return hashlib.sha256(self._trial([_REFERENCE] * 2, _TRIAL_MASKED).tobytes()).hexdigest()

    def _fastest_kernel(self, rows: int) -> Kernel:
        if rows == 1 or rows * self._layer.heads <= _MOST_DOT_QUERIES * self._layer.kv_heads:
            return "dot"
        if rows > (_MOST_FUSED_ROWS if self._layer.heads > self._layer.kv_heads else _NARROW_ROWS):
            return "matmul"
        # The plugin would write a fused product over its own weights, if it had their shape.
        return "plain" if self._layer.value_size == BLOCK_SIZE else "fused"

    def _shapes(
        self, rows: int, kernel: Kernel, ring: int, start: int, last: int
    ) -> dict[int, SpanShape]:
        """The models that take tokens from position ``start`` to slot ``last``, by first block."""
        window, narrow = self._layer.sliding_window, rows <= _NARROW_ROWS
        if narrow:
            most = _FEW_BLOCKS if kernel == "plain" else _MOST_BLOCKS
        else:
            most = _FEW_BLOCKS if kernel == "fused" else 1
        block, end = first_visible(start, window) // BLOCK_SIZE, last // BLOCK_SIZE + 1
        shapes: dict[int, SpanShape] = {}
        while block < end:
            blocks = min(most, end - block, ring - block % ring)
            slots = range(block * BLOCK_SIZE, (block + blocks) * BLOCK_SIZE)
            used = min(last + 1 - slots.start, BLOCK_SIZE)
            part = BLOCK_SIZE if narrow else next(n for n in _LAST_BLOCK_SLOTS if n >= used)
            shapes[block] = SpanShape(
                rows,
                blocks,
                slots=part,
                masked=slots.stop > start
                or slots.start < first_visible(last, window)
                or bool(self._layer.slopes),
                # For wide calls these save too little to be worth more models.
                continues=bool(shapes) or not narrow,
                ends=narrow and block + blocks == end and not self._layer.has_sinks,
                kernel=kernel,
            )
            block += blocks
        return shapes

    def _plan(
        self,
        shapes: dict[int, SpanShape],
        ring: int,
        sliding_window: int,
        positions: np.ndarray,
        own: np.ndarray,
    ) -> Plan:
        calls, count = [], len(positions)
        for index, (block, shape) in enumerate(shapes.items()):
            request, mask = self._request(shape, index), None
            if shape.masked:
                # Spare rows keep whatever query they had, and see what the last real one does.
                padded = np.minimum(np.arange(shape.rows), count - 1)
                slots = block * BLOCK_SIZE + np.arange(shape.blocks * shape.slots)
                seen = visible(positions[padded], slots, sliding_window, own[padded])
                scores = ~seen * np.float32(self._graphs.form.masked_score)
                if self._layer.slopes:
                    scores -= np.maximum(positions[padded, None] - slots, 0)
                by_block = scores.reshape(shape.rows, -1, 1, shape.slots).transpose(1, 2, 0, 3)
                mask = ov.Tensor(np.ascontiguousarray(by_block), shared_memory=True)
            calls.append((request, (block % ring, shape.blocks, shape.kernel == "dot"), mask))
        workspace = self._workspace(shape.rows)
        accumulator, total, exponent = (a[:, :count] for a in workspace.state_after(len(calls)))
        query = workspace.query[:, :count]
        return Plan(count, query, calls, accumulator, None if shape.ends else total, exponent)

    def _request(self, shape: SpanShape, index: int) -> _Request:
        """Calls share a request unless they differ in the states that they use."""
        if shape not in self._models:
            form, kv = self._graphs.form, self._graphs.kv
            self._models[shape] = _compile_span(self._layer, form, kv, shape, self._properties)
        key = shape, _state_after(index)
        if key not in self._requests:
            workspace = self._workspace(shape.rows)
            self._requests[key] = _Request(self._models[shape], shape, workspace, index)
        return self._requests[key]

    def _workspace(self, rows: int) -> _Workspace:
        if rows not in self._workspaces:
            layer = self._layer
            self._workspaces[rows] = _Workspace(layer.heads, rows, layer.key_size, layer.value_size)
        return self._workspaces[rows]

    def _is_exact(self, shape: SpanShape) -> bool:
        """Whether its model gives the same bits as ``_REFERENCE``. Each is tried once."""
        if shape not in self._agrees:
            shapes = [shape]
            if shape.continues and shape.blocks > 1:  # the order of its sum needs a real state
                shapes.insert(0, replace(shape, blocks=1, masked=True, continues=False, ends=False))
            blocks = sum(each.blocks for each in shapes)
            unused = BLOCK_SIZE - shape.slots + _TRIAL_MASKED * shape.masked
            expected = self._trial([_REFERENCE] * blocks, unused)
            try:
                found = self._trial(shapes, unused)
            except RuntimeError:  # the code generator cannot fuse so much on this CPU
                self._agrees[shape] = False
            else:
                rows = np.arange(shape.rows) % _REFERENCE.rows
                self._agrees[shape] = np.array_equal(found, expected[:, rows])
            if not self._agrees[shape]:
                self._models.pop(shape, None)
                self._requests = {key: r for key, r in self._requests.items() if key[0] != shape}
        return self._agrees[shape]

    def _trial(self, shapes: list[SpanShape], unused: int) -> np.ndarray:
        """Attention over fixed random blocks. The last ``unused`` slots follow every query."""
        layer, rows = self._layer, shapes[0].rows
        *firsts, blocks = accumulate((shape.blocks for shape in shapes), initial=0)
        noise = np.random.RandomState(0).standard_normal(4099)  # a prime, so that no rows repeat
        # Like real rows, these are whole numbers whose products add up exactly.
        whole, scales = np.round(30 * noise), 0.5 + np.abs(noise)
        arrays = [
            np.resize(
                (scales if t.size == 1 else whole).astype(t.dtype), t.shape(BLOCK_SIZE, blocks)
            )
            for t in self._tensors
        ]
        cache = LayerCache(self._tensors, 0, arrays)
        positions = np.full(rows, blocks * BLOCK_SIZE - unused - 1)
        by_block = dict(zip(firsts, shapes, strict=True))
        plan = self._plan(by_block, blocks, 0, positions, positions)
        queries = np.resize(whole[:-6] / 2**12, (layer.heads, _REFERENCE.rows, layer.key_size))
        out = np.empty_like(plan.accumulator)
        attend(plan, cache, queries[:, np.arange(rows) % _REFERENCE.rows], out)
        return out


def _state_after(calls: int) -> int:
    """Which of a workspace's states is the current one."""
    return 1 + calls % 2 if calls else 0


def attend(
    plan: Plan, cache: LayerCache, query: np.ndarray, out: np.ndarray, sinks: Sinks | None = None
) -> None:
    """``query`` and ``out`` are ``[heads, plan.count, size]``."""
    plan.query[...] = query
    for request, run, mask in plan.calls:
        request.run(cache.inputs(*run), mask)
    if plan.total is None:
        out[...] = plan.accumulator
    else:
        total = plan.total + sinks.weights(plan.exponent) if sinks else plan.total
        np.multiply(plan.accumulator, 1 / total, out=out)
