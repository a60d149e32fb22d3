"""The choices that shape a rewritten graph, and the description of its inputs and outputs."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np

CacheType = Literal["fp16", "int8"]

TOKENS, POSITIONS, LENGTH, HIDDEN, LOGITS = "tokens", "positions", "length", "hidden", "logits"

# An int8 row's largest value becomes this number. Its scale is at least fp16's least normal number,
# so that no device divides by zero.
INT8_LARGEST, INT8_LEAST_SCALE = 127, 2.0**-14

# A device that computes in f32 expands a layer's cache in parts of this many channels, so that
# each is still in the CPU's cache when it is read.
_PART_CHANNELS = 512


@dataclass(frozen=True)
class GraphForm:
    """How a device wants attention and the projections written."""

    # True: new rows are written to their slots, so every sum runs in one order whatever the
    # split into calls. False: they are appended behind the window.
    scatter: bool
    transposed_keys: bool
    transposed_values: bool
    integer_projections: bool
    half_precision: bool  # the device computes in fp16
    masked_score: float


@dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    sliding_window: int  # 0: attends to everything


@dataclass(frozen=True)
class CacheTensor:
    """A cache input of the graph, ``[1, heads, tokens, size]`` or with the last two swapped."""

    layer: int
    role: str  # "key", "value", "key_scale" or "value_scale"
    heads: int
    size: int
    dtype: str
    transposed: bool
    parts: int = 1  # the graph reads it as this many inputs, each a run of heads

    @property
    def name(self) -> str:
        return f"past.{self.layer}.{self.role}"

    @property
    def input_names(self) -> list[str]:
        if self.parts == 1:
            return [self.name]
        return [f"{self.name}.{part}" for part in range(self.parts)]

    @property
    def output_name(self) -> str:
        """The output that holds a call's new rows, in the same layout."""
        return f"new.{self.layer}.{self.role}"

    @property
    def token_axis(self) -> int:
        return 3 if self.transposed else 2

    @property
    def bytes_per_token(self) -> int:
        return self.heads * self.size * np.dtype(self.dtype).itemsize

    def shape(self, tokens: int) -> tuple[int, ...]:
        last = (self.size, tokens) if self.transposed else (tokens, self.size)
        return (1, self.heads, *last)

    def input_shape(self, tokens: int) -> tuple[int, ...]:
        return (1, self.heads // self.parts, *self.shape(tokens)[2:])


def cache_tensors(index: int, layer: Layer, form: GraphForm, kv: CacheType) -> list[CacheTensor]:
    """A layer's key and value, followed by their scales in an int8 cache."""
    dtype = "float16" if kv == "fp16" else "int8"
    heads = layer.kv_heads
    most = heads if form.half_precision else max(1, _PART_CHANNELS // layer.key_size)
    parts = next(n for n in range(1, heads + 1) if heads % n == 0 and heads // n <= most)
    tensors = [
        CacheTensor(index, "key", heads, layer.key_size, dtype, form.transposed_keys, parts),
        CacheTensor(index, "value", heads, layer.value_size, dtype, form.transposed_values, parts),
    ]
    if kv == "int8":
        roles = ("key_scale", "value_scale")
        tensors += [CacheTensor(index, role, heads, 1, "float32", True, parts) for role in roles]
    return tensors


def mask_name(sliding_window: int) -> str:
    return f"mask.{sliding_window}"


@cache
def key_rotation(size: int) -> np.ndarray:
    """An orthogonal matrix (DCT-IV) that spreads the keys' outlier channels over all channels.

    An int8 cache rotates queries and keys alike, which leaves their products as they were.
    """
    centres = np.arange(size) + 0.5
    return (np.cos(np.outer(centres, centres) * np.pi / size) * (2 / size) ** 0.5).astype("f4")


@dataclass(frozen=True)
class Wave:
    """An input ``[1, rows, size]`` for RoPE: a function of position times each frequency."""

    name: str
    function: str  # "sin" or "cos"
    frequencies: tuple[float, ...]
    long_frequencies: tuple[float, ...]  # past the RoPE switch

    def at(self, positions: np.ndarray, long_rope: bool) -> np.ndarray:
        frequencies = np.array(self.long_frequencies if long_rope else self.frequencies, "f4")
        return getattr(np, self.function)(np.outer(positions.astype("f4"), frequencies))


@dataclass(frozen=True)
class Geometry:
    """What the host must know to drive a rewritten model."""

    layers: tuple[Layer, ...]
    hidden_size: int
    max_positions: int
    # Sequences longer than this use other RoPE factors, at every position.
    rope_switch: int | None
    weight_formats: tuple[str, ...]  # those of the layers' projections
    integer_projections: bool  # every one of them runs in integer arithmetic
    weight_bytes: int
    has_experts: bool  # their sums depend on the rows in a call
    waves: tuple[Wave, ...] = ()

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Geometry":
        layers = tuple(Layer(**layer) for layer in fields["layers"])
        fields = fields | {"layers": layers, "weight_formats": tuple(fields["weight_formats"])}
        fields["waves"] = tuple(Wave(**wave) for wave in fields["waves"])
        return cls(**fields)

    @property
    def sliding_windows(self) -> list[int]:
        return sorted({layer.sliding_window for layer in self.layers})

    def cache_tensors(self, form: GraphForm, kv: CacheType) -> list[CacheTensor]:
        return [
            tensor
            for index, layer in enumerate(self.layers)
            for tensor in cache_tensors(index, layer, form, kv)
        ]
