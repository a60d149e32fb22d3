"""Runs a graph one operation at a time, rounding each result to fp16 as the NPU would.

Sums inside one operation, such as a MatMul, stay in f32. It stands in for a ``Compiler``.
"""

from collections import defaultdict
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import openvino as ov

from pipeline.config import Config
from pipeline.core import CORE
from pipeline.device.inline import InlineExecutor
from pipeline.device.memory import Memory
from pipeline.device.npu import Npu, npu_profile
from pipeline.device.routing import Router
from pipeline.device.shapes import choose_shapes
from pipeline.engine.loop import Engine
from pipeline.graph.static import Graphs
from pipeline.store import Store
from tests.npu.helpers import files_of

PROFILE = npu_profile(Npu(), {"NPUW_DEVICES": "CPU"})


def emulated(model, *, rounding=True, store=None, **arguments):
    """An engine on the emulator, and the largest value of each of its operations so far."""
    config, largest = Config(model, **arguments), defaultdict(float)  # by node
    graphs = Graphs.of(files_of(model, PROFILE), PROFILE.form, config.kv, store or Store())

    def load(shape):
        graph = CORE.read_model(graphs.graph(shape.part))
        return _Request(graphs.pin(graph, shape), rounding, largest)

    shapes = choose_shapes(graphs, PROFILE, config, Memory.now())
    return Engine(Router(InlineExecutor(graphs, PROFILE, shapes, load)), 0, None), largest


@contextmanager
def unprotected():
    """Gives a store whose graphs have the NPU's form, but none of its protection for fp16."""
    with (
        TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        patch("pipeline.graph.rewrite.keep_in_range"),
        patch("pipeline.graph.rewrite.take_rope_tables_from_host", return_value=()),
    ):
        yield Store(folder)


class _Request:
    def __init__(self, model, rounding, largest):
        self._model, self._rounding, self._largest = model, rounding, largest
        self.inputs = model.inputs
        self._tensors = {
            name: ov.Tensor(port.get_element_type(), port.shape)
            for port in (*model.inputs, *model.outputs)
            for name in port.get_names()
        }
        self._values = {}
        self._steps = []
        fixed = set()
        for node in model.get_ordered_ops():
            sources = {value.get_node().get_name() for value in node.input_values()}
            if node.get_type_name() != "Parameter" and sources <= fixed:
                fixed.add(node.get_name())
                self._compute(node)
            else:
                self._steps.append(node)
        needed = {value for node in self._steps for value in node.input_values()}
        self._values = {port: value for port, value in self._values.items() if port in needed}

    def create_infer_request(self):
        return self

    def get_tensor(self, name):
        return self._tensors[name]

    def set_tensor(self, name, tensor):
        self._tensors[name] = tensor

    def wait(self):
        pass

    def start_async(self):
        self.infer()

    def infer(self, **_):
        constants = dict(self._values)
        for node in self._steps:
            for value in self._compute(node):
                if value.element_type.is_real():
                    size = float(np.nan_to_num(np.abs(value.data).max(), nan=np.inf, posinf=np.inf))
                    self._largest[node] = max(self._largest[node], size)
        for port in self._model.outputs:
            for name in port.get_names():
                self._tensors[name].data[...] = self._values[port].data
        self._values = constants

    def _compute(self, node):
        kind, inputs = node.get_type_name(), [self._values[v] for v in node.input_values()]
        if kind == "Parameter":
            outputs = [ov.Tensor(self._tensors[node.output(0).any_name].data.copy())]
        elif kind == "MatMul":  # OpenVINO's reference code takes minutes for a real model
            flips = (node.get_transpose_a(), node.get_transpose_b())
            a, b = (
                t.data.swapaxes(-1, -2) if f else t.data for t, f in zip(inputs, flips, strict=True)
            )
            with np.errstate(invalid="ignore"):
                outputs = [ov.Tensor(np.ascontiguousarray(a @ b))]
        else:
            outputs = [ov.Tensor(port.get_element_type(), port.shape) for port in node.outputs()]
            assert node.evaluate(outputs, inputs), f"cannot emulate {kind}"
        for port, value in zip(node.outputs(), outputs, strict=True):
            if self._rounding and value.element_type == ov.Type.f32:
                with np.errstate(over="ignore"):
                    value.data[...] = value.data.astype(np.float16)
            self._values[port] = value
        return outputs
