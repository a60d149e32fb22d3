"""Small helpers for reading and editing OpenVINO graphs."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.errors import UnsupportedModel


def floats(value: Any) -> ov.Node:
    return ops.constant(np.asarray(value, np.float32))


def reshape(value: ov.Node | ov.Output, *shape: int) -> ov.Node:
    return ops.reshape(value, np.array(shape, np.int64), special_zero=False)


def parameter(name: str, shape: Iterable[int], dtype: Any) -> ov.Node:
    node = ops.parameter(list(shape), np.dtype(dtype), name=name)
    node.output(0).set_names({name})
    return node


def result(name: str, value: ov.Node | ov.Output) -> ov.Node:
    node = ops.result(value, name=name)
    node.output(0).set_names({name})
    return node


def source(node: ov.Node, index: int = 0) -> ov.Node:
    return node.input_value(index).get_node()


def behind(node: ov.Node, *type_names: str) -> ov.Node:
    """The first node of another type, going back along first inputs."""
    while node.get_type_name() in type_names:
        node = source(node)
    return node


def consumers(node: ov.Node) -> list[ov.Node]:
    return [port.get_node() for output in node.outputs() for port in output.get_target_inputs()]


def redirect(old: ov.Node, new: ov.Node) -> None:
    """Makes every consumer of ``old``, but ``new`` itself, read ``new``."""
    for port in old.output(0).get_target_inputs():
        if port.get_node().get_name() != new.get_name():
            port.replace_source_output(new.output(0))


def upstream(
    start: Iterable[ov.Node], stop: Callable[[ov.Node], bool] = lambda _: False
) -> Iterator[ov.Node]:
    """``start`` and its ancestors. A node for which ``stop`` holds is yielded, but not passed."""
    pending, seen = list(start), set()
    while pending:
        node = pending.pop()
        if node.get_name() not in seen:
            seen.add(node.get_name())
            yield node
            if not stop(node):
                pending += [value.get_node() for value in node.input_values()]


def of_type(nodes: Iterable[ov.Node], *type_names: str) -> list[ov.Node]:
    return [node for node in nodes if node.get_type_name() in type_names]


def constant_value(value: ov.Output) -> np.ndarray | None:
    """The value of an expression that no input affects, else None."""
    node = value.get_node()
    if node.get_type_name() == "Constant":
        return node.get_data()
    if any(part.get_type_name() == "Parameter" for part in upstream([node])):
        return None
    return evaluate(ov.Model([value], []), {})[0]


def evaluate(model: ov.Model, inputs: dict[str, Any]) -> list[np.ndarray]:
    """Runs a small model without compiling it."""
    tensors = []
    for port in model.inputs:
        (name,) = port.get_names() & inputs.keys()
        tensors.append(ov.Tensor(np.array(inputs[name], port.get_element_type().to_dtype())))
    outputs = [ov.Tensor(port.get_element_type(), [0]) for port in model.outputs]
    model.evaluate(outputs, tensors)
    return [output.data.copy() for output in outputs]


def model_of(results: list[ov.Node], name: str) -> ov.Model:
    """A model with whichever parameters its results need."""
    parameters = of_type(upstream(results), "Parameter")
    return ov.Model(results, sorted(parameters, key=ov.Node.get_friendly_name), name)


def check_fixed(model: ov.Model) -> None:
    for node in model.get_ordered_ops() if model.is_dynamic() else ():
        if any(output.get_partial_shape().is_dynamic for output in node.outputs()):
            raise UnsupportedModel(
                f"The model leaves a dimension open, at {node.get_type_name()} "
                f"'{node.get_friendly_name()}'."
            )
