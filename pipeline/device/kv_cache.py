"""The KV cache: the host's tensors, in blocks of slots, and the tokens whose rows they hold."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil

import numpy as np
import openvino as ov

import kvcopy
from pipeline.device.profile import Allocator
from pipeline.device.recurrent_state import (
    MOST_CHECKPOINTS,
    SLOTS,
    Checkpoint,
    RecurrentState,
    thin_out,
)
from pipeline.graph.spec import CacheTensor
from pipeline.graph.static import Graphs

# Attention pays for whole blocks. Smaller ones would slow long prompts more than they help replies.
BLOCK_SIZE = 256
# How far a sequence can be cut back, for a retry or an edit, where a layer has a sliding window.
ROLLBACK_TOKENS = 1024

_MOST_PLANS = 8  # copy plans cached by a layer. Each keeps a model's outputs alive.
_TOKEN_AXIS = 2  # of ``CacheTensor.by_token``


@dataclass
class LayerState(ABC):
    """What one layer holds of a sequence."""

    tensors: Sequence[CacheTensor]
    sliding_window: int
    first: int  # the oldest token that still has its row
    arrays: Sequence[np.ndarray]

    def resumes_at(self, length: int) -> bool:
        """Whether the token after the first ``length`` finds all the rows that it attends to."""
        return self.first <= first_visible(length, self.sliding_window)

    @abstractmethod
    def dense(self, stop: int) -> LayerRows:
        """The rows up to position ``stop``, copied only if need be."""


class LayerRows(LayerState):
    """Each array is one block, with the rows of all the tokens from ``first`` on."""

    def dense(self, stop: int) -> LayerRows:
        return self

    def views(self, stop: int) -> list[np.ndarray]:
        """``[1, heads, tokens, size]``, for the tokens before ``stop``."""
        pairs = zip(self.tensors, self.arrays, strict=True)
        return [tensor.by_token(array)[:, :, : stop - self.first] for tensor, array in pairs]

    def by_role(self, stop: int) -> dict[str, np.ndarray]:
        return {t.role: view for t, view in zip(self.tensors, self.views(stop), strict=True)}


class LayerCache(LayerState):
    """What a model reads. With a sliding window the blocks are a ring, which drops old rows."""

    def __init__(
        self, tensors: Sequence[CacheTensor], sliding_window: int, arrays: list[np.ndarray]
    ) -> None:
        super().__init__(tensors, sliding_window, 0, arrays)
        # Each is [blocks, heads, block_size, size].
        self._views = [t.by_token(array) for t, array in zip(tensors, arrays, strict=True)]
        self.num_blocks, _, self.block_size, _ = self._views[0].shape
        self._blocks_used = 0
        self._copy_seconds = 0.0
        self.copy_path = kvcopy.backend()
        self._inputs: dict[tuple[int, int, bool], dict[int, ov.Tensor]] = {}
        self._plans: dict[int, tuple[object, int, kvcopy.Plan]] = {}

    def write(self, sources: Sequence[np.ndarray], row: int, start: int, count: int) -> None:
        """Copies ``count`` rows of ``[1, heads, rows, size]``, from ``row``, to position ``start``.

        ``sources`` is a list that the caller reuses, so its layout is checked once for a block.
        """
        self._make_room(start + count)
        began, done = time.perf_counter(), 0
        self.first = max(self.first, start + count - self.num_blocks * self.block_size)
        while done < count:
            block, slot = divmod(start + done, self.block_size)
            length = min(count - done, self.block_size - slot)
            plan = self._plan(sources, block % self.num_blocks)
            self.copy_path = plan.run(row + done, slot, length)
            done += length
        self._copy_seconds += time.perf_counter() - began

    def extend(self, rows: LayerRows, stop: int) -> None:
        """Adds many rows, up to position ``stop``, in one pass over any number of blocks."""
        began = time.perf_counter()
        self.first = max(self.first, stop - self.num_blocks * self.block_size)
        # Blocks that are filled need no zeros first.
        self._blocks_used = max(self._blocks_used, min(stop // self.block_size, self.num_blocks))
        self._make_room(stop)
        for pairs in self._view_pairs(rows, max(rows.first, self.first), stop):
            self.copy_path = kvcopy.Plan(pairs, _TOKEN_AXIS).run()
        self._copy_seconds += time.perf_counter() - began

    def move(self, source: int, target: int) -> None:
        """One token's rows, within a block."""
        block, size = source // self.block_size % self.num_blocks, self.block_size
        for view in self._views:
            view[block, :, target % size] = view[block, :, source % size]

    def erase(self, start: int, count: int) -> None:
        for position in range(start, start + count):
            block, slot = divmod(position, self.block_size)
            for view in self._views:
                view[block % self.num_blocks, :, slot] = 0

    def clear(self) -> None:
        """Drops every row. The memory stays, because getting it again takes longer."""
        self.first = 0
        for array in self.arrays:
            array[: self._blocks_used] = 0

    def read(self, stop: int, start: int = 0) -> LayerRows:
        """A copy of the rows that are held, up to position ``stop``."""
        first = min(max(self.first, start), stop)
        arrays = [np.empty(t.shape(stop - first), t.dtype) for t in self.tensors]
        return self._read_into(arrays, first, stop)

    def dense(self, stop: int) -> LayerRows:
        if self.num_blocks == 1 and not self.first:  # it has that form already
            return LayerRows(self.tensors, self.sliding_window, 0, self.arrays)
        return self.read(stop)

    def load(self, source: LayerState, stop: int) -> None:
        """Replaces the content with that of ``source``, up to position ``stop``."""
        began, blocks = time.perf_counter(), ceil(stop / self.block_size)
        if isinstance(source, LayerCache) and self._has_layout_of(source, blocks):
            self.first, self._blocks_used = 0, max(self._blocks_used, blocks)
            copies = [
                [(a[:blocks], b[:blocks]) for a, b in zip(source._views, self._views, strict=True)]
            ]
        else:
            self._make_room(stop)
            rows, began = source.dense(stop), time.perf_counter()
            self.first = min(stop, max(rows.first, stop - self.num_blocks * self.block_size))
            copies = list(self._view_pairs(rows, self.first, stop))
        for pairs in copies:
            self.copy_path = kvcopy.Plan(pairs, _TOKEN_AXIS).run()
        self._copy_seconds += time.perf_counter() - began

    def place(self, source: LayerCache, start: int, stop: int, slot: int) -> None:
        """Copies what ``source`` holds of these positions to its one block, from ``slot`` on."""
        first, end = min(max(source.first, start), stop), slot + stop - start
        self._make_room(end)
        pairs = zip(self.tensors, self._views, strict=True)
        targets = [t.by_token(view[:, :, end - (stop - first) : end]) for t, view in pairs]
        source._read_into(targets, first, stop)

    def inputs(self, first: int, blocks: int, five_axes: bool) -> dict[int, ov.Tensor]:
        """A run of blocks, as the first inputs of a model. A fifth axis follows the heads."""
        if (inputs := self._inputs.get((first, blocks, five_axes))) is None:
            runs = (array[first : first + blocks] for array in self.arrays)
            inputs = self._inputs[first, blocks, five_axes] = {
                port: ov.Tensor(run[:, :, None] if five_axes else run, shared_memory=True)
                for port, run in enumerate(runs)
            }
        return inputs

    def take_copy_seconds(self) -> float:
        """The time that copies into this layer have taken since it was last asked for."""
        seconds, self._copy_seconds = self._copy_seconds, 0.0
        return seconds

    def _read_into(self, arrays: list[np.ndarray], first: int, stop: int) -> LayerRows:
        rows = LayerRows(self.tensors, self.sliding_window, first, arrays)
        for pairs in self._view_pairs(rows, first, stop):
            kvcopy.Plan([(held, copy) for copy, held in pairs], _TOKEN_AXIS).run()
        return rows

    def _has_layout_of(self, other: LayerCache, blocks: int) -> bool:
        """Whether its first blocks can be copied whole, which is quicker than row by row."""
        return (
            other.block_size == self.block_size
            and not other.first
            and 0 < blocks <= self.num_blocks
        )

    def _make_room(self, stop: int) -> None:
        """Zeroes new blocks before they are read.

        A page that is read first maps the shared zero page, and its first write stalls every core.
        """
        if stop > self._blocks_used * self.block_size and self._blocks_used < self.num_blocks:
            blocks = min(ceil(stop / self.block_size), self.num_blocks)
            for array in self.arrays:
                array[self._blocks_used : blocks] = 0
            self._blocks_used = blocks

    def _plan(self, sources: Sequence[np.ndarray], block: int) -> kvcopy.Plan:
        known = self._plans.get(id(sources))
        if known is None or known[1] != block:
            targets = (view[block : block + 1] for view in self._views)
            plan = kvcopy.Plan(zip(sources, targets, strict=True), _TOKEN_AXIS)
            if known is None and len(self._plans) == _MOST_PLANS:
                self._plans.clear()
            known = self._plans[id(sources)] = sources, block, plan
        return known[2]

    def _view_pairs(
        self, rows: LayerRows, start: int, stop: int
    ) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
        """Pairs of views of the same tokens, in ``rows`` and in this cache.

        Each list covers part of a block or a run of whole ones: ``[blocks, heads, tokens, size]``.
        """
        while start < stop:
            block, slot = divmod(start % (self.num_blocks * self.block_size), self.block_size)
            length = min(stop - start, self.block_size - slot)
            whole = min((stop - start) // self.block_size, self.num_blocks - block)
            blocks = whole if length == self.block_size else 1
            pairs = []
            for dense, view in zip(rows.views(start + blocks * length), self._views, strict=True):
                tokens = dense[0, :, start - rows.first :]
                by_head = tokens.reshape(len(tokens), blocks, length, -1, copy=False)
                held = view[block : block + blocks, :, slot : slot + length]
                pairs.append((by_head.swapaxes(0, 1), held))
            yield pairs
            start += blocks * length


@dataclass(frozen=True, eq=False)
class Neighbours:
    """What has been retrieved for a chunk."""

    ids: tuple[int, ...]  # of the passages
    tokens: np.ndarray  # [neighbours, retrieved]. -1 pads.


@dataclass(frozen=True, eq=False)
class RetroToken:
    """What RETRO's encoder needs of a token. Caches share one, unchanged."""

    state: np.ndarray  # fp16 [hidden_size]: the input of the first cross-attention, standardised
    neighbours: Neighbours | None  # if the token ends a chunk


@dataclass(eq=False)
class State:
    """What a model has computed for ``tokens``. Each layer says where it can be resumed."""

    layers: Sequence[LayerState]
    tokens: list[int]
    rope_step: int = 0  # the keys were rotated for a sequence past so many RoPE switches
    prompt_length: int = 0  # the tokens after these are a reply
    checkpoints: dict[int, Checkpoint] | None = None  # by length, if the model has recurrent state
    retro: list[RetroToken] = field(default_factory=list)  # for each token, with retrieval

    def reusable(self, tokens: list[int], rope_step: int) -> int:
        """How many leading ``tokens`` need not be computed again."""
        length = shared_length(self.tokens, tokens) if rope_step == self.rope_step else 0
        if self.checkpoints is not None and length < len(self.tokens):
            length = max((each for each in self.checkpoints if each <= length), default=0)
        return length if all(layer.resumes_at(length) for layer in self.layers) else 0

    def state_at(self, length: int) -> Checkpoint | None:
        """The recurrent state, at a length that ``reusable`` has returned."""
        return (self.checkpoints or {}).get(length)

    def bytes_of(self, start: int, stop: int) -> int:
        """The size of the rows that are held for these positions."""
        return sum(
            tensor.bytes_per_token * max(0, stop - max(start, layer.first))
            for layer in self.layers
            for tensor in layer.tensors
        )

    @property
    def size(self) -> int:
        states = (self.checkpoints or {}).values()
        others = sum(array.nbytes for each in states for array in each)
        others += len(self.retro) * self.retro[0].state.nbytes if self.retro else 0
        return self.bytes_of(0, len(self.tokens)) + others


@dataclass(eq=False)
class Snapshot(State):
    """A state that is set aside or saved, with no unused slots. Its end is a checkpoint."""

    layers: Sequence[LayerRows]


@dataclass(eq=False)
class KVCache(State):
    """``tokens`` lists only rows that are complete, so the cache is valid wherever work stops."""

    layers: Sequence[LayerCache]
    slots: int = 0
    widest_window: int = 0  # the largest that it was used for, which decides the memory it holds
    recurrent: RecurrentState | None = None

    @classmethod
    def empty(cls, graphs: Graphs, slots: int, rows: int, allocate: Allocator) -> KVCache:
        """For ``slots`` tokens, of which a call adds up to ``rows``."""
        block_size, layers = _block_size(graphs, slots), []
        for index, layer in enumerate(graphs.geometry.layers):
            tensors = graphs.layer_tensors(index)
            blocks = num_blocks(layer.sliding_window, slots, block_size, rows)
            arrays = [allocate(t.shape(block_size, blocks), t.dtype) for t in tensors]
            layers.append(LayerCache(tensors, layer.sliding_window, arrays))
        if not (recurrences := graphs.geometry.recurrences):
            return cls(layers, [], slots=slots)
        recurrent = RecurrentState(recurrences, allocate)
        return cls(layers, [], checkpoints={}, slots=slots, recurrent=recurrent)

    def state_at(self, length: int) -> Checkpoint | None:
        if self.recurrent and length == len(self.tokens):
            return self.recurrent.views()
        return super().state_at(length)

    def want_checkpoints(self, lengths: Iterable[int]) -> None:
        """Asks for a checkpoint of the recurrent state when each of these lengths is reached."""
        if self.recurrent and self.checkpoints is not None:
            self.recurrent.wanted.update(lengths)
            if (length := len(self.tokens)) in self.recurrent.wanted - self.checkpoints.keys():
                self.checkpoints[length] = self.recurrent.copy()
                thin_out(self.checkpoints)

    def truncate(self, length: int) -> None:
        """``length`` is 0, or one that ``reusable`` has returned."""
        self._take_state(self, length)
        del self.tokens[length:], self.retro[length:]
        for layer in self.layers:
            layer.first = min(layer.first, length)

    def clear(self) -> None:
        self._take_state(self, 0)
        self.tokens, self.retro, self.rope_step = [], [], 0
        for layer in self.layers:
            layer.clear()

    def snapshot(self) -> Snapshot:
        length = len(self.tokens)
        layers = [layer.read(length) for layer in self.layers]
        snapshot = Snapshot(layers, list(self.tokens), self.rope_step, self.prompt_length)
        snapshot.retro = list(self.retro)
        if self.recurrent and self.checkpoints is not None:
            snapshot.checkpoints = self.checkpoints | {length: self.recurrent.copy()}
        return snapshot

    def load(self, source: State, length: int) -> None:
        """Replaces the content with the first ``length`` tokens of ``source``."""
        self.truncate(0)
        self.rope_step = source.rope_step
        for layer, rows in zip(self.layers, source.layers, strict=True):
            layer.load(rows, length)
        self._take_state(source, length)
        self.tokens, self.retro = source.tokens[:length], source.retro[:length]

    def _take_state(self, source: State, length: int) -> None:
        if self.recurrent and source.checkpoints is not None:
            if source is not self or length < len(self.tokens):
                self.recurrent.restore(source.state_at(length))
            self.recurrent.wanted = set()
            self.checkpoints = {n: each for n, each in source.checkpoints.items() if n <= length}


def first_visible(position: int, sliding_window: int) -> int:
    """The oldest token that the one at ``position`` attends to."""
    return max(0, position + 1 - sliding_window) if sliding_window else 0


def visible(
    positions: np.ndarray, slots: np.ndarray, sliding_window: int, own: np.ndarray | None = None
) -> np.ndarray:
    """``[positions, slots]``: whether the token at a position attends to the one in a slot.

    Its own row is in the slot of its position, unless ``own`` gives another.
    """
    distances = positions[:, None] - slots
    earlier = (distances > 0) & (distances < sliding_window) if sliding_window else distances > 0
    return earlier | ((positions if own is None else own)[:, None] == slots)


def cache_bytes(graphs: Graphs, slots: int, rows: int) -> int:
    """The size of a full cache, as ``KVCache.empty`` would make it."""
    block_size = _block_size(graphs, slots)
    states = (SLOTS + MOST_CHECKPOINTS) * graphs.geometry.state_bytes
    return states + block_size * sum(
        num_blocks(layer.sliding_window, slots, block_size, rows) * bytes_per_token
        for layer, bytes_per_token in zip(graphs.geometry.layers, graphs.layer_bytes, strict=True)
    )


def _block_size(graphs: Graphs, slots: int) -> int:
    return BLOCK_SIZE if graphs.form.call_out else slots  # an inline window is one block


def num_blocks(sliding_window: int, slots: int, block_size: int, rows: int) -> int:
    if sliding_window:
        slots = min(slots, sliding_window + ROLLBACK_TOKENS + rows)
    return ceil(slots / block_size)


def shared_length(first: list[int], second: list[int]) -> int:
    """The length of the common prefix. List comparison runs in C, so halve rather than walk."""
    low, high = 0, min(len(first), len(second))
    middle = high
    while low < high:
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    return low
