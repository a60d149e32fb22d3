"""A whole run: writing text, fitting a head on it, and timing the result."""

import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.api.llm import StaticLLMPipeline
from pipeline.device.call_out import CallOutExecutor
from pipeline.device.memory import Memory
from pipeline.device.tables import Tables
from pipeline.drafting import head_file
from pipeline.drafting.choice import HEAD_FILE, HEADS, best_head
from pipeline.drafting.head_file import HeadWeights
from pipeline.errors import InvalidInput, ModelUnavailable
from pipeline.graph.draft_head import HeadShape
from pipeline.store import Store, digest
from pipeline.store.failures import explaining_failures
from pipeline.tuning.corpus import Corpus, write
from pipeline.tuning.schedule import Progress, Schedule, check_torch, exclusive_lock
from pipeline.tuning.trial import Trial, try_head

_WRITING_SHARE, _FITTING_SHARE = 0.62, 0.36  # of the time. The trial has the rest.
_DISK_SHARE = 0.5  # of what is free, at most, for the hidden states
_MOST_EPOCHS = 8
_WRITING_ROWS = 64
_FITTING_BYTES, _BYTES_PER_CHANNEL = 1 << 30, 1 << 20  # torch and a batch; weights and optimiser

TIMING = "Timing"  # the progress label after the head has been stored


@dataclass(frozen=True)
class Tuned:
    model: str
    file: Path
    tokens: int  # that the head was fitted on, in all its runs
    is_new: bool  # or else the fit was no better than the head that the model has
    trial: Trial


def tune(options: dict[str, Any], minutes: float, seed: int, progress: Progress) -> Tuned:
    """Improves the model's head, or makes its first. ``options`` are the pipeline's.

    Goes on from an interrupted run with the same seed.
    """
    check_torch("Fitting a draft head")
    options = options | {"device": "CPU"}
    writing: dict[str, Any] = options | {"speculate": False, "prefill_rows": _WRITING_ROWS}
    trial_seconds = 60 * minutes * (1 - _WRITING_SHARE - _FITTING_SHARE)
    with StaticLLMPipeline(**writing) as llm:
        name, store, key = llm.name, llm._store, llm._files.fingerprint(llm._store)
        with _work_folder(store, key, seed, name) as folder:
            run = _Run(llm, folder, minutes, seed, progress)
            file = _keep(head, store, key, name) if (head := run.head()) else run.earlier_file
            shutil.rmtree(folder)
    assert file
    tokens = head_file.read(file, "signature").tokens
    progress(TIMING, 60 * minutes - trial_seconds)
    with StaticLLMPipeline(**options, draft=file) as drafting:
        return Tuned(name, file, tokens, head is not None, try_head(drafting, trial_seconds))


class _Run:
    def __init__(
        self, llm: StaticLLMPipeline, folder: Path, minutes: float, seed: int, progress: Progress
    ) -> None:
        self._llm, self._folder, self._minutes, self._progress = llm, folder, minutes, progress
        with llm._driver.between_steps() as engine:
            executor = engine.executor
        assert isinstance(executor, CallOutExecutor)
        self._tables, geometry = Tables(executor.graphs, executor.weights), executor.graphs.geometry
        size, layers = geometry.hidden_size, len(geometry.mixers)
        heads = 16 if size > 2048 else 8 if size > 256 else 2
        taps = (layers // 2, layers * 13 // 16, layers)
        self._shape = HeadShape(
            size, layers, self._tables.vocabulary, taps, heads, heads // 2, 64, 128, epsilon=1e-6
        )
        self._earlier, self._earlier_tokens = None, 0
        self.earlier_file = best_head(llm._store, self._tables)
        if self.earlier_file:
            with suppress(InvalidInput):
                self._earlier = head_file.read(self.earlier_file)
                self._shape, self._earlier_tokens = self._earlier.shape, self._earlier.tokens
        executor.tap(self._shape.taps)
        if (needed := _FITTING_BYTES + size * _BYTES_PER_CHANNEL) > Memory.now().available:
            raise ModelUnavailable(
                f"Fitting a head for {llm.name} needs {needed / 1e9:.1f} GB of free memory. "
                "Close other programs."
            )
        self._seed, self._schedule = seed, Schedule(folder, progress)
        self._corpus = Corpus(folder, size, self._schedule.state.rows)
        if self._corpus.rows < self._schedule.state.rows:
            self._schedule.note(rows=self._corpus.rows, fitting_seconds=0)

    def head(self) -> HeadWeights | None:
        """None if it is no better than the earlier one."""
        self._write(60 * self._minutes * _WRITING_SHARE)
        self._llm.close()  # frees its memory for fitting
        return self._fit(60 * self._minutes * _FITTING_SHARE)

    def _write(self, seconds: float) -> None:
        corpus, state = self._corpus, self._schedule.state
        room = _DISK_SHARE * (shutil.disk_usage(self._folder).free / corpus.row_bytes + corpus.rows)
        began = time.monotonic() - state.writing_seconds
        seed = f"{self._seed} {self._earlier_tokens + corpus.rows}"  # so that no text comes twice
        with closing(write(self._llm, corpus, seed)) as replies:
            while not corpus.rows or (
                self._schedule.state.writing_seconds < seconds and corpus.rows < room
            ):
                next(replies)
                spent = time.monotonic() - began
                self._schedule.note(rows=corpus.rows, writing_seconds=spent, fitting_seconds=0)
                self._progress(f"Writing ({corpus.rows:,} tokens)", spent)

    def _fit(self, seconds: float) -> HeadWeights | None:
        from pipeline.tuning.fitting import Fit  # torch loads after the model is freed

        checkpoint = self._folder / f"fit-after-{self._earlier_tokens}.pt"
        fit = Fit(self._shape, self._corpus, self._tables, self._seed, self._earlier)
        earlier_score = fit.score() if self._earlier else None
        self._schedule.fit(fit, checkpoint, seconds, _MOST_EPOCHS)
        if earlier_score is not None and not fit.score() > earlier_score:  # NaN is no better
            return None
        made_with = {"model": self._llm.name, "seed": self._seed, "minutes": self._minutes}
        made_with |= {
            "tokens": self._earlier_tokens + self._schedule.state.rows,
            "epochs": round(fit.epochs, 1),
        }
        return fit.head(made_with | {"after": self._earlier and self._earlier.made_with})


def _keep(head: HeadWeights, store: Store, model_key: object, name: str) -> Path:
    """Stores the head, and removes this model's heads that were fitted on no more text."""
    label = f"{name}: draft head {digest(model_key)[:8]}"
    earlier = [entry.path for entry in store.entries() if entry.label == label]
    folder = store.fetch(
        HEADS,
        [model_key, time.time()],
        lambda folder: head_file.write(folder / HEAD_FILE, head),
        label=label,
    )
    for path in earlier:
        with suppress(InvalidInput):
            if head_file.read(path / HEAD_FILE, "signature").tokens <= head.tokens:
                store.remove(path)
    return folder / HEAD_FILE


@contextmanager
def _work_folder(store: Store, model_key: object, seed: int, name: str) -> Iterator[Path]:
    folder = store.root / ".tuning" / digest([model_key, seed])
    with explaining_failures(store.root):
        folder.mkdir(parents=True, exist_ok=True)
        with exclusive_lock(folder.with_name(f"{digest(model_key)}.lock"), f"tuning {name}"):
            yield folder
