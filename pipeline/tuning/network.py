"""A draft head in torch, to be fitted. ``graph/draft_head.py`` is the form that runs."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.drafting.head_file import quantised
from pipeline.graph.draft_head import NORMS, HeadShape, Tensors

_ROPE_BASE = 1000.0


class Network(nn.Module):
    def __init__(self, shape: HeadShape, output: Tensor, final_mean: Tensor, final_size: Tensor):
        """``output`` has the frozen rows of the model's output layer for the head's tokens."""
        super().__init__()
        self.shape, size = shape, shape.hidden_size
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        inner = min(3 * size, 4096) // 256 * 256 or 3 * size
        sizes = {"mix": (size, len(shape.taps) * size), "embed": (size, size)}
        sizes |= {"query": (queries, 2 * size), "key": (keys, 2 * size), "value": (keys, 2 * size)}
        sizes |= {"attended": (size, queries), "gate": (inner, size), "up": (inner, size)}
        sizes |= {"down": (size, inner)}
        self.matrices = nn.ParameterDict(
            {name: torch.randn(each) / (3 * each[1]) ** 0.5 for name, each in sizes.items()}
        )
        self.gains = nn.ParameterDict({name: torch.ones(size) for name in NORMS})
        # It predicts the model's final hidden state, in units of each channel's own spread.
        centred = output - output.mean(0)  # softmax ignores an offset that all logits share
        self.output = centred * final_size
        self._final_size = final_size
        self.bias = nn.Parameter(centred @ final_mean)
        self.frequencies = _ROPE_BASE ** -(torch.arange(0, shape.head_size, 2) / shape.head_size)

    def forward(
        self, features: Tensor, embeddings: Tensor, firsts: Tensor, steps: int
    ) -> list[Tensor]:
        """Predicted final states ``[batch, rows, size]``, for each of so many drafts in a row.

        Row ``n`` has the embedding of the token after its features, and belongs to the text that
        begins at row ``firsts[n]``. Draft ``k`` is made for every ``2**k``-th row, to save time.
        It reads the embedding ``k`` rows on, so those have some more rows.
        """
        rows = torch.arange(features.shape[1])
        distances = rows[:, None] - rows
        seen = (distances >= 0) & (rows >= firsts[:, :, None])
        hidden, keys, values, found = self._project("mix", features), [], [], []
        embeddings = self._normed("embedding_norm", embeddings)
        for step in range(steps):
            own = rows[:: 2**step]
            embedded = embeddings[:, own + step]
            hidden = hidden[:, :: 2 if step else 1] + self._project("embed", embedded)
            both = torch.cat([embedded, self._normed("hidden_norm", hidden)], 2)
            query, key, value = (self._by_head(name, both) for name in ("query", "key", "value"))
            keys.append(self._rotated(key, own + step))
            values.append(value)
            # A draft sees the rows with real features, and the drafts before it in its own chain.
            chain = [own[:, None] == rows[:: 2**earlier] for earlier in range(1, step + 1)]
            masks = [seen[:, own] & (distances[own] + step < self.shape.window), *chain]
            mask = torch.cat([each.expand(len(features), -1, -1) for each in masks], 2)
            attended = functional.scaled_dot_product_attention(
                self._rotated(query, own + step),
                torch.cat(keys, 2),
                torch.cat(values, 2),
                mask[:, None],
                enable_gqa=True,
            )
            hidden = hidden + self._project("attended", attended.transpose(1, 2).flatten(2))
            inner = self._normed("mlp_norm", hidden)
            gated = functional.silu(self._project("gate", inner)) * self._project("up", inner)
            hidden = hidden + self._project("down", gated)
            found.append(self._normed("final_norm", hidden))
        return found

    def tensors(self) -> Tensors:
        vectors = {**self.gains, "bias": self.bias, "frequencies": self.frequencies}
        vectors["final_norm"] = vectors["final_norm"] * self._final_size
        found = {name: vector.detach().numpy() for name, vector in vectors.items()}
        for name, matrix in self.matrices.items():
            found |= quantised(name, matrix.detach().numpy().__getitem__, np.arange(len(matrix)))
        return found

    @torch.no_grad()
    def load(self, tensors: Tensors, token_ids: np.ndarray) -> None:
        """Loads a result of ``tensors()``, whose vocabulary may differ from ``token_ids``."""
        for name, matrix in self.matrices.items():
            matrix.copy_(torch.tensor(tensors[name] * tensors[f"{name}.scale"]))
        for name, gain in self.gains.items():
            gain.copy_(torch.tensor(tensors[name]))
        self.gains["final_norm"].div_(self._final_size)
        _, own, theirs = np.intersect1d(token_ids, tensors["token_ids"], return_indices=True)
        known = torch.tensor(tensors["bias"][theirs])
        self.bias.add_((known - self.bias[own]).mean())  # new tokens keep their rank
        self.bias[own] = known

    def _project(self, name: str, value: Tensor) -> Tensor:
        return functional.linear(value, self.matrices[name])

    def _normed(self, name: str, value: Tensor) -> Tensor:
        gain = self.gains[name]
        return functional.rms_norm(value.float(), gain.shape, gain, self.shape.epsilon)

    def _by_head(self, name: str, value: Tensor) -> Tensor:
        return self._project(name, value).unflatten(2, (-1, self.shape.head_size)).transpose(1, 2)

    def _rotated(self, rows: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None] * self.frequencies
        cosine, sine = angles.cos().to(rows.dtype), angles.sin().to(rows.dtype)
        first, second = rows.chunk(2, 3)
        return torch.cat([first * cosine - second * sine, second * cosine + first * sine], 3)
