"""The pipeline's arguments, and the runner that they and a device's profile make."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pipeline.graph.spec import CacheType
from pipeline.graph.static import Graphs
from pipeline.runtime.compiler import Compiler
from pipeline.runtime.memory import Memory
from pipeline.runtime.profile import Profile, Properties
from pipeline.runtime.runner import Runner
from pipeline.runtime.shapes import Shapes, choose_shapes
from pipeline.runtime.shelf import Shelf
from pipeline.sources import ModelFiles, obtain
from pipeline.store import Store

SelfCheck = bool | Literal["again"]  # "again": whatever was found before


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
    self_check: SelfCheck = True
    spare_cache_mb: int = 0

    def files(self, profile: Profile) -> ModelFiles:
        groups = profile.int4_groups
        return obtain(self.model, weights=self.weights, int4_groups=groups, store=self.store)

    def shapes(self, graphs: Graphs, profile: Profile, memory: Memory) -> Shapes:
        return choose_shapes(
            graphs,
            profile,
            memory,
            max_context=self.max_context,
            prefill_rows=self.prefill_rows,
            decode_rows=self.decode_rows,
            speculate=self.speculate,
        )

    def runner(self, files: ModelFiles, profile: Profile) -> Runner:
        """One that compiles each shape when it is first needed."""
        graphs = Graphs.of(files, profile.form, self.kv, self.store)
        shapes = self.shapes(graphs, profile, Memory.now())
        compiler = Compiler(files.name, graphs, profile, self.store)
        return Runner(graphs, profile, shapes, compiler, self.shelf())

    def shelf(self) -> Shelf:
        return Shelf(self.spare_cache_mb << 20)
