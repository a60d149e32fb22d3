"""What every fit shares: its time limit, its progress, and going on after an interruption."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from filelock import FileLock

from pipeline.errors import MissingExtra, StorageError
from pipeline.store.renaming import put_in_place

if TYPE_CHECKING:
    from pipeline.tuning.optimiser import Optimiser

_LEAST_TORCH = [2, 14]
_CHECKPOINT_SECONDS = 60

Progress = Callable[[str, float], None]  # what is being done, and the seconds that are spent


class Fitting(Protocol):
    optimiser: Optimiser

    @property
    def epochs(self) -> float: ...

    def step(self, done: float) -> str:
        """Trains on one batch, with ``done`` from 0 to 1. Returns a status to display."""


@dataclass(frozen=True)
class _State:
    rows: int = 0  # of the data, which is written first
    writing_seconds: float = 0
    fitting_seconds: float = 0


class Schedule:
    """Keeps in ``folder`` how far a run has come."""

    def __init__(self, folder: Path, progress: Progress) -> None:
        self._file, self.progress = folder / "state.json", progress
        try:
            self.state = _State(**json.loads(self._file.read_bytes()))
        except FileNotFoundError, TypeError, ValueError:  # a power cut can leave it empty
            self.state = _State()

    def note(self, **changes: Any) -> None:
        """Updates the state, and saves it atomically."""
        self.state = replace(self.state, **changes)
        draft = self._file.with_suffix(".new")
        draft.write_text(json.dumps(asdict(self.state)), "utf-8")
        put_in_place(draft, self._file)

    def fit(self, fit: Fitting, checkpoint: Path, seconds: float, most_epochs: float) -> None:
        spent = self.state.fitting_seconds
        if spent and not fit.optimiser.restore(checkpoint):
            self.note(fitting_seconds=(spent := 0))
        began = time.monotonic() - spent
        while (done := max(spent / seconds, fit.epochs / most_epochs)) < 1:
            outcome = fit.step(done)
            spent = time.monotonic() - began
            self.progress(f"Fitting ({outcome})", self.state.writing_seconds + spent)
            if spent - self.state.fitting_seconds > _CHECKPOINT_SECONDS:
                fit.optimiser.save(draft := checkpoint.with_suffix(".new"))
                put_in_place(draft, checkpoint)
                self.note(fitting_seconds=spent)


def check_torch(task: str) -> None:
    if not find_spec("torch") or [*map(int, version("torch").split(".")[:2])] < _LEAST_TORCH:
        raise MissingExtra(task, "export")


@contextmanager
def exclusive_lock(lock_file: Path, doing: str) -> Iterator[None]:
    try:
        lock = FileLock(lock_file).acquire(blocking=False)
    except TimeoutError:
        raise StorageError(f"Another process is {doing}.") from None
    with lock:
        yield
