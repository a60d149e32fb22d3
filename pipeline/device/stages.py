"""Compiles runs of segments for the CPU, each with a call-out where a mixer goes."""

import math
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.config import Properties
from pipeline.core import CORE
from pipeline.graph.retro import cannot_insert, sum_name
from pipeline.graph.segments import ENABLED, pin_rows, port_name_parts, side_by_side
from pipeline.graph.spec import LENGTH, POSITIONS, TOKENS, call_out_names, mixed_name, tap_name
from pipeline.graph.static import Graphs, segment_name
from pipeline.ir.mapped import MappedFile
from pipeline.ir.nodes import model_of, reshape, result

# Takes a segment's index, the inputs of the call-out after it, and that call-out's output.
# RETRO's cross-attentions have the indices -1, -2 and so on.
Attend = Callable[[int, Sequence[ov.Tensor], ov.Tensor], None]

_infer = ov._pyopenvino.InferRequest.infer  # without the wrapper, which looks into every input


def infer(request: ov.InferRequest, inputs: dict[int, ov.Tensor] | dict[str, ov.Tensor]) -> None:
    """Runs on this thread, so that a call-out needs no other to wake up."""
    _infer(request, inputs, True, False)


class Buffers:
    """An array ``[rows, ...]`` for each named input and output. Stages pass values on in them."""

    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        self.arrays = {name: np.zeros(most_rows, np.int32) for name in (TOKENS, POSITIONS, LENGTH)}

    def view(self, name: str, shape: Sequence[int], rows: int, dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape)
        if (array := self.arrays.get(name)) is None:  # two stages may get here at once
            array = self.arrays.setdefault(name, np.zeros((self._most_rows, size // rows), dtype))
        return array.reshape(-1)[:size].reshape(shape)


class CallOut(ov.Op):
    """A mixer, as an operation that the plugin hands back to Python."""

    def __init__(
        self, inputs: list[ov.Output], segment: int, width: int, stage: weakref.ref[Stage]
    ) -> None:
        self._segment, self._width, self._stage = segment, width, stage
        super().__init__(self, inputs)
        self._owner.call_outs.append(self)

    @property
    def _owner(self) -> Stage:
        stage = self._stage()
        assert stage is not None
        return stage

    def validate_and_infer_types(self) -> None:
        rows = self.get_input_partial_shape(0)[2]
        self.set_output_type(0, ov.Type.f32, ov.PartialShape([1, rows, self._width]))

    def clone_with_new_inputs(self, inputs: list[ov.Output]) -> CallOut:
        return CallOut(list(inputs), self._segment, self._width, self._stage)

    def has_evaluate(self) -> bool:
        return True

    def evaluate(self, outputs: Sequence[ov.Tensor], inputs: Sequence[ov.Tensor]) -> bool:
        self._owner.attend(self._segment, inputs, outputs[0])
        return True


class Stage:
    """One compiled model: some segments, at several row counts, with one copy of their weights."""

    def __init__(self, graphs: Graphs, weights: MappedFile) -> None:
        """``weights`` is the IR's own file, to which the stored graphs refer."""
        self._graphs = graphs
        self._files = [weights]
        self.attend: Attend
        self.call_outs: list[CallOut] = []
        # A Python operation refers to itself, so it is never freed, nor is the graph above it.
        weakref.finalize(self, _detach, self.call_outs).atexit = False

    def read(self, part: str) -> ov.Model:
        self._graphs.check_present()
        self._files.append(MappedFile(self._graphs.weights(part)))
        model = self._files[-1].read_model(self._graphs.graph(part))
        self._files[0].resolve(model)
        return model

    def join(self, indices: range, taps: Sequence[int], crossing: Sequence[int]) -> ov.Model:
        """These segments, each followed by its mixer. ``crossing`` layers have cross-attention."""
        values: dict[str, ov.Output] = {}
        tapped = []
        segments = [self.read(segment_name(index)) for index in indices]
        given: dict[str, ov.Node] = {}
        for index, segment in zip(indices, segments, strict=True):
            mixer = self._graphs.geometry.mixers[index]
            names = call_out_names(index, mixer)
            residual = _residual(segment, names) if index in taps else None
            if index in crossing:
                self._add_cross_attention(segment, index, ~crossing.index(index))
            for node in segment.get_parameters():
                name = node.get_friendly_name()
                if name in values or given.setdefault(name, node) is not node:
                    node.output(0).replace(values.get(name) or given[name].output(0))
            made = {node.get_friendly_name(): node.input_value(0) for node in segment.get_results()}
            values |= made
            if residual:
                name, width = residual
                missing = np.array([0, 0, self._graphs.geometry.hidden_size - width])
                padded = ops.pad(made[name], 0 * missing, missing, "constant")
                tapped.append(result(tap_name(index), padded))
            inputs, width = list(map(values.pop, names)), self._graphs.geometry.mixed_width(mixer)
            values[mixed_name(index)] = CallOut(inputs, index, width, weakref.ref(self)).output(0)
        needed = {name for names in self._graphs.segment_inputs[indices.stop :] for name in names}
        passed_on = [result(name, values[name]) for name in values if name in needed]
        return model_of([*passed_on, *tapped], "stage")

    def compile(
        self, model: ov.Model, row_counts: Sequence[int], properties: Properties, buffers: Buffers
    ) -> None:
        # The plugin's disk cache cannot hold a call-out, and a queue for all models would deadlock.
        properties = {**properties, "CACHE_DIR": "", "EXCLUSIVE_ASYNC_REQUESTS": False}
        model = side_by_side(model, row_counts)
        originals = list(self.call_outs)
        self.compiled = CORE.compile_model(model, "CPU", properties)
        _detach(originals)  # the plugin has made its own copies
        for file in self._files:
            file.release_pages()
        self._request = self.compiled.create_infer_request()
        self._enabled: dict[int, np.ndarray] = {}
        for port in (*self.compiled.inputs, *self.compiled.outputs):
            name, rows = port_name_parts(port.get_node().get_friendly_name())
            if name == ENABLED:
                self._enabled[rows] = self._request.get_tensor(port).data
            else:
                array = buffers.view(name, list(port.shape), rows, port.element_type.to_dtype())
                self._request.set_tensor(port, ov.Tensor(array, shared_memory=True))

    def _add_cross_attention(self, segment: ov.Model, layer: int, index: int) -> None:
        stream = next((n for n in segment.get_ops() if n.friendly_name == sum_name(layer)), None)
        if stream is None:
            raise cannot_insert()
        readers, size = stream.output(0).get_target_inputs(), self._graphs.geometry.hidden_size
        given = reshape(stream, 1, 1, -1, size).output(0)
        total = ops.add(stream, CallOut([given], index, size, weakref.ref(self)).output(0))
        for reader in readers:
            reader.replace_source_output(total.output(0))

    def run(self, rows: int) -> None:
        for count, switch in self._enabled.items():
            switch[0] = count == rows
        infer(self._request, {})


def _residual(segment: ov.Model, called_out: list[str]) -> tuple[str, int]:
    """The name and width of the widest value that goes round the segment's mixer."""
    results = pin_rows(segment.clone(), 1).get_results()
    carried = (node for node in results if node.friendly_name not in called_out)
    width, name = max((node.shape[2], node.friendly_name) for node in carried)
    return name, width


def _detach(call_outs: list[CallOut]) -> None:
    for call_out in call_outs:
        call_out.set_arguments([])
