"""The graph of a draft head: one decoder layer over a model's hidden states, as in EAGLE-3."""

from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.graph.attention import AttentionBuilder
from pipeline.graph.spec import (
    HIDDEN,
    LOGITS,
    POSITIONS,
    GraphForm,
    Layer,
    Mixer,
    cache_tensors,
    mask_name,
)
from pipeline.ir.nodes import check_fixed, floats, model_of, parameter, reshape, result
from pipeline.ir.weights import decompressed

EMBEDDINGS, FEATURES, EARLIER, LAST = "embeddings", "features", "earlier", "last"
MATRICES = ("mix", "embed", "query", "key", "value", "attended", "gate", "up", "down", "output")
NORMS = ("embedding_norm", "hidden_norm", "mlp_norm", "final_norm")
ROWS = 4  # of a call. A step seldom accepts more tokens, and 4 rows cost about as much as 1.
FORM = GraphForm(
    call_out=False,
    transposed_values=True,
    half_precision=False,
    masked_score=-1e30,
    groups_as_rows=True,
)

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class HeadShape:
    # Of the model that it drafts for.
    hidden_size: int
    layers: int
    vocabulary: int
    taps: tuple[int, ...]
    # Its own.
    heads: int
    kv_heads: int
    head_size: int
    window: int
    epsilon: float
    # False for a head from ``static-llm tune``. That uses the model's output layer as both its
    # embeddings and its own output layer, standardises the features, and adds the embedding to
    # them, so that it needs less training text.
    is_eagle3: bool = False

    def __post_init__(self) -> None:
        sizes = (self.hidden_size, self.heads, self.kv_heads, self.head_size, self.window)
        if not (
            all(type(size) is int and 0 < size <= 2**16 for size in sizes)
            and all(type(tap) is int and 0 <= tap <= self.layers for tap in self.taps)
            and self.heads % self.kv_heads == self.head_size % 2 == 0
        ):
            raise ValueError(f"{self} is not the shape of a head.")

    @property
    def layer(self) -> Layer:
        size = self.head_size
        return Layer(self.heads, self.kv_heads, size, size, self.window, size**-0.5)


def tensor_shapes(shape: HeadShape, tensors: Tensors) -> dict[str, tuple[int, ...]]:
    """The expected shape of each tensor, for the MLP width and vocabulary that ``tensors`` have."""
    size, inner, tokens = shape.hidden_size, len(tensors["up"]), len(tensors["token_ids"])
    features, queries = len(shape.taps) * size, shape.heads * shape.head_size
    keys = shape.kv_heads * shape.head_size
    matrices = {"mix": (size, features), "query": (queries, 2 * size), "attended": (size, queries)}
    matrices |= {"key": (keys, 2 * size), "value": (keys, 2 * size)}
    matrices |= {"gate": (inner, size), "up": (inner, size), "down": (size, inner)}
    others: dict[str, tuple[int, ...]] = dict.fromkeys(NORMS, (size,))
    others |= {"token_ids": (tokens,), "frequencies": (shape.head_size // 2,)}
    if shape.is_eagle3:
        matrices["output"] = tokens, size
    else:
        matrices["embed"] = size, size
        others |= {"feature_mean": (features,), "feature_scale": (features,), "bias": (tokens,)}
        others["signature"] = len(tensors["signature"]), size
    scales = {f"{name}.scale": (outputs, 1) for name, (outputs, _) in matrices.items()}
    return {**matrices, **scales, **others}


def head_model(shape: HeadShape, tensors: Tensors) -> ov.Model:
    """Row ``n`` takes a token's embedding, and the features of the token before it.

    A drafted token has no features. Its row is given ``EARLIER``, the head's own last ``HIDDEN``,
    and its features are zero. Both outputs are for the row ``LAST``.
    """
    size, layer = shape.hidden_size, shape.layer

    def given(name: str, width: int) -> ov.Node:
        return parameter(name, [1, ROWS, width], np.float32)

    def vector(name: str) -> ov.Node:
        return floats(tensors[name])

    def project(name: str, value: ov.Node) -> ov.Node:
        stored = ov.op.Constant(tensors[name], shared_memory=True)
        return ops.matmul(value, decompressed(stored, vector(f"{name}.scale"), None), False, True)

    def normed(name: str, value: ov.Node) -> ov.Node:
        square = ops.reduce_mean(ops.power(value, floats(2)), np.array([-1]), True)
        root = ops.sqrt(ops.add(square, floats(shape.epsilon)))
        return ops.multiply(ops.multiply(value, ops.power(root, floats(-1))), vector(name))

    positions = reshape(parameter(POSITIONS, [ROWS], np.float32), 1, ROWS, 1, 1)
    angles = ops.multiply(positions, floats(np.tile(tensors["frequencies"], 2)))
    cosine = ops.cos(angles)
    sine = ops.multiply(ops.sin(angles), floats(np.repeat([-1, 1], shape.head_size // 2)))

    def rotated(flat: ov.Node) -> ov.Node:
        by_head = reshape(flat, 1, ROWS, -1, shape.head_size)
        swapped = ops.concat(ops.split(by_head, np.int32(3), 2).outputs()[::-1], 3)
        turned = ops.add(ops.multiply(by_head, cosine), ops.multiply(swapped, sine))
        return reshape(turned, 1, ROWS, -1)

    embeddings = normed("embedding_norm", given(EMBEDDINGS, size))
    hidden = ops.add(project("mix", given(FEATURES, len(shape.taps) * size)), given(EARLIER, size))
    if not shape.is_eagle3:
        hidden = ops.add(hidden, project("embed", embeddings))
    both = ops.concat([embeddings, normed("hidden_norm", hidden)], 2)
    query, key, value = (project(name, both) for name in ("query", "key", "value"))
    builder = AttentionBuilder(FORM, "fp16")
    inputs = [node.output(0) for node in (rotated(query), rotated(key), value)]
    attended, new_rows = builder.build(0, Mixer(0), layer, inputs)
    hidden = ops.add(hidden, project("attended", reshape(attended, 1, ROWS, -1)))

    last = ops.gather(hidden, parameter(LAST, [1], np.int32), np.int32(1))
    inner = normed("mlp_norm", last)
    gated = ops.multiply(ops.swish(project("gate", inner)), project("up", inner))
    last = ops.add(last, project("down", gated))
    logits = project("output", normed("final_norm", last))
    if not shape.is_eagle3:
        logits = ops.add(logits, vector("bias"))

    model = model_of([result(LOGITS, logits), result(HIDDEN, last), *new_rows], "head")
    sizes = {t.name: list(t.shape(shape.window)) for t in cache_tensors(0, layer, FORM, "fp16")}
    model.reshape(sizes | {mask_name(shape.window): [1, 1, ROWS, shape.window + ROWS]})
    check_fixed(model)
    return model
