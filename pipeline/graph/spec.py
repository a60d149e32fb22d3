"""The choices that shape a rewritten graph, and the description of its inputs and outputs."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from pipeline.config import CacheType
from pipeline.ir.weights import WeightFormat

TOKENS, POSITIONS, LENGTH, HIDDEN, LOGITS = "tokens", "positions", "length", "hidden", "logits"

# An int8 row's largest value becomes this number. Its scale is at least fp16's least normal number,
# so that no device divides by zero.
INT8_LARGEST, INT8_LEAST_SCALE = 127, 2.0**-14


@dataclass(frozen=True)
class GraphForm:
    """How a device wants attention and the projections written."""

    # True: the graph leaves attention to the host, which runs it over the blocks in use.
    # False: the graph holds attention over a fixed window.
    call_out: bool
    transposed_values: bool  # values are cached as [size, tokens], which call-outs require
    half_precision: bool  # the device computes in fp16
    masked_score: float
    # The kinds of weights that the plugin has VNNI kernels for, which round activations to 8 bits.
    vnni_formats: tuple[WeightFormat, ...] = ()
    integer_projections: bool = False  # without those, int8 weights get our own integer arithmetic
    # A call-out caches fp16 values as inline attention does, without scales. Its sums are then not
    # exact, but rows can move between the two forms as they are.
    plain_values: bool = False
    # Inline, heads that share a key become extra rows. Intel's form broadcasts the cache instead.
    groups_as_rows: bool = False

    def has_vnni(self, weights: WeightFormat) -> bool:
        return replace(weights, group=0) in self.vnni_formats


@dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    sliding_window: int  # 0: attends to everything
    scale: float  # on the attention scores
    soft_cap: float | None = None  # scores become cap * tanh(score / cap)
    slopes: tuple[float, ...] = ()  # ALiBi: each head's penalty per token of distance
    has_sinks: bool = False


@dataclass(frozen=True)
class Recurrence:
    """An operation that carries a state from token to token. Shapes are those of one token."""

    operation: str  # its type and its attributes
    input_shapes: tuple[tuple[int, ...], ...]
    constant_shapes: tuple[tuple[int, ...], ...]
    state_shape: tuple[int, ...]
    width: int  # of its result


@dataclass(frozen=True)
class Mixer:
    """An operation across tokens. A call-out does each, between two segments of the body."""

    index: int  # in the geometry's layers, or in its recurrences
    is_recurrent: bool = False
    writes: bool = True  # False: it attends to the rows that an earlier mixer has cached
    sinks: tuple[float, ...] = ()  # for each head, the score of a slot that has no value


@dataclass(frozen=True)
class CacheTensor:
    """A layer's cached rows, ``[blocks, heads, tokens, size]`` or with the last two swapped."""

    layer: int
    role: str  # "key", "value", "key_scale" or "value_scale"
    heads: int
    size: int
    dtype: str
    transposed: bool

    @property
    def name(self) -> str:
        return f"past.{self.layer}.{self.role}"

    @property
    def output_name(self) -> str:
        """The output that holds a call's new rows."""
        return f"new.{self.layer}.{self.role}"

    @property
    def token_axis(self) -> int:
        return 3 if self.transposed else 2

    @property
    def bytes_per_token(self) -> int:
        return self.heads * self.size * np.dtype(self.dtype).itemsize

    def shape(self, tokens: int, blocks: int = 1) -> tuple[int, ...]:
        last = (self.size, tokens) if self.transposed else (tokens, self.size)
        return (blocks, self.heads, *last)

    def by_token(self, array: np.ndarray) -> np.ndarray:
        """A view of ``array`` as ``[blocks, heads, tokens, size]``."""
        return array.swapaxes(self.token_axis, 2)


def cache_tensors(index: int, layer: Layer, form: GraphForm, kv: CacheType) -> list[CacheTensor]:
    """A layer's key and value, followed by the scales of those that are whole numbers."""
    dtype, heads = "float16" if kv == "fp16" else "int8", layer.kv_heads
    tensors = [
        CacheTensor(index, "key", heads, layer.key_size, dtype, False),
        CacheTensor(index, "value", heads, layer.value_size, dtype, form.transposed_values),
    ]
    has_whole_values = form.call_out and not form.plain_values
    scaled = ["key", "value"] if kv == "int8" else ["value"] if has_whole_values else []
    scales = (CacheTensor(index, f"{role}_scale", heads, 1, "float32", True) for role in scaled)
    return [*tensors, *scales]


def mask_name(sliding_window: int) -> str:
    return f"mask.{sliding_window}"


def call_out_names(segment: int, mixer: Mixer) -> list[str]:
    """The outputs that a call-out reads, each ``[1, heads, rows, size]``.

    A recurrence has its inputs side by side, as one head.
    """
    names = ("recurrent",) if mixer.is_recurrent else ("query", "key", "value")
    return [f"{name}.{segment}" for name in names]


def mixed_name(segment: int) -> str:
    """The input that the call-out after a segment fills, ``[1, rows, width]``."""
    return f"mixed.{segment}"


def tap_name(layer: int) -> str:
    """The output that shows a layer's input to a draft head, ``[1, rows, hidden_size]``."""
    return f"tap.{layer}"


@cache
def key_rotation(size: int) -> np.ndarray:
    """An orthogonal matrix (DCT-IV) that spreads the keys' outlier channels over all channels.

    An int8 cache rotates queries and keys alike, which leaves their products as they were.
    """
    centres = np.arange(size) + 0.5
    return (np.cos(np.outer(centres, centres) * np.pi / size) * (2 / size) ** 0.5).astype("f4")


@dataclass(frozen=True)
class RopeTable:
    """An input ``[1, rows, size]``: the sine or cosine of each position times each frequency."""

    name: str
    function: str  # "sin" or "cos"
    frequencies: tuple[tuple[float, ...], ...]  # for each RoPE step

    def at(self, positions: np.ndarray, rope_step: int) -> np.ndarray:
        frequencies = np.array(self.frequencies[rope_step], "f4")
        return getattr(np, self.function)(np.outer(positions.astype("f4"), frequencies))


@dataclass(frozen=True)
class RetroShape:
    """RETRO's additions to a model: an encoder, and cross-attention in some of its layers."""

    hidden_size: int  # the model's
    vocabulary: int
    layers: tuple[int, ...]  # counted from 1
    width: int  # of the encoder, and of every added attention
    heads: int
    neighbours: int
    chunk: int  # tokens
    retrieved: int  # tokens of a neighbour and its continuation

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def slots(self) -> int:
        """The retrieved tokens that one token attends to."""
        return self.neighbours * self.retrieved

    def ends(self, start: int, count: int) -> range:
        """The lengths at which chunks end, as ``count`` tokens follow the first ``start``."""
        return range(start + self.chunk - start % self.chunk, start + count + 1, self.chunk)


@dataclass(frozen=True)
class Geometry:
    """What the host must know to drive a rewritten model."""

    layers: tuple[Layer, ...]  # those that cache keys and values
    recurrences: tuple[Recurrence, ...]
    mixers: tuple[Mixer, ...]
    hidden_size: int
    trained_positions: int
    max_positions: int  # above trained_positions if the context is extended
    # A sequence that is longer than one of these has other RoPE frequencies, at every position.
    rope_switches: tuple[int, ...]
    weight_formats: tuple[WeightFormat, ...]  # those of the layers' projections
    weight_bytes: int
    rope_tables: tuple[RopeTable, ...] = ()
    retro: RetroShape | None = None  # if the body holds its cross-attention

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Geometry:
        kinds = {
            "layers": Layer,
            "recurrences": Recurrence,
            "mixers": Mixer,
            "weight_formats": WeightFormat,
            "rope_tables": RopeTable,
        }
        lists: dict[str, Any] = {
            name: tuple(kind(**_frozen(item)) for item in fields[name])
            for name, kind in kinds.items()
        }
        retro = fields["retro"] and RetroShape(**_frozen(fields["retro"]))
        return cls(**_frozen(fields) | lists | {"retro": retro})

    @property
    def sliding_windows(self) -> list[int]:
        return sorted({layer.sliding_window for layer in self.layers})

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent states, in f32."""
        return sum(4 * math.prod(each.state_shape) for each in self.recurrences)

    def rope_step(self, length: int) -> int:
        """How many RoPE switches a sequence of this length has passed."""
        return bisect_left(self.rope_switches, length)

    def mixed_width(self, mixer: Mixer) -> int:
        if mixer.is_recurrent:
            return self.recurrences[mixer.index].width
        return self.layers[mixer.index].heads * self.layers[mixer.index].value_size


def _frozen(value: Any) -> Any:
    """``value`` with JSON's lists turned into tuples, at every depth."""
    if isinstance(value, dict):
        return {name: _frozen(item) for name, item in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
