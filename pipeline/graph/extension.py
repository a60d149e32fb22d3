"""Takes a RoPE model beyond its trained length, and changes no bit within that length.

Dynamic NTK scaling raises RoPE's base, so that the slow channels turn no further than they did in
training. It goes in one step at each doubling, because each step means computing the cache again.
Log-n scaling sharpens a query as its attention spreads over more tokens. Neither is needed in a
layer with a sliding window.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.errors import InvalidInput
from pipeline.graph.normalise import Attention
from pipeline.graph.rope_tables import frequencies, sines_and_cosines
from pipeline.ir.nodes import floats, reshape, upstream

_DOUBLINGS = 3


class Extension:
    def __init__(self, attentions: list[Attention], trained: int, declared: int) -> None:
        if trained < declared:
            raise InvalidInput(
                f"extend_context cannot go past {trained:,} tokens, where this model's attention "
                "changes in a way that its IR lacks."
            )
        if not any(map(_rope_of, attentions)):
            raise InvalidInput("extend_context needs a model whose attention uses RoPE.")
        self._attentions = [each for each in attentions if not each.layer.sliding_window]
        doublings = 2 ** np.arange(_DOUBLINGS + 1)
        # The stretches are 1, 3, 7 and 15 for 1, 2, 4 and 8 times the length. With less, the middle
        # frequencies would reach angles beyond those seen in training.
        self._trained, self._stretches = trained, 2 * doublings - 1
        *switches, self.max_positions = (trained * doublings).tolist()
        self.switches = tuple(switches) if self._attentions else ()

    def scale_base(self, length: ov.Node) -> None:
        """Dynamic NTK scaling: lowers RoPE's frequencies each time ``length`` passes a switch."""
        passed = ops.greater(length, np.array(self.switches, np.int32))
        step = ops.reduce_sum(ops.convert(passed, "i32"), np.int32(0))
        functions = {node.get_name(): node for each in self._attentions for node in _rope_of(each)}
        for function in functions.values():
            found = np.array(frequencies(function, self._trained, self._trained))
            # A new base leaves the fastest frequency, and divides the slowest by the stretch.
            distinct = np.unique(found[found > 0])
            slowness = 1 - np.searchsorted(distinct, found) / max(len(distinct) - 1, 1)
            factors = ops.gather(floats(self._stretches[:, None] ** -slowness), step, np.int32(0))
            angles = ops.multiply(function.input_value(0), factors)
            function.input(0).replace_source_output(angles.output(0))

    def scale_queries(self, positions: ov.Node) -> None:
        """Log-n scaling: multiplies each query by ``max(log(position + 1) / log(trained), 1)``."""
        # From a table, since a kernel's logarithm may depend on the number of rows.
        counts = np.arange(1, self.max_positions + 1)
        table = floats(np.maximum(np.log(counts) / np.log(self._trained), 1))
        factors = reshape(ops.gather(table, positions, np.int32(0)), -1, 1)
        for attention in self._attentions:
            query, layer = attention.node.input(0), attention.layer
            rows = reshape(query.get_source_output(), -1, layer.heads * layer.key_size)
            query.replace_source_output(ops.multiply(rows, factors).output(0))


def _rope_of(attention: Attention) -> list[ov.Node]:
    """The sines and cosines between the query's projection and its attention."""

    def is_projection(node: ov.Node) -> bool:
        return node.get_type_name() in ("MatMul", "Sin", "Cos", "ShapeOf")

    return sines_and_cosines(upstream([attention.node.input_value(0).get_node()], is_projection))
