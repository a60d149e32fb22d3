"""The compiled models that are in memory: loaded when first needed, and bounded in number."""

from collections.abc import Callable
from functools import cached_property

import openvino as ov

from pipeline.graph.static import Graphs, Shape
from pipeline.runtime.compiler import Compiler
from pipeline.runtime.pages import HugePages, release_pages
from pipeline.runtime.shapes import Shapes
from pipeline.runtime.stage import Head, Stage

_CALLS_TO_TIME = 4


class Stages:
    def __init__(self, compiler: Compiler, graphs: Graphs, shapes: Shapes) -> None:
        self._compiler = compiler
        self._graphs = graphs
        self._shapes = shapes
        self._huge_pages = HugePages()
        self._loaded: dict[Shape, Stage] = {}  # least recently used first

    @cached_property
    def head(self) -> Head:
        return Head(self._load(self._shapes.head))

    def load_all(self) -> None:
        """Compiles whatever the disk cache lacks. If not all may stay in memory, none does."""
        _ = self.head
        bodies = self._shapes.bodies
        if len(bodies) > self._shapes.spare_stages:
            self._loaded.clear()
            for shape in bodies:
                self._load(shape)
        else:
            for shape in bodies:
                self._get(shape)

    def loaded_rows(self, window: int) -> list[int]:
        return [shape.rows for shape in self._loaded if shape.window == window]

    def seconds(self, rows: int, window: int) -> float:
        """What a call takes at best, or 0 until there have been enough to tell."""
        stage = self._loaded.get(Shape(rows, window))
        return stage.best_seconds if stage and stage.calls >= _CALLS_TO_TIME else 0

    def get(self, rows: int, window: int) -> Stage:
        return self._get(Shape(rows, window))

    def gather_huge_pages(self, wanted: Callable[[], bool]) -> None:
        if all(stage.calls for stage in self._loaded.values()):  # else one has a buffer to free
            self._huge_pages.gather(wanted)

    def _get(self, shape: Shape) -> Stage:
        stage = self._loaded.pop(shape, None)
        if stage is None:
            self._make_room(shape.window)
            stage = Stage(self._load(shape), self._graphs, shape)
        self._loaded[shape] = stage
        return stage

    def _load(self, shape: Shape) -> ov.CompiledModel:
        compiled = self._compiler.load(shape, self._shapes.role(shape))
        release_pages(self._graphs.weights(shape))
        self._huge_pages.look_again()
        return compiled

    def _make_room(self, window: int | None) -> None:
        """Frees other windows' models before one is loaded, which keeps the peak low."""
        others = [shape for shape in self._loaded if shape.window != window]
        while len(others) > self._shapes.spare_stages:
            del self._loaded[others.pop(0)]
