"""Runs RETRO's encoder for each chunk that ends, and the cross-attention to its result.

A chunk's neighbours are attended to from its last token until the last but one of the next chunk.
So no token sees what was retrieved with the help of a later one.
"""

from collections.abc import Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import openvino as ov

import kvcopy
from pipeline.core import CORE
from pipeline.device.executor import Call, Part, explaining
from pipeline.device.kv_cache import KVCache, RetroToken
from pipeline.device.stages import infer
from pipeline.graph import retro
from pipeline.graph.retro_file import Retrofit

_ROWS = 4  # of the CPU's cross-attention
_SLOT_AXIS = 2
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}


class Context:
    """A chunk's keys and values, in the order of ``context_names``."""

    def __init__(self, last: RetroToken, arrays: list[np.ndarray]) -> None:
        self.last, self.arrays = last, arrays
        self.tensors = [ov.Tensor(array, shared_memory=True) for array in arrays]


class Contexts:
    """The encoder runs on the CPU, one chunk at a time, so its results depend on no batch."""

    def __init__(self, retrofit: Retrofit) -> None:
        self.shape, self._embeddings = retrofit.shape, retrofit.tensors["embeddings"]
        self.builder = retro.Builder(retrofit.shape, retrofit.tensors)
        self._latest: WeakKeyDictionary[KVCache, Context] = WeakKeyDictionary()
        self._tokens: list[RetroToken] = []  # of each row of the last call

    def load(self) -> None:
        _ = self._encoder

    def clear(self) -> None:
        self._latest.clear()
        self._tokens = []

    def note(self, call: Call, states: np.ndarray) -> None:
        """Takes the standardised states of a call's rows."""
        self._tokens = []
        for part, span in zip(call.parts, call.spans, strict=True):
            ends = self.shape.ends(len(part.cache.tokens), part.chain_length)
            found = dict(zip(ends, part.neighbours, strict=True))
            for position, state in zip(part.positions, states[span], strict=True):
                self._tokens.append(
                    RetroToken(state.astype(np.float16), found.pop(position + 1, None))
                )

    def of_rows(self, call: Call) -> list[Context | None]:
        """What each row attends to. If the call ends a chunk, it must have been noted."""
        spans = zip(call.parts, call.spans, strict=True)
        return [each for part, span in spans for each in self._of_part(part, self._tokens[span])]

    def commit(self, cache: KVCache, row: int, count: int) -> None:
        cache.retro += self._tokens[row : row + count]

    def _of_part(self, part: Part, new: list[RetroToken]) -> list[Context | None]:
        cache, size = part.cache, self.shape.chunk
        ends = [(position + 1) // size * size for position in part.positions]
        found: dict[int, Context] = {}
        for end in sorted(set(ends) - {0}):
            cached = len(cache.retro)
            chunk = (
                cache.retro[end - size : end]
                + new[max(end - size - cached, 0) : max(end - cached, 0)]
            )
            if (context := self._latest.get(cache)) is None or context.last is not chunk[-1]:
                context = self._latest[cache] = self._encoded(chunk)
            found[end] = context
        return list(map(found.get, ends))

    def _encoded(self, chunk: list[RetroToken]) -> Context:
        request, neighbours = self._encoder, chunk[-1].neighbours
        assert neighbours
        request.get_tensor(retro.EMBEDDED).data[...] = self._embeddings[neighbours.tokens]
        request.get_tensor(retro.STATES).data[0] = [token.state for token in chunk]
        infer(request, {})
        outputs = [request.get_tensor(name).data for name in retro.context_names(self.shape)]
        arrays = list(map(np.empty_like, outputs))
        kvcopy.Plan(zip(outputs, arrays, strict=True), _SLOT_AXIS).run()
        return Context(chunk[-1], arrays)

    @cached_property
    def _encoder(self) -> ov.InferRequest:
        with explaining("The CPU cannot compile the retrieval's encoder"):
            return CORE.compile_model(self.builder.encoder(), "CPU", _EXACT).create_infer_request()


class CrossAttention:
    """For call-outs. A token always takes row ``position % _ROWS``, so batches change no bit."""

    def __init__(self, contexts: Contexts) -> None:
        self._contexts, self._rows = contexts, list[Context | None]()
        self._requests: list[ov.InferRequest] = []
        self._bound: list[Context | None] = [None] * len(contexts.shape.layers)

    def load(self) -> None:
        self._contexts.load()
        for index in range(len(self._requests), len(self._bound)):
            model = self._contexts.builder.cross_attention(index, _ROWS)
            compiled = CORE.compile_model(model, "CPU", _EXACT | {"INFERENCE_NUM_THREADS": 1})
            self._requests.append(compiled.create_infer_request())
            self._requests[-1].get_tensor(retro.STATES).data.fill(0)

    def run(self, call: Call, index: int, stream: np.ndarray, added: np.ndarray) -> None:
        """Reads the residual ``stream`` and writes ``added``. Both are ``[rows, hidden_size]``."""
        states = _standardised(stream[: call.spans[-1].stop])
        if index == 0:
            self._contexts.note(call, states)
            self._rows = self._contexts.of_rows(call)
        added[...] = 0
        groups: list[tuple[Context, dict[int, int]]] = []  # the call's row, by the model's
        positions = (position for part in call.parts for position in part.positions)
        for row, (position, context) in enumerate(zip(positions, self._rows, strict=True)):
            if context:
                if not groups or groups[-1][0] is not context or position % _ROWS in groups[-1][1]:
                    groups.append((context, {}))
                groups[-1][1][position % _ROWS] = row
        request = self._requests[index]
        given, found = request.get_tensor(retro.STATES).data[0], request.get_output_tensor().data[0]
        for context, places in groups:
            if self._bound[index] is not context:
                for role, tensor in zip(
                    ("key", "value"), context.tensors[2 * index :], strict=False
                ):
                    request.set_tensor(retro.context_name(index, role), tensor)
                self._bound[index] = context
            own, rows = list(places), list(places.values())
            given[own] = states[rows]
            infer(request, {})
            added[rows] = found[own]


class InlineInputs:
    """The cross-attention inputs of an inline body. A context stays until its place is needed."""

    def __init__(self, request: ov.InferRequest, contexts: Contexts, masked_score: float) -> None:
        self._slots, self._masked_score = contexts.shape.slots, masked_score
        self._arrays = [request.get_tensor(n).data for n in retro.context_names(contexts.shape)]
        for array in self._arrays:
            array.fill(0)
        self._mask = request.get_tensor(retro.MASK).data[0, 0]
        self._has_neighbours = request.get_tensor(retro.HAS_NEIGHBOURS).data[0, :, 0]
        self.states = request.get_tensor(retro.STATES).data[0]
        self._held: list[Context | None] = [None] * (self._mask.shape[1] // self._slots)

    def fill(self, rows: Sequence[Context | None]) -> None:
        self._mask.fill(self._masked_score)
        self._mask[:, 0] = self._has_neighbours[:] = 0  # no row may be wholly masked
        wanted = dict.fromkeys(filter(None, rows))
        free = (place for place, held in enumerate(self._held) if held not in wanted)
        for context in wanted:
            if context not in self._held:
                place = next(free)
                plan = kvcopy.Plan(zip(context.arrays, self._arrays, strict=True), _SLOT_AXIS)
                plan.run(dst_start=place * self._slots)
                self._held[place] = context
            own = [row for row, each in enumerate(rows) if each is context]
            first = self._held.index(context) * self._slots
            self._mask[own, 0] = self._masked_score
            self._mask[own, first : first + self._slots] = 0
            self._has_neighbours[own] = 1


def _standardised(rows: np.ndarray) -> np.ndarray:
    """Layer norm without weights. A row's result does not depend on the other rows."""
    centred = rows - rows.mean(axis=1, keepdims=True, dtype=np.float64)
    return centred / np.sqrt(np.square(centred).mean(axis=1, keepdims=True) + retro.EPSILON)
