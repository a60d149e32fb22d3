"""A description of the KV cache: how it lies in memory, and what it costs."""

from dataclasses import dataclass

from pipeline.runtime.runner import Runner


@dataclass(frozen=True)
class TensorLayout:
    role: str  # "key" or "value"; an int8 cache adds "key_scale" and "value_scale"
    dtype: str
    axes: tuple[str, ...]  # "batch", "heads", "tokens" and "size", in the order of the shape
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
    tokens: int  # in the cache now
    window: int  # the one that the shapes and strides are for
    windows: tuple[int, ...]
    prefill_rows: tuple[int, ...]  # a wider model may serve long prompts
    decode_rows: int
    weight_formats: tuple[str, ...]


def layout_of(runner: Runner) -> KVLayout:
    cache, shapes, geometry = runner.cache, runner.shapes, runner.graphs.geometry
    tensors: list[list[TensorLayout]] = [[] for _ in geometry.layers]
    for tensor, array in zip(cache.tensors, cache.arrays, strict=True):
        axes = ["batch", "heads", "size"]
        axes.insert(tensor.token_axis, "tokens")
        tensors[tensor.layer].append(
            TensorLayout(
                role=tensor.role,
                dtype=tensor.dtype,
                axes=tuple(axes),
                shape=array.shape,
                strides=array.strides,
                bytes_per_token=tensor.bytes_per_token,
            )
        )
    return KVLayout(
        kv=runner.graphs.kv,
        layers=tuple(
            LayerLayout(layer.heads, layer.kv_heads, layer.sliding_window or None, tuple(own))
            for layer, own in zip(geometry.layers, tensors, strict=True)
        ),
        bytes_per_token=cache.bytes_per_token,
        tokens=len(cache.tokens),
        window=cache.window,
        windows=shapes.windows,
        prefill_rows=tuple(sorted({shapes.prefill_rows, shapes.bulk_rows})),
        decode_rows=shapes.decode_rows,
        weight_formats=geometry.weight_formats,
    )
