"""Takes out nodes that change nothing. The CPU plugin's compile time follows their number."""

import numpy as np
import openvino as ov

from pipeline.ir.nodes import redirect, source

_SMALL_BYTES = 64


def tidy(model: ov.Model) -> None:
    """Cancels transposes that undo each other, and lets small constants that are equal be one."""
    constants: dict[object, ov.Node] = {}
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        if kind == "Constant" and node.get_byte_size() <= _SMALL_BYTES:
            key = node.get_element_type().get_type_name(), *node.shape, node.get_data().tobytes()
            if constants.setdefault(key, node) is not node:
                redirect(node, constants[key])
        elif kind == "Transpose" and (first := source(node)).get_type_name() == "Transpose":
            orders = [source(transpose, 1) for transpose in (first, node)]
            if all(order.get_type_name() == "Constant" for order in orders):
                both = orders[0].get_data()[orders[1].get_data()]
                if len(both) and np.array_equal(both, np.arange(len(both))):
                    node.output(0).replace(first.input_value(0))
