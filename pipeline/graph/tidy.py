"""Takes out nodes that change nothing. The CPU plugin's compile time follows their number."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.ir.nodes import of_type, redirect, source

_SMALL_BYTES = 64


def tidy(model: ov.Model) -> None:
    """Merges transposes, and deduplicates small constants."""
    merge_transposes(model)
    constants: dict[object, ov.Node] = {}
    for node in of_type(model.get_ordered_ops(), "Constant"):
        if node.get_byte_size() <= _SMALL_BYTES:
            key = node.get_element_type().get_type_name(), *node.shape, node.get_data().tobytes()
            if constants.setdefault(key, node) is not node:
                redirect(node, constants[key])


def merge_transposes(model: ov.Model) -> None:
    """Merges or cancels consecutive transposes. They would hide attention from the NPU plugin."""
    for node in of_type(model.get_ordered_ops(), "Transpose"):
        if (first := source(node)).get_type_name() == "Transpose":
            orders = [source(transpose, 1) for transpose in (first, node)]
            if len(of_type(orders, "Constant")) == 2 and all(len(o.get_data()) for o in orders):
                both, value = orders[0].get_data()[orders[1].get_data()], first.input_value(0)
                if np.array_equal(both, np.arange(len(both))):
                    node.output(0).replace(value)
                else:
                    node.set_arguments([value, ops.constant(both).output(0)])
