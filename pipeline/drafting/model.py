"""A smaller model as a predictor."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pipeline.config import Config
from pipeline.device.call_out import cpu_executor
from pipeline.device.executor import Call, Executor, Part
from pipeline.device.profile import Profile
from pipeline.device.shapes import cheapest_rows
from pipeline.drafting.predictor import Chain, Predictor
from pipeline.graph.static import Graphs
from pipeline.sources import ModelFiles
from pipeline.store import Store

# It reads only the end of a long text, so that its cost does not grow with the context.
_CONTEXT = 1024
_ROOM_FOR_DRAFTS = 1 / 16  # of its context
# The fixed cost of a call, as a share of the large model's step. It is on the high side, so that a
# draft model that would barely pay is not loaded.
_OVERHEAD = 0.15


class DraftModel(Predictor):
    usual_chance = 0.7

    def __init__(self, files: ModelFiles, target: Executor, cpu: Profile, store: Store) -> None:
        geometry = Graphs.of(files, cpu.form, "fp16", store).geometry
        rows = replace(cpu.rows(geometry), drafting_prefill=(4, 32), head=(1,))
        context = min(_CONTEXT, geometry.max_positions, *geometry.rope_switches)
        config = Config(files.folder, "CPU", max_context=context)
        self._executor = cpu_executor(config, store, files, replace(cpu, rows=lambda _: rows))
        self._is_loaded = False
        self.description = f"the draft model {files.name}"
        self.cost = _OVERHEAD + geometry.weight_bytes / target.graphs.geometry.weight_bytes

    def load(self, wanted: Callable[[], bool] = lambda: True) -> None:
        if not self._is_loaded:
            self._executor.load(wanted)
            self._is_loaded = wanted()

    def new_chain(self) -> Chain:
        return _Chain(self._executor)


class _Chain(Chain):
    def __init__(self, executor: Executor) -> None:
        self._executor, self._context = executor, executor.shapes.max_context
        self._cache = executor.new_cache(executor.shapes.windows[-1])
        self._skipped = 0  # tokens left out after the first, which stays as an attention sink

    def first(self, token_ids: list[int], features: Sequence[np.ndarray]) -> np.ndarray:
        if len(token_ids) - self._skipped > self._context * (1 - _ROOM_FOR_DRAFTS):
            self._skipped = len(token_ids) - self._context // 4
        tokens = token_ids[:1] + token_ids[1 + self._skipped :]
        self._cache.truncate(self._cache.reusable(tokens[:-1], rope_step=0))
        self._cache.want_checkpoints([len(tokens)])
        return self._run(tokens[len(self._cache.tokens) :])

    def next(self, token: int) -> np.ndarray:
        if len(self._cache.tokens) == self._context:
            self._cache.truncate(self._cache.reusable(self._cache.tokens[:-1], rope_step=0))
        return self._run([token])

    def cut_back(self, length: int) -> None:
        if length <= self._skipped + 1:
            self._skipped = 0

    def _run(self, tokens: list[int]) -> np.ndarray:
        executor, cache, shapes = self._executor, self._cache, self._executor.shapes
        while tokens:
            rows = cheapest_rows(tuple(shapes.rows), shapes.balance, len(tokens))
            chunk, tokens = tokens[:rows], tokens[rows:]
            executor.run(Call([Part(cache, chunk, 0 if tokens else 1)], rows, 1))
            executor.commit(cache, 0, chunk)
        return next(executor.logits([len(chunk) - 1]))
