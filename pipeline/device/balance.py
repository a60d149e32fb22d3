"""Finds, once for a model, the channels in which its queries or its keys are unusually large.

Queries and keys are rounded relative to their norm, so one huge channel, such as Qwen2's biases
make, would cost all the others their precision. Rescaling each channel evens them out.
"""

from collections.abc import Callable, Sequence

import numpy as np

from pipeline.graph.static import Graphs
from pipeline.store import Store

# Takes tokens and their positions. Gives each layer's query and key, as ``[heads, tokens, size]``.
Sample = Callable[[np.ndarray, np.ndarray], Sequence[Sequence[np.ndarray]]]

_TOKENS = 32
_LEAST_SIZE = 1 / 64  # relative to the median: so small a sample may underestimate a channel


def key_units(
    name: str, graphs: Graphs, arithmetic: str, sample: Sample, store: Store
) -> list[np.ndarray]:
    """For each layer, a power of two for each channel of the keys: ``[1, kv_heads, 1, size]``."""

    def measure() -> list[np.ndarray]:
        # RoPE rotates a channel into its pair, at low frequencies only at large positions.
        positions = np.linspace(0, graphs.geometry.trained_positions - 1, _TOKENS).astype(int)
        layers = sample(np.arange(1, _TOKENS + 1), positions)
        return [units_of(query, key) for query, key in layers]

    key = [graphs.folder.name, arithmetic, _TOKENS, _LEAST_SIZE]
    label = f"{name}: the sizes of its keys' channels"
    return store.remember_arrays("probes", key, measure, label=label)


def units_of(query: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Keys divided by these, and queries multiplied by them, have the least product of norms."""

    def sizes(rows: np.ndarray) -> np.ndarray:
        by_key_head = np.nan_to_num(rows).reshape(len(key), -1, key.shape[-1]).astype(np.float64)
        found = np.sqrt(np.square(by_key_head).mean(axis=1, keepdims=True)) + 1e-30
        return np.maximum(found / np.median(found, axis=-1, keepdims=True), _LEAST_SIZE)

    return np.exp2(np.round(np.log2(sizes(key) / sizes(query)) / 2).clip(-8, 8))[None].astype("f4")
