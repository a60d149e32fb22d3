"""A description of the KV cache: how it lies in memory, and what it costs."""

from dataclasses import dataclass
from math import ceil

from pipeline.device.executor import Executor
from pipeline.device.kv_cache import KVCache, cache_bytes


@dataclass(frozen=True)
class TensorLayout:
    role: str  # "key" or "value", or the scale of one that is whole numbers: "value_scale"
    dtype: str
    axes: tuple[str, ...]  # "batch" (of blocks), "heads", "tokens" and "size", as in the shape
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    bytes_per_token: int


@dataclass(frozen=True)
class LayerLayout:
    heads: int
    kv_heads: int
    sliding_window: int | None
    tensors: tuple[TensorLayout, ...]


@dataclass(frozen=True)
class KVLayout:
    kv: str
    layers: tuple[LayerLayout, ...]
    bytes_per_token: int
    state_bytes: int  # of the recurrent state, and of each of its checkpoints
    tokens: int  # in the cache now
    window: int  # the one that the shapes and strides are for
    windows: tuple[int, ...]
    window_bytes: tuple[int, ...]  # the cache's size at each of them
    prefill_rows: tuple[int, ...]  # a wider model may serve long prompts
    decode_rows: int
    weight_formats: tuple[str, ...]


def layout_of(executor: Executor, cache: KVCache) -> KVLayout:
    graphs, shapes = executor.graphs, executor.shapes
    fitting = (w for w in shapes.windows if w >= len(cache.tokens) and executor.takes(cache, w))
    window = next(fitting, shapes.window_for(len(cache.tokens)))
    layers = []
    for layer, held in zip(graphs.geometry.layers, cache.layers, strict=True):
        tensors = []
        for tensor, array in zip(held.tensors, held.arrays, strict=True):
            axes = ["batch", "heads", "size"]
            axes.insert(tensor.token_axis, "tokens")
            tensors.append(
                TensorLayout(
                    role=tensor.role,
                    dtype=tensor.dtype,
                    axes=tuple(axes),
                    shape=array[: ceil(window / held.block_size)].shape,
                    strides=array.strides,
                    bytes_per_token=tensor.bytes_per_token,
                )
            )
        sliding_window = layer.sliding_window or None
        layers.append(LayerLayout(layer.heads, layer.kv_heads, sliding_window, tuple(tensors)))
    return KVLayout(
        kv=graphs.kv,
        layers=tuple(layers),
        bytes_per_token=sum(graphs.layer_bytes),
        state_bytes=graphs.geometry.state_bytes,
        tokens=len(cache.tokens),
        window=window,
        windows=shapes.windows,
        window_bytes=tuple(
            cache_bytes(graphs, shapes.cache_slots(w), shapes.rows[-1]) for w in shapes.windows
        ),
        prefill_rows=shapes.prefill_rows,
        decode_rows=shapes.decode_rows,
        weight_formats=tuple(map(str, graphs.geometry.weight_formats)),
    )
