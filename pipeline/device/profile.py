"""Everything that differs between devices, as data. The engine has no branch on a device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from pipeline.config import Properties
from pipeline.graph.spec import Geometry, GraphForm
from pipeline.ir.weights import WeightFormat

Role = Literal["decode", "prefill", "head"]
Allocator = Callable[[tuple[int, ...], str], np.ndarray]  # gives zeros of a shape and a type


@dataclass(frozen=True)
class Rows:
    """Tokens per call, by default."""

    decode: int
    prefill: tuple[int, ...]
    # The rows whose arithmetic takes as long as reading the weights does.
    balance: float
    # With speculation, one of these applies: a wider decode graph, or other graphs, for drafts too.
    drafting_decode: int | None = None
    drafting_prefill: tuple[int, ...] | None = None
    head: tuple[int, ...] = (1,)  # the first takes a single row, and the others must agree with it


@dataclass(frozen=True)
class Profile:
    device: str  # the OpenVINO plugin
    label: str  # where the model really runs, for the user
    form: GraphForm
    int4_groups: tuple[int, ...]  # for exports, best first
    rows: Callable[[Geometry], Rows]
    # The default context is the largest of these that fits. Inline attention has a model for each.
    windows: tuple[int, ...]
    properties: Callable[[Role, Geometry], Properties]
    allocate: Allocator
    batch_invariant: bool = False  # every row count gives the same bits
    weight_formats: tuple[WeightFormat, ...] | None = None  # the layers must all have one of these
    gguf_weights: str | None = None  # what a GGUF file's become, if its own will not do
    target: tuple[str, ...] = ()  # the hardware and software that compiled models depend on
    helpers: Mapping[str, Properties] = field(default_factory=dict)  # plugins that this one uses
