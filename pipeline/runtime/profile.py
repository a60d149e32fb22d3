"""Everything that differs between devices, as data. The engine has no branch on a device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pipeline.graph.spec import Geometry, GraphForm

Role = Literal["decode", "prefill", "head"]
Properties = Mapping[str, Any]

_PAGE = 4096


def aligned_zeros(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    block = np.zeros(size + _PAGE, np.uint8)
    start = -block.ctypes.data % _PAGE
    return block[start : start + size].view(dtype).reshape(shape)


@dataclass(frozen=True)
class Rows:
    """Tokens per call. A call takes about as long as ``overhead + rows`` rows would alone."""

    plain: int  # the decode model, without speculation
    decode: int
    prefill: int  # also checks long drafts, where that pays
    overhead: float
    bulk: int | None = None  # a wider prefill model, for long prompts
    lone_decode: int | None = None  # where the only prefill model is too wide to check drafts


@dataclass(frozen=True)
class Profile:
    device: str  # the OpenVINO plugin
    label: str  # where the model really runs, for the user
    form: GraphForm
    int4_groups: tuple[int, ...]  # for exports, best first
    rows: Callable[[Geometry], Rows]
    windows: tuple[int, ...]  # the ladder; its top is the cap on the default context
    # False: every compiled model holds its own copy of the weights, so few are kept.
    shares_weights: bool
    properties: Callable[[Role, Geometry], Properties]
    # Given a weights file and a name for the models that are compiled together: what makes their
    # blobs refer to that file instead of holding the weights.
    blob_properties: Callable[[Path, str], Properties]
    allocate: Callable[[tuple[int, ...], str], np.ndarray] = aligned_zeros
    weight_formats: tuple[str, ...] | None = None  # the layers must all have one of these
    target: tuple[str, ...] = ()  # what else a blob is good for only: platform, driver, compiler
    helpers: Mapping[str, Properties] = field(default_factory=dict)  # plugins that this one uses
