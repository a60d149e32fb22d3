"""The graphs of RETRO's encoder and chunked cross-attention (Borgeaud et al., 2021).

``tuning/retro_network.py`` is the form that is fitted, and names the tensors.
"""

from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.errors import UnsupportedModel
from pipeline.graph.spec import RetroShape
from pipeline.ir.nodes import (
    behind,
    consumers,
    floats,
    model_of,
    parameter,
    reshape,
    result,
)

ENCODER_LAYERS, MLP_RATIO, EPSILON = 2, 4, 1e-5
EMBEDDED, STATES = "retro.embedded", "retro.states"
MASK, HAS_NEIGHBOURS = "retro.mask", "retro.has_neighbours"
MOST_SEQUENCES = 4  # in a call with inline cross-attention

# For each head of the encoder: its preferred distance back, and the penalty per token away from it.
_HEAD_BIASES = ((1, 4.0), (2, 4.0), (3, 1.0), (0, 0.1))

Tensors = dict[str, np.ndarray]


def context_name(index: int, role: str) -> str:
    """The keys or values for a cross-attention, ``[1, heads, slots, head_size]``."""
    return f"retro.{index}.{role}"


def context_names(shape: RetroShape) -> list[str]:
    return [context_name(n, role) for n in range(len(shape.layers)) for role in ("key", "value")]


def inline_chunks(shape: RetroShape, rows: int) -> int:
    """The most chunks whose neighbours the tokens of one call attend to."""
    return min(rows, rows // shape.chunk + 2 * MOST_SEQUENCES)


def distance_bias(shape: RetroShape) -> np.ndarray:
    """The encoder's attention bias, ``[heads, retrieved, retrieved]``.

    It points the heads at the preceding tokens from the start, without any training.
    """
    distances = np.subtract.outer(*[np.arange(shape.retrieved)] * 2)
    heads = (_HEAD_BIASES[head % len(_HEAD_BIASES)] for head in range(shape.heads))
    return np.array([-slope * np.abs(distances - back) for back, slope in heads], np.float32)


def tensor_shapes(shape: RetroShape) -> dict[str, tuple[int, ...]]:
    size, width = shape.hidden_size, shape.width
    layers: dict[str, tuple[int, ...]] = {"encoder.0.cross_norm": (width,)}

    def attention(name: str, queried: int, source: int) -> None:
        layers.update({f"{name}.query": (width, queried), f"{name}.output": (queried, width)})
        layers.update({f"{name}.key": (width, source), f"{name}.value": (width, source)})

    attention("encoder.0.cross", width, size)
    for name in (f"encoder.{n}" for n in range(ENCODER_LAYERS)):
        attention(f"{name}.attention", width, width)
        layers |= {f"{name}.attention_norm": (width,), f"{name}.mlp_norm": (width,)}
        layers |= {
            f"{name}.up": (MLP_RATIO * width, width),
            f"{name}.down": (width, MLP_RATIO * width),
        }
    found = {"embeddings": (shape.vocabulary + 1, width), "positions": (shape.retrieved, width)}
    gates = {}
    for name in (f"decoder.{n}" for n in range(len(shape.layers))):
        attention(f"{name}.attention", size, width)
        layers[f"{name}.norm"] = gates[f"{name}.gate"] = (size,)
    weights = {f"{name}.weight": each for name, each in layers.items()}
    return {
        **found,
        **gates,
        **weights,
        **{f"{name}.bias": each[:1] for name, each in layers.items()},
    }


class Builder:
    """Builds the graphs from fitted tensors. Activations are ``[batch, rows, width]``."""

    def __init__(self, shape: RetroShape, tensors: Tensors) -> None:
        self._shape, self._tensors = shape, tensors

    def encoder(self) -> ov.Model:
        """From the neighbours' embeddings and the chunk's states, to all keys and values."""
        shape = self._shape
        given = parameter(EMBEDDED, [shape.neighbours, shape.retrieved, shape.width], "f4")
        states = parameter(STATES, [1, shape.chunk, shape.hidden_size], "f4")
        hidden = ops.add(given, self._constant("positions"))
        for number, name in enumerate(f"encoder.{n}" for n in range(ENCODER_LAYERS)):
            normed = self._normed(f"{name}.attention_norm", hidden)
            own = self._keys_and_values(f"{name}.attention", normed, shape.neighbours)
            bias = floats(distance_bias(shape))
            hidden = ops.add(hidden, self._attend(f"{name}.attention", normed, *own, bias))
            if number == 0:
                chunk = self._keys_and_values(
                    f"{name}.cross", self._affine("decoder.0.norm", states)
                )
                normed = reshape(self._normed(f"{name}.cross_norm", hidden), 1, -1, shape.width)
                crossed = self._attend(f"{name}.cross", normed, *chunk)
                hidden = ops.add(hidden, reshape(crossed, *hidden.shape))
            inner = self._linear(f"{name}.up", self._normed(f"{name}.mlp_norm", hidden))
            hidden = ops.add(hidden, self._linear(f"{name}.down", ops.gelu(inner, "erf")))
        names = (f"decoder.{n}.attention" for n in range(len(shape.layers)))
        outputs = [each for name in names for each in self._keys_and_values(name, hidden)]
        return model_of(list(map(result, context_names(shape), outputs, strict=True)), "encoder")

    def cross_attention(self, index: int, rows: int) -> ov.Model:
        """For a call-out: what to add to some tokens that read the same neighbours."""
        states = parameter(STATES, [1, rows, self._shape.hidden_size], "f4")
        return model_of([result("added", self._added(index, states, self._shape.slots))], "retro")

    def insert(self, sums: Sequence[ov.Node | None]) -> ov.Node:
        """Adds cross-attention to a body with inline attention, after each layer's ``sums`` node.

        Returns the output with the standardised states at the first cross-attention, which the
        encoder reads.
        """
        mask = parameter(MASK, [1, 1, -1, -1], "f4")
        has_neighbours, outputs = parameter(HAS_NEIGHBOURS, [1, -1, 1], "f4"), []
        for index, layer in enumerate(self._shape.layers):
            if (stream := sums[layer - 1]) is None:
                raise cannot_insert()
            readers = stream.output(0).get_target_inputs()
            outputs.append(states := _standardised(stream))
            added = ops.multiply(self._added(index, states, -1, mask), has_neighbours)
            total = ops.add(stream, added)
            for reader in readers:
                reader.replace_source_output(total.output(0))
        return result(STATES, outputs[0])

    def _added(
        self, index: int, states: ov.Node, slots: int, mask: ov.Node | None = None
    ) -> ov.Node:
        shape, name = self._shape, f"decoder.{index}"
        size = [1, shape.heads, slots, shape.head_size]
        keys, values = (
            parameter(context_name(index, role), size, "f4") for role in ("key", "value")
        )
        normed = self._affine(f"{name}.norm", states)
        attended = self._attend(f"{name}.attention", normed, keys, values, mask)
        return ops.multiply(attended, self._constant(f"{name}.gate"))

    def _attend(
        self, name: str, rows: ov.Node, keys: ov.Node, values: ov.Node, bias: ov.Node | None = None
    ) -> ov.Node:
        batch = keys.get_output_partial_shape(0)[0].get_length()
        query = self._by_head(self._linear(f"{name}.query", rows), batch)
        scores = ops.matmul(
            ops.multiply(query, floats(self._shape.head_size**-0.5)), keys, False, True
        )
        weights = ops.softmax(ops.add(scores, bias) if bias else scores, 3)
        mixed = ops.transpose(ops.matmul(weights, values, False, False), [0, 2, 1, 3])
        return self._linear(f"{name}.output", reshape(mixed, batch, -1, self._shape.width))

    def _keys_and_values(self, name: str, rows: ov.Node, batch: int = 1) -> tuple[ov.Node, ov.Node]:
        key, value = (self._linear(f"{name}.{role}", rows) for role in ("key", "value"))
        return self._by_head(key, batch), self._by_head(value, batch)

    def _by_head(self, rows: ov.Node, batch: int) -> ov.Node:
        split = reshape(rows, batch, -1, self._shape.heads, self._shape.head_size)
        return ops.transpose(split, [0, 2, 1, 3])

    def _linear(self, name: str, rows: ov.Node) -> ov.Node:
        product = ops.matmul(rows, self._constant(f"{name}.weight"), False, True)
        return ops.add(product, self._constant(f"{name}.bias"))

    def _normed(self, name: str, rows: ov.Node) -> ov.Node:
        return self._affine(name, _standardised(rows))

    def _affine(self, name: str, rows: ov.Node) -> ov.Node:
        scaled = ops.multiply(rows, self._constant(f"{name}.weight"))
        return ops.add(scaled, self._constant(f"{name}.bias"))

    def _constant(self, name: str) -> ov.Node:
        return floats(self._tensors[name])


def sum_name(layer: int) -> str:
    """Names the node at which a layer, counted from 1, adds its attention to the residual."""
    return f"attended.{layer}"


def attention_sum(mixed: ov.Node) -> ov.Node | None:
    """The residual Add after attention, if only the output projection lies between them."""
    node = mixed
    while len(readers := [n for n in consumers(node) if n.get_type_name() != "ShapeOf"]) == 1:
        node = readers[0]
        if node.get_type_name() == "Add":
            operands = (behind(value.get_node(), "Convert") for value in node.input_values())
            if all(operand.get_type_name() != "Constant" for operand in operands):
                return node
        elif node.get_type_name() not in ("Reshape", "Transpose", "MatMul"):
            break
    return None


def cannot_insert() -> UnsupportedModel:
    return UnsupportedModel("The model's layers have no place for cross-attention.")


def _standardised(rows: ov.Node) -> ov.Node:
    return ops.mvn(rows, np.array([-1]), True, EPSILON, "inside_sqrt")
