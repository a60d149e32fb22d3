"""Reads single rows of a model's embeddings and of its output layer, from the mapped weights."""

from functools import cached_property

import numpy as np
import openvino as ov

from pipeline.device.stages import Stage
from pipeline.errors import UnsupportedModel
from pipeline.graph.static import TABLES, Graphs
from pipeline.ir.mapped import MappedFile
from pipeline.ir.weights import Projection, find_projections, find_tables

# The cosine between two models' signatures. Quantising leaves more than the first, and a fine-tuned
# model more than the second.
SAME_MODEL, RELATED_MODEL = 0.999, 0.9
_SIGNATURE_ROWS = 16


def signature_ids(vocabulary: int) -> np.ndarray:
    """The tokens whose output rows tell a model from others, in any weight format."""
    return np.linspace(0, vocabulary - 1, _SIGNATURE_ROWS).astype(np.int32)


class Tables:
    def __init__(self, graphs: Graphs, weights: MappedFile) -> None:
        self._stage, self.release_pages = Stage(graphs, weights), weights.release_pages
        self.geometry = graphs.geometry

    @property
    def vocabulary(self) -> int:
        return self._output.stored.shape[0]

    def output_rows(self, token_ids: np.ndarray) -> np.ndarray:
        return self._output.rows(token_ids)

    def likeness(self, signature: np.ndarray) -> float:
        """The cosine between this model's signature and another."""
        ours, theirs = self.output_rows(signature_ids(self.vocabulary)).ravel(), signature.ravel()
        lengths = np.linalg.norm(ours) * np.linalg.norm(theirs.astype(np.float32))
        return float(ours @ theirs / lengths) if len(ours) == len(theirs) and lengths > 0 else 0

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
