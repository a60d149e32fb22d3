"""RETRO's added layers in torch, to be fitted. ``graph/retro.py`` is the form that runs.

The layers, and the layouts of the encoded context and of the attention's output, are those of
Megatron-Core. The encoder is narrower than the model, and each cross-attention has a gate.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.graph.retro import ENCODER_LAYERS, EPSILON, MLP_RATIO, Tensors, distance_bias
from pipeline.graph.spec import RetroShape

# Near the end, because backpropagation runs through every layer above the first of these.
_LAYERS_FROM_THE_END = (6, 3, 1)


def layers_for(count: int) -> tuple[int, ...]:
    """The layers with cross-attention, counted from 1."""
    return tuple(count - back for back in _LAYERS_FROM_THE_END if back < count)


class Attention(nn.Module):
    def __init__(self, shape: RetroShape, queried: int, source: int) -> None:
        super().__init__()
        self._heads, width = shape.heads, shape.width
        self.query, self.output = nn.Linear(queried, width), nn.Linear(width, queried)
        self.key, self.value = nn.Linear(source, width), nn.Linear(source, width)

    def forward(self, rows: Tensor, source: Tensor, bias: Tensor | None = None) -> Tensor:
        """``rows`` attend to ``source``. Both are ``[batch, tokens, channels]``."""
        parts = self.query(rows), self.key(source), self.value(source)
        query, key, value = (p.unflatten(2, (self._heads, -1)).transpose(1, 2) for p in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, bias)
        return self.output(mixed.transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
    def __init__(self, shape: RetroShape, reads_chunk: bool) -> None:
        super().__init__()
        width, norm = shape.width, partial(nn.LayerNorm, shape.width, EPSILON)
        self.attention_norm, self.attention = norm(), Attention(shape, width, width)
        self.cross = Attention(shape, width, shape.hidden_size) if reads_chunk else None
        self.cross_norm = norm() if reads_chunk else None
        self.mlp_norm, inner = norm(), MLP_RATIO * width
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)
        self._bias = torch.from_numpy(distance_bias(shape))

    def forward(self, hidden: Tensor, chunks: Tensor) -> Tensor:
        """``hidden`` is ``[all neighbours, retrieved, width]``.

        ``chunks`` is ``[all chunks, chunk, hidden_size]``.
        """
        normed = self.attention_norm(hidden)
        hidden = hidden + self.attention(normed, normed, self._bias)
        if self.cross and self.cross_norm:
            by_chunk = self.cross_norm(hidden).view(len(chunks), -1, hidden.shape[2])
            hidden = hidden + self.cross(by_chunk, chunks).view_as(hidden)
        return hidden + self.down(functional.gelu(self.up(self.mlp_norm(hidden))))


class ChunkedCrossAttention(nn.Module):
    unit: Tensor  # a fixed scale on each channel's gate, as the residual stream is far above 1

    def __init__(self, shape: RetroShape) -> None:
        super().__init__()
        self._chunk, self.shift = shape.chunk, shape.chunk - 1
        self.norm = nn.LayerNorm(shape.hidden_size, EPSILON)
        self.attention = Attention(shape, shape.hidden_size, shape.width)
        self.gate = nn.Parameter(torch.ones(shape.hidden_size))
        self.register_buffer("unit", torch.ones(shape.hidden_size))

    def attend(self, stream: Tensor, context: Tensor) -> Tensor:
        """``[chunk, batch * chunks, hidden_size]``. Each begins with its chunk's last token."""
        shifted = functional.pad(self.norm(stream)[:, self.shift :], (0, 0, 0, self.shift))
        by_chunk = shifted.reshape(-1, self._chunk, stream.shape[2])
        return self.attention(by_chunk, context.transpose(0, 1)).transpose(0, 1)

    def forward(self, stream: Tensor, context: Tensor) -> Tensor:
        """What to add to ``stream``, which is ``[batch, chunks * chunk, hidden_size]``."""
        attended = self.attend(stream, context).transpose(0, 1).reshape(stream.shape)
        unshifted = functional.pad(attended, (0, 0, self.shift, 0))[:, : stream.shape[1]]
        return unshifted * (self.gate * self.unit)


class RetroNetwork(nn.Module):
    embeddings: Tensor  # fixed. The last row is for padding.

    def __init__(self, shape: RetroShape) -> None:
        super().__init__()
        self.shape = shape
        self.register_buffer("embeddings", torch.zeros(shape.vocabulary + 1, shape.width).half())
        self.positions = nn.Parameter(torch.zeros(shape.retrieved, shape.width))
        self.encoder: Any = nn.ModuleList(
            EncoderLayer(shape, n == 0) for n in range(ENCODER_LAYERS)
        )
        self.decoder: Any = nn.ModuleList(ChunkedCrossAttention(shape) for _ in shape.layers)

    def encode(self, stream: Tensor, neighbours: Tensor) -> Tensor:
        """``[slots, batch * chunks, width]``, from ``[batch, chunks, neighbours, retrieved]``."""
        shape = self.shape
        chunks = self.decoder[0].norm(stream).reshape(-1, shape.chunk, shape.hidden_size)
        hidden = self.embeddings[neighbours.view(-1, shape.retrieved)].float() + self.positions
        for layer in self.encoder:
            hidden = layer(hidden, chunks)
        return hidden.view(len(chunks), shape.slots, shape.width).transpose(0, 1)

    @contextmanager
    def reading(self, model: Any, neighbours: Tensor) -> Iterator[None]:
        """Within this block, the transformers ``model`` attends to these neighbours."""
        contexts: list[Tensor] = []

        def added(index: int, stream: Tensor) -> Tensor:
            if index == 0:
                contexts.append(self.encode(stream, neighbours))
            return self.decoder[index](stream, contexts[-1])

        with after_attention(model, self.shape.layers, added):
            yield

    def tensors(self) -> Tensors:
        found = dict(self.state_dict())
        for name in (f"decoder.{index}" for index in range(len(self.decoder))):
            found[f"{name}.gate"] = found[f"{name}.gate"] * found.pop(f"{name}.unit")
        return {name: tensor.contiguous().numpy() for name, tensor in found.items()}


@contextmanager
def after_attention(model: Any, layers: tuple[int, ...], added: Any) -> Iterator[None]:
    """Adds ``added(index, stream)`` to the stream, between those layers' attention and MLP."""
    inputs: dict[int, Tensor] = {}

    def before(index: int, layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs[index] = arguments[0]

    def after(index: int, attention: nn.Module, _: object, outputs: tuple[Any, ...]) -> object:
        return outputs[0] + added(index, inputs.pop(index) + outputs[0]), *outputs[1:]

    hooks = []
    for index, number in enumerate(layers):
        layer = model.model.layers[number - 1]
        hooks.append(layer.register_forward_pre_hook(partial(before, index)))
        hooks.append(layer.self_attn.register_forward_hook(partial(after, index)))
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
