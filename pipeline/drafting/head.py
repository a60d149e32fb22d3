"""A draft head as a predictor."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
import openvino as ov

from pipeline.config import Properties
from pipeline.core import CORE
from pipeline.device.executor import explaining
from pipeline.device.kv_cache import LayerCache, visible
from pipeline.device.memory import release_heap
from pipeline.device.stages import infer
from pipeline.device.tables import Tables
from pipeline.drafting.head_file import HeadWeights, quantised
from pipeline.drafting.predictor import Chain, Predictor
from pipeline.graph.draft_head import EARLIER, EMBEDDINGS, FEATURES, FORM, LAST, ROWS, head_model
from pipeline.graph.spec import HIDDEN, LOGITS, POSITIONS, cache_tensors, mask_name


class DraftHead(Predictor):
    cost, usual_chance = 0.05, 0.6

    def __init__(
        self,
        description: str,
        read: Callable[[], HeadWeights],
        tables: Tables,
        properties: Properties,
    ) -> None:
        """``tables`` are those of the model, which has been tapped for this head."""
        self.description = description
        self.weights, self._tables, self._properties = read, tables, properties

    def load(self, wanted: Callable[[], bool] = lambda: True) -> None:
        if wanted():
            self.token_ids = self._layer.token_ids

    def new_chain(self) -> Chain:
        self.load()
        return _Chain(self._layer)

    @cached_property
    def _layer(self) -> _Layer:
        return _Layer(self.weights(), self._tables, self._properties)


def normalised(features: np.ndarray, taps: int) -> np.ndarray:
    """``[rows, taps * hidden_size]``, with each tap's root mean square at one."""
    by_tap = features.reshape(len(features), taps, -1).astype(np.float32)
    by_tap /= np.sqrt(np.square(by_tap).mean(axis=2, keepdims=True)) + 1e-20
    return by_tap.reshape(len(features), -1)


class _Layer:
    """The compiled head, which all sequences share."""

    def __init__(self, weights: HeadWeights, tables: Tables, properties: Properties) -> None:
        self.shape = shape = weights.shape
        self.token_ids = weights.tensors["token_ids"]
        self._mean_and_scale = [
            weights.tensors.get(f"feature_{name}") for name in ("mean", "scale")
        ]
        self._embeddings = tables.input_rows if shape.is_eagle3 else tables.output_rows
        tensors = dict(weights.tensors)
        if not shape.is_eagle3:
            tensors |= quantised("output", tables.output_rows, self.token_ids)
            tables.release_pages()
        self._tensors = tensors  # the compiled model may go on reading them
        with explaining("The CPU cannot compile the draft head"):
            compiled = CORE.compile_model(head_model(shape, tensors), "CPU", properties)
        self._request = request = compiled.create_infer_request()
        self._arrays = {
            name: request.get_tensor(name).data
            for name in (EMBEDDINGS, FEATURES, EARLIER, POSITIONS, LAST, HIDDEN, LOGITS)
        }
        for name in (EMBEDDINGS, FEATURES, EARLIER):
            self._arrays[name].fill(0)
        self._mask = request.get_tensor(mask_name(shape.window)).data[0, 0]
        self.cache_tensors = cache_tensors(0, shape.layer, FORM, "fp16")
        self._new_rows = [
            tensor.by_token(request.get_tensor(tensor.output_name).data)
            for tensor in self.cache_tensors
        ]
        self._bound: LayerCache | None = None
        release_heap()

    def run(
        self, chain: _Chain, start: int, token_ids: list[int], features: np.ndarray | None
    ) -> np.ndarray:
        """Without ``features``, one drafted token goes on from the call before."""
        arrays, count, window = self._arrays, len(token_ids), self.shape.window
        if self._bound is not chain.cache:
            for tensor, array in zip(self.cache_tensors, chain.cache.arrays, strict=True):
                self._request.set_tensor(tensor.name, ov.Tensor(array, shared_memory=True))
            self._bound = chain.cache
        arrays[EMBEDDINGS][0, :count] = self._embeddings(np.array(token_ids))
        mean, scale = self._mean_and_scale
        if features is not None and mean is not None and scale is not None:
            features = (normalised(features, len(self.shape.taps)) - mean) * scale
        arrays[FEATURES][0, :count] = 0 if features is None else features
        arrays[EARLIER][0, 0] = arrays[HIDDEN][0, 0] if features is None else 0
        arrays[LAST][0] = count - 1
        arrays[POSITIONS][:] = positions = np.arange(start, start + ROWS)
        chain.positions[chain.positions >= start] = -window  # those of rejected drafts
        seen = visible(positions, np.concatenate([chain.positions, positions]), window)
        np.multiply(~seen, np.float32(FORM.masked_score), out=self._mask)
        with explaining("The draft head failed in a call"):
            infer(self._request, {})
        chain.cache.write(self._new_rows, 0, start, count)
        chain.positions[positions[:count] % window] = positions[:count]
        return arrays[LOGITS][0, 0]


class _Chain(Chain):
    """Its cache is a ring. A row's position is that of the token whose features it has read."""

    def __init__(self, layer: _Layer) -> None:
        self._layer, window = layer, layer.shape.window
        arrays = [np.zeros(tensor.shape(window), tensor.dtype) for tensor in layer.cache_tensors]
        self.cache = LayerCache(layer.cache_tensors, window, arrays)
        self.positions = np.full(window, -window)  # of the row in each slot
        self._read = 0  # the position after the last features
        self._next = 0  # that of the next draft

    def first(self, token_ids: list[int], features: Sequence[np.ndarray]) -> np.ndarray:
        stop = len(token_ids) - 1
        # Only the end of a prompt is read: older tokens add too little for their time.
        count = max(min(stop - self._read, len(features), self._layer.shape.window // 4), 1)
        rows = np.stack(list(islice(features, len(features) - count, None)))
        for done in range(0, count, ROWS):
            start, chunk = stop - count + done, rows[done : done + ROWS]
            logits = self._layer.run(self, start, token_ids[start + 1 :][:ROWS], chunk)
        self._read = self._next = stop
        return logits

    def next(self, token: int) -> np.ndarray:
        self._next += 1
        return self._layer.run(self, self._next - 1, [token], None)

    def cut_back(self, length: int) -> None:
        self._read = max(min(self._read, length - 1), 0)
        self.positions[self.positions >= self._read] = -self._layer.shape.window
