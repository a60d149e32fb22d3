"""The compiled models that are in memory: loaded when first needed, and bounded in number."""

from functools import cached_property

import openvino as ov

from pipeline.graph.static import Graphs, Shape
from pipeline.runtime.compiler import Compiler
from pipeline.runtime.pages import HugePages, release_pages
from pipeline.runtime.profile import Role
from pipeline.runtime.shapes import Shapes
from pipeline.runtime.stage import Head, Stage

_CALLS_TO_TIME = 4


class Stages:
    def __init__(self, compiler: Compiler, graphs: Graphs, shapes: Shapes) -> None:
        self._compiler = compiler
        self._graphs = graphs
        self._shapes = shapes
        self.huge_pages = HugePages()
        self._loaded: dict[Shape, Stage] = {}  # least recently used first

    @cached_property
    def head(self) -> Head:
        return Head(self._load(Shape(self._shapes.decode_rows), "head"))

    def load_all(self) -> None:
        """Compiles whatever the disk cache lacks. As many stay in memory as may."""
        _ = self.head
        for window in self._shapes.windows:
            for rows in self._shapes.rows:
                self.get(rows, window)

    def loaded_rows(self, window: int) -> list[int]:
        return [shape.rows for shape in self._loaded if shape.window == window]

    def seconds(self, rows: int, window: int) -> float:
        """What a call takes at best, or 0 until there have been enough to tell."""
        stage = self._loaded.get(Shape(rows, window))
        return stage.best_seconds if stage and stage.calls >= _CALLS_TO_TIME else 0

    def get(self, rows: int, window: int) -> Stage:
        shape = Shape(rows, window)
        stage = self._loaded.pop(shape, None)
        if stage is None:
            self._make_room(window)
            stage = Stage(self._load(shape, self._shapes.role(rows)), self._graphs, shape)
        self._loaded[shape] = stage
        return stage

    def _load(self, shape: Shape, role: Role) -> ov.CompiledModel:
        compiled = self._compiler.load(shape, role)
        release_pages(self._graphs.weights(shape))
        self.huge_pages.look_again()
        return compiled

    def _make_room(self, window: int) -> None:
        """Frees other windows' models before one is loaded, which keeps the peak low."""
        others = [shape for shape in self._loaded if shape.window != window]
        while len(others) > self._shapes.spare_stages:
            del self._loaded[others.pop(0)]
