"""Opens the predictor that a user has named, or else the best one that is on disk."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from pipeline.config import Config
from pipeline.device.call_out import CallOutExecutor
from pipeline.device.cpu import cpu_profile
from pipeline.device.executor import Executor
from pipeline.device.profile import Profile
from pipeline.device.tables import RELATED_MODEL, SAME_MODEL, Tables
from pipeline.drafting import eagle3, head_file
from pipeline.drafting.head import DraftHead
from pipeline.drafting.head_file import HeadWeights
from pipeline.drafting.model import DraftModel
from pipeline.drafting.predictor import Predictor
from pipeline.errors import InvalidInput, PipelineError
from pipeline.graph.draft_head import HeadShape
from pipeline.sources import ModelFiles, files, find_export
from pipeline.sources.gguf.names import is_gguf
from pipeline.store import Store
from pipeline.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

HEADS, HEAD_FILE = "heads", "head.safetensors"  # in the store
# The smaller model of a family, for those of its models that it is small enough for.
SIBLINGS = {
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "meta-llama/Llama-3.1-8B-Instruct": "meta-llama/Llama-3.2-1B-Instruct",
    "meta-llama/Llama-2-7b-chat-hf": "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
    "facebook/opt-1.3b": "facebook/opt-125m",
    "Qwen/Qwen2.5-7B-Instruct": "Qwen/Qwen2.5-0.5B-Instruct",
    "Qwen/Qwen3-4B": "Qwen/Qwen3-0.6B",
    "Qwen/Qwen3-8B": "Qwen/Qwen3-0.6B",
}

_SHIPPED = Path(__file__).with_name("heads")
_DEAREST = 0.48  # the most that a sibling's guess may cost, as a share of the model's step
_SHARE_OF_MEMORY = 0.25  # of the caches' budget, for a sibling's weights


@dataclass
class Choice:
    """For one model."""

    config: Config
    store: Store
    model: ModelFiles
    tokenizer: Tokenizer
    executor: Executor

    def predictor(self) -> Predictor | None:
        if self.config.draft is False or not self.config.speculate:
            return None
        has_rows = self.executor.shapes.drafting_rows != [1]
        if self.config.draft is not None:
            if not has_rows:
                raise InvalidInput(
                    "These rows leave no graph for drafts. Leave prefill_rows and decode_rows "
                    "unset, or set decode_rows to 4."
                )
            return self._named(self.config.draft)
        if not (has_rows and isinstance(self.executor, CallOutExecutor)):
            return None
        return self._stored_head() or self._sibling()

    def missing_sibling(self) -> str | None:
        """The Hub id of a model that would be used if it were on disk."""
        sibling = SIBLINGS.get(self.model.name)
        wanted = self.config.speculate and self.config.draft is None
        if sibling and wanted and isinstance(self.executor, CallOutExecutor):
            return None if find_export(sibling, self.store) else sibling
        return None

    def _named(self, name: str | Path) -> Predictor:
        path = Path(os.path.expanduser(name))  # noqa: PTH111  (pathlib raises on an unknown user)
        if os.path.isfile(path) and not (os.access(path, os.R_OK) and is_gguf(path)):  # noqa: PTH113
            head = head_file.read(path)
            if _likeness(head, self._tables) < RELATED_MODEL:
                raise self._mismatch(name, "it was fitted to another model")
            return self._head(f"the draft head {path.name}", head.shape, lambda: head)
        settings = files.read_settings(path / files.CONFIG) if os.path.isdir(path) else {}  # noqa: PTH112
        if eagle3.is_eagle3(settings) and not (path / files.GRAPH).exists():
            raise InvalidInput(
                f"{name} is the checkpoint of an EAGLE-3 head. Export it first: optimum-cli export "
                "openvino --trust-remote-code --task text-generation-with-past --model FOLDER OUT"
            )
        draft = self._cpu.obtain(name, None, self.store)
        if not eagle3.is_eagle3(draft.config):
            return self._draft_model(draft)
        head = eagle3.read(draft, len(self.executor.graphs.geometry.mixers))
        if not _fits(head.shape, self._tables):
            raise self._mismatch(name, "its hidden size or its vocabulary is another model's")
        self._tables.input_rows(np.array([0]))  # fails now if the embeddings cannot be read
        return self._head(f"the EAGLE-3 head {draft.name}", head.shape, lambda: head)

    def _stored_head(self) -> Predictor | None:
        if not (file := best_head(self.store, self._tables)):
            return None
        kind = "built-in" if file.parent == _SHIPPED else "tuned"
        shape = head_file.read(file, "signature").shape
        return self._head(f"its {kind} draft head", shape, partial(head_file.read, file))

    def _sibling(self) -> Predictor | None:
        name = SIBLINGS.get(self.model.name)
        draft = find_export(name, self.store) if name else None
        room = _SHARE_OF_MEMORY * self.executor.shapes.cache_budget
        if draft and draft.weights.stat().st_size <= room:
            with _skipping_unusable():
                if (found := self._draft_model(draft)).cost <= _DEAREST:
                    return found
        return None

    def _draft_model(self, draft: ModelFiles) -> DraftModel:
        ours, theirs = self.tokenizer, Tokenizer(draft, self.store)
        if ours.size != theirs.size:
            raise self._mismatch(draft.name, f"it has {theirs.size:,} tokens, not {ours.size:,}")
        # The models of a family may name their spare control tokens differently.
        free = ours.control_ids & theirs.control_ids
        for id_, pair in enumerate(zip(ours.token_bytes, theirs.token_bytes, strict=True)):
            if pair[0] != pair[1] and id_ not in free:
                wanted, found = (each.decode(errors="replace") for each in pair)
                raise self._mismatch(draft.name, f"its token {id_} is {found!r}, not {wanted!r}")
        return DraftModel(draft, self.executor, self._cpu, self.store)

    def _head(
        self, description: str, shape: HeadShape, read: Callable[[], HeadWeights]
    ) -> DraftHead:
        self._tapped.tap(shape.taps)
        properties = self._cpu.properties("decode", self.executor.graphs.geometry)
        return DraftHead(description, read, self._tables, properties)

    def _mismatch(self, name: object, reason: str) -> InvalidInput:
        return InvalidInput(f"{name} cannot draft for {self.model.name}: {reason}.")

    @property
    def _tapped(self) -> CallOutExecutor:
        if not isinstance(self.executor, CallOutExecutor):
            raise InvalidInput(
                "A draft head reads hidden states, which only a model on the CPU gives. "
                "Choose device='NPU+CPU' or 'CPU', or a draft model."
            )
        return self.executor

    @cached_property
    def _tables(self) -> Tables:
        return Tables(self.executor.graphs, self._tapped.weights)

    @cached_property
    def _cpu(self) -> Profile:
        on_cpu = isinstance(self.executor, CallOutExecutor)
        return self.executor.profile if on_cpu else cpu_profile({})


def best_head(store: Store, tables: Tables) -> Path | None:
    """Of a model's heads, tuned or built in, the one that was fitted on the most text."""
    found = []
    for file in *store.root.glob(f"{HEADS}/*/{HEAD_FILE}"), *_SHIPPED.glob("*.safetensors"):
        with _skipping_unusable():
            head = head_file.read(file, "signature")
            if _likeness(head, tables) >= SAME_MODEL:
                found.append((head.tokens, file))
    return max(found)[1] if found else None


def _fits(shape: HeadShape, tables: Tables) -> bool:
    geometry = tables.geometry
    same = (shape.hidden_size, shape.layers) == (geometry.hidden_size, len(geometry.mixers))
    return same and shape.vocabulary == tables.vocabulary


def _likeness(head: HeadWeights, tables: Tables) -> float:
    if not _fits(head.shape, tables) or "signature" not in head.tensors:
        return 0
    return tables.likeness(head.tensors["signature"])


@contextmanager
def _skipping_unusable() -> Iterator[None]:
    try:
        yield
    except PipelineError as error:
        log.info("A drafter that is on disk is not used: %s", error)
