"""Chooses a device, and sets a model up on it."""

from dataclasses import dataclass, field
from pathlib import Path

from pipeline.errors import DeviceUnavailable
from pipeline.graph.spec import CacheType
from pipeline.graph.static import Graphs
from pipeline.runtime.compiler import Compiler
from pipeline.runtime.cpu import cpu_profile
from pipeline.runtime.memory import Memory
from pipeline.runtime.profile import Profile, Properties
from pipeline.runtime.runner import Runner
from pipeline.runtime.shapes import choose_shapes
from pipeline.runtime.shelf import Shelf
from pipeline.sources import ModelFiles, obtain
from pipeline.store import Store


@dataclass(frozen=True)
class Setup:
    """The pipeline's constructor arguments, once checked."""

    model: str | Path
    store: Store
    device: str = "auto"
    weights: str | None = None
    max_context: int | None = None
    prefill_rows: int | None = None
    decode_rows: int | None = None
    speculate: bool = True
    kv: CacheType = "fp16"
    properties: Properties = field(default_factory=dict)
    self_check: bool = True
    spare_cache_mb: int = 0


def open_model(setup: Setup) -> tuple[ModelFiles, Runner]:
    if setup.device == "NPU":
        raise DeviceUnavailable("No NPU was found.")
    return open_with(setup, cpu_profile(setup.properties))


def open_with(setup: Setup, profile: Profile) -> tuple[ModelFiles, Runner]:
    store = setup.store
    files = obtain(setup.model, weights=setup.weights, int4_groups=profile.int4_groups, store=store)
    graphs = Graphs.of(files, profile.form, setup.kv, store)
    shapes = choose_shapes(
        graphs,
        profile,
        Memory.now(),
        max_context=setup.max_context,
        prefill_rows=setup.prefill_rows,
        decode_rows=setup.decode_rows,
        speculate=setup.speculate,
    )
    compiler = Compiler(files.name, graphs, profile, store)
    return files, Runner(graphs, profile, shapes, compiler, Shelf(setup.spare_cache_mb << 20))
