"""The compiled models that are in memory: loaded when first needed, and bounded in number."""

from functools import cached_property

from pipeline.graph.static import Graphs, Shape
from pipeline.runtime.compiler import Compiler
from pipeline.runtime.profile import Role
from pipeline.runtime.shapes import Shapes
from pipeline.runtime.stage import Head, Stage


class Stages:
    def __init__(self, compiler: Compiler, graphs: Graphs, shapes: Shapes) -> None:
        self._compiler = compiler
        self._graphs = graphs
        self._shapes = shapes
        self._loaded: dict[Shape, Stage] = {}  # least recently used first

    @cached_property
    def head(self) -> Head:
        return Head(self._compiler.load(Shape(self._shapes.decode_rows[0]), "head"))

    def loaded_rows(self, window: int) -> list[int]:
        return [shape.rows for shape in self._loaded if shape.window == window]

    def get(self, rows: int, window: int) -> Stage:
        shape = Shape(rows, window)
        stage = self._loaded.pop(shape, None)
        if stage is None:
            while len(self._loaded) >= self._shapes.max_loaded:  # first, to keep the peak low
                del self._loaded[next(iter(self._loaded))]
            role: Role = "decode" if rows in self._shapes.decode_rows else "prefill"
            stage = Stage(self._compiler.load(shape, role), self._graphs, shape)
        self._loaded[shape] = stage
        return stage
