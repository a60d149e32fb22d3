"""Runs a text encoder as models of fixed shape, with several texts packed into each call."""

from bisect import bisect_left, insort
from collections.abc import Callable, Sequence

import numpy as np
import openvino as ov

from pipeline.config import Properties
from pipeline.core import CORE
from pipeline.device.executor import explaining
from pipeline.errors import ModelUnavailable, UnsupportedModel
from pipeline.graph.packing import for_packed_texts, inputs_for, pinned
from pipeline.graph.static import cause_of
from pipeline.sources.encoder import EncoderFiles

# Attention costs the square of the rows, and the projections are slow with few.
_FEWEST_ROWS, _USUAL_ROWS = 32, 256

Texts = Sequence[Sequence[int]]
Take = Callable[[int, np.ndarray], None]  # a text's index, and its tokens' states


class Encoder:
    """For one thread at a time."""

    def __init__(self, files: EncoderFiles, device: str, properties: Properties) -> None:
        self._files, self._device, self._properties = files, device, properties
        try:
            self._model = for_packed_texts(_read(files))
        except RuntimeError as error:
            raise UnsupportedModel(
                f"{files.name} cannot be brought to fixed shapes: {cause_of(error)}"
            ) from error
        self._queues: dict[tuple[int, bool], ov.AsyncInferQueue] = {}

    def run(self, texts: Texts, take: Take) -> None:
        """``take`` is called on other threads, and in any order."""

        def finish(request: ov.InferRequest, indices: list[int]) -> None:
            states, start = request.get_output_tensor().data[0], 0
            for index in indices:
                stop = start + len(texts[index])
                take(index, states[start:stop])
                start = stop

        calls, used = pack(list(map(len, texts))), []
        with explaining(f"The {self._device} cannot run {self._files.name}"):
            try:
                for rows, indices in calls:
                    if (queue := self._queue(rows, len(calls) > 1)) not in used:
                        queue.set_callback(finish)
                        used.append(queue)
                    queue.start_async(inputs_for([texts[i] for i in indices], rows), indices)
            finally:
                for queue in used:
                    queue.wait_all()

    def _queue(self, rows: int, is_one_of_many: bool) -> ov.AsyncInferQueue:
        """On the CPU, a single call gets every core, and many get a core each."""
        key = rows, (side_by_side := is_one_of_many and self._device == "CPU")
        if key not in self._queues:
            hint = {"PERFORMANCE_HINT": "THROUGHPUT"} if side_by_side else {}
            model, properties = pinned(self._model, rows), {**hint, **self._properties}
            compiled = CORE.compile_model(model, self._device, properties)
            self._queues[key] = ov.AsyncInferQueue(compiled)
        return self._queues[key]


def pack(lengths: Sequence[int]) -> list[tuple[int, list[int]]]:
    """The rows of each call and the indices of its texts, packed by best fit, longest first."""
    least = min(max(_power_of_two(sum(lengths)), _FEWEST_ROWS), _USUAL_ROWS)
    calls: list[tuple[int, list[int]]] = []
    free: list[tuple[int, int]] = []  # the spare rows of a call, and its number
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        length = lengths[index]
        if (place := bisect_left(free, (length, 0))) < len(free):
            spare, number = free.pop(place)
        else:
            spare, number = max(least, _power_of_two(length)), len(calls)
            calls.append((spare, []))
        calls[number][1].append(index)
        if spare > length:
            insort(free, (spare - length, number))
    return calls


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def states_as_exported(files: EncoderFiles, texts: Texts) -> list[np.ndarray]:
    """Each text alone through the unchanged graph, in f32."""
    exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    found = []
    for ids in texts:
        model, tokens = _read(files), np.array([ids])
        given = {port.any_name: 0 * tokens for port in model.inputs}
        given |= {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
        with explaining(f"The CPU cannot run {files.name}"):
            model.reshape(dict.fromkeys(given, tokens.shape))
            found.append(CORE.compile_model(model, "CPU", exact)(given)[0][0])
    return found


def _read(files: EncoderFiles) -> ov.Model:
    try:
        return CORE.read_model(files.graph)
    except RuntimeError as error:
        raise ModelUnavailable(
            f"{files.graph} is not a whole OpenVINO IR ({cause_of(error)}). Get the model again."
        ) from error
