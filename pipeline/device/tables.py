"""Reads single rows of a model's embeddings and of its output layer, from the mapped weights."""

from functools import cached_property

import numpy as np
import openvino as ov

from pipeline.device.stages import Stage
from pipeline.errors import UnsupportedModel
from pipeline.graph.static import TABLES, Graphs
from pipeline.ir.mapped import MappedFile
from pipeline.ir.weights import Projection, find_projections, find_tables


class Tables:
    def __init__(self, graphs: Graphs, weights: MappedFile) -> None:
        self._stage, self.release_pages = Stage(graphs, weights), weights.release_pages
        self.geometry = graphs.geometry

    @property
    def vocabulary(self) -> int:
        return self._output.stored.shape[0]

    def output_rows(self, token_ids: np.ndarray) -> np.ndarray:
        return self._output.rows(token_ids)

    def input_rows(self, token_ids: np.ndarray) -> np.ndarray:
        return self._input.rows(token_ids)

    @cached_property
    def _nodes(self) -> list[ov.Node]:
        return self._stage.read(TABLES).get_ops()

    @cached_property
    def _output(self) -> Projection:
        (found,) = find_projections(self._nodes)
        if not found.node.get_transpose_b():
            raise UnsupportedModel("A draft head cannot read this model's output layer.")
        return found

    @cached_property
    def _input(self) -> Projection:
        if not (found := find_tables(self._nodes)):
            raise UnsupportedModel("A draft head cannot read this model's embeddings.")
        return found[0]
