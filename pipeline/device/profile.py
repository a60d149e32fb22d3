"""Everything that differs between devices, as data. The engine has no branch on a device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from pipeline.config import Properties
from pipeline.graph.spec import Geometry, GraphForm
from pipeline.ir.weights import WeightFormat
from pipeline.sources import ModelFiles, obtain
from pipeline.store import Store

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
    # The default context is the largest of these that fits. Each is twice the one before.
    windows: tuple[int, ...]
    properties: Callable[[Role, Geometry], Properties]
    allocate: Allocator
    batch_invariant: bool = False  # every row count gives the same bits
    weight_formats: tuple[WeightFormat, ...] | None = None  # the layers must all have one of these
    gguf_weights: str | None = None  # the format that a GGUF file's weights are converted to
    target: tuple[str, ...] = ()  # the hardware and software that compiled models depend on
    helpers: Mapping[str, Properties] = field(default_factory=dict)  # plugins that this one uses

    def obtain(self, model: str | Path, weights: str | None, store: Store) -> ModelFiles:
        """The model, in a format for this device."""
        return obtain(
            model,
            weights=weights,
            int4_groups=self.int4_groups,
            store=store,
            gguf_weights=self.gguf_weights,
        )
