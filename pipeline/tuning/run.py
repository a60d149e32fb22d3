"""A whole run: writing text, fitting a head on it, and timing the result."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock

from pipeline.api.llm import StaticLLMPipeline
from pipeline.device.call_out import CallOutExecutor
from pipeline.device.memory import Memory
from pipeline.device.tables import Tables
from pipeline.drafting import head_file
from pipeline.drafting.choice import HEAD_FILE, HEADS, best_head
from pipeline.drafting.head_file import HeadWeights
from pipeline.errors import InvalidInput, MissingExtra, ModelUnavailable, StorageError
from pipeline.graph.draft_head import HeadShape
from pipeline.store import Store, digest
from pipeline.store.failures import explaining_failures
from pipeline.store.renaming import put_in_place
from pipeline.tuning.corpus import Corpus, write
from pipeline.tuning.trial import Trial, try_head

_WRITING_SHARE, _FITTING_SHARE = 0.62, 0.36  # of the time. The trial has the rest.
_DISK_SHARE = 0.5  # of what is free, at most, for the hidden states
_LEAST_TORCH = [2, 14]
_MOST_EPOCHS = 8
_CHECKPOINT_SECONDS = 60
_WRITING_ROWS = 64
_FITTING_BYTES, _BYTES_PER_CHANNEL = 1 << 30, 1 << 20  # torch and a batch; weights and optimiser

TIMING = "Timing"  # by then the head is stored

Progress = Callable[[str, float], None]  # what is being done, and the seconds that are spent


@dataclass(frozen=True)
class Tuned:
    model: str
    file: Path
    tokens: int  # that the head was fitted on, in all its runs
    is_new: bool  # or else the fit was no better than the head that the model has
    trial: Trial


@dataclass(frozen=True)
class _State:
    """How far a run has come."""

    rows: int = 0
    writing_seconds: float = 0
    fitting_seconds: float = 0

    @classmethod
    def read(cls, file: Path) -> _State:
        try:
            return cls(**json.loads(file.read_bytes()))
        except FileNotFoundError, ValueError:  # a power cut can leave it empty
            return cls()

    def save(self, file: Path) -> None:
        (draft := file.with_suffix(".new")).write_text(json.dumps(asdict(self)), "utf-8")
        put_in_place(draft, file)


def tune(options: dict[str, Any], minutes: float, seed: int, progress: Progress) -> Tuned:
    """Improves the model's head, or makes its first. ``options`` are the pipeline's.

    Goes on from an interrupted run with the same seed.
    """
    if not find_spec("torch") or [*map(int, version("torch").split(".")[:2])] < _LEAST_TORCH:
        raise MissingExtra("Fitting a draft head", "export")
    options = options | {"device": "CPU"}
    writing: dict[str, Any] = options | {"speculate": False, "prefill_rows": _WRITING_ROWS}
    seconds = 60 * minutes * (1 - _WRITING_SHARE - _FITTING_SHARE)
    with StaticLLMPipeline(**writing) as llm:
        name, store, key = llm.name, llm._store, llm._files.fingerprint(llm._store)
        with _work_folder(store, key, seed, name) as folder:
            run = _Run(llm, folder, minutes, seed, progress)
            file = _keep(head, store, key, name) if (head := run.head()) else run.earlier_file
            shutil.rmtree(folder)
    assert file
    tokens = head_file.read(file, "signature").tokens
    progress(TIMING, 60 * minutes - seconds)
    with StaticLLMPipeline(**options, draft=file) as drafting:
        return Tuned(name, file, tokens, head is not None, try_head(drafting, seconds))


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
        self._seed, self._state = seed, _State.read(folder / "state.json")
        self._corpus = Corpus(folder, size, self._state.rows)
        if self._corpus.rows < self._state.rows:
            self._note(rows=self._corpus.rows, fitting_seconds=0)

    def head(self) -> HeadWeights | None:
        """None if it is no better than the earlier one."""
        self._write(60 * self._minutes * _WRITING_SHARE)
        self._llm.close()  # its memory is for fitting now
        return self._fit(60 * self._minutes * _FITTING_SHARE)

    def _write(self, seconds: float) -> None:
        corpus, state = self._corpus, self._state
        room = _DISK_SHARE * (shutil.disk_usage(self._folder).free / corpus.row_bytes + corpus.rows)
        began = time.monotonic() - state.writing_seconds
        seed = f"{self._seed} {self._earlier_tokens + corpus.rows}"  # so that no text comes twice
        with closing(write(self._llm, corpus, seed)) as replies:
            while not corpus.rows or (self._state.writing_seconds < seconds and corpus.rows < room):
                next(replies)
                spent = time.monotonic() - began
                self._note(rows=corpus.rows, writing_seconds=spent, fitting_seconds=0)
                self._progress(f"Writing ({corpus.rows:,} tokens)", spent)

    def _fit(self, seconds: float) -> HeadWeights | None:
        from pipeline.tuning.fitting import Fit  # only now, for torch's memory

        state, spent = self._state, self._state.fitting_seconds
        checkpoint = self._folder / f"fit-after-{self._earlier_tokens}.pt"
        fit = Fit(self._shape, self._corpus, self._tables, self._seed, self._earlier)
        earlier_score = fit.score() if self._earlier else None
        if spent and not fit.restore(checkpoint):
            self._note(fitting_seconds=(spent := 0))
        began = time.monotonic() - spent
        while (done := max(spent / seconds, fit.epochs / _MOST_EPOCHS)) < 1:
            right = fit.step(done)
            spent = time.monotonic() - began
            self._progress(f"Fitting ({right:.0%} right)", state.writing_seconds + spent)
            if spent - self._state.fitting_seconds > _CHECKPOINT_SECONDS:
                fit.save(draft := checkpoint.with_suffix(".new"))
                put_in_place(draft, checkpoint)
                self._note(fitting_seconds=spent)
        if earlier_score is not None and not fit.score() > earlier_score:  # NaN is no better
            return None
        made_with = {"model": self._llm.name, "seed": self._seed, "minutes": self._minutes}
        made_with |= {"tokens": self._earlier_tokens + state.rows, "epochs": round(fit.epochs, 1)}
        return fit.head(made_with | {"after": self._earlier and self._earlier.made_with})

    def _note(self, **changes: Any) -> None:
        self._state = replace(self._state, **changes)
        self._state.save(self._folder / "state.json")


def _keep(head: HeadWeights, store: Store, model_key: object, name: str) -> Path:
    """Replaces the heads of these weights that were fitted on less text."""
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
        try:
            lock = FileLock(folder.with_name(f"{digest(model_key)}.lock")).acquire(blocking=False)
        except TimeoutError:
            raise StorageError(f"Another process is tuning {name}.") from None
        with lock:
            yield folder
