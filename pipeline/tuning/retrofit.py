"""A whole retrofit: indexing the documents, fitting RETRO's layers, and scoring the result."""

import logging
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.device.cpu import cpu_profile
from pipeline.device.memory import Memory
from pipeline.errors import (
    InvalidInput,
    ModelUnavailable,
    NumericalError,
    StorageError,
    UnsupportedModel,
)
from pipeline.graph.retro_file import LAYERS_FILE, Retrofit, folder_of
from pipeline.graph.spec import RetroShape
from pipeline.retrieval.embedder import Embedder
from pipeline.retrieval.passages import PADDING, Passages, chunks_of, write_passages
from pipeline.sources import ModelFiles
from pipeline.store import Store, digest
from pipeline.store.renaming import put_in_place
from pipeline.text.tokenizer import Tokenizer
from pipeline.tuning.schedule import Progress, Schedule, check_torch, exclusive_lock

log = logging.getLogger(__name__)

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SCORING = "Scoring"  # the progress label after the result has been written

# These add attention's result straight to the residual stream.
_FAMILIES = ("llama", "mistral", "phi3", "qwen2", "qwen3")
_WIDTH, _HEADS, _NEIGHBOURS, _CHUNK = 256, 4, 2, 32
_LEAST_DOCUMENTS = 4
_HELD_OUT_EVERY, _MOST_HELD_OUT = 10, 100
_SCORING_SHARE, _LEAST_FITTING_SHARE = 0.05, 0.5  # of the time
_MOST_EPOCHS = 2
_LEAST_TRIALS, _SIGNIFICANT = 10, 3  # held-out documents, and standard errors
_CHUNKS_AT_ONCE = 1024
_FITTING_BYTES = 2 << 30  # torch and a batch
_LINK_BYTES = 160  # for a chunk, in the index. It is in memory twice while it is saved.
_WORK = ".unfinished"


@dataclass(frozen=True)
class Retrofitted:
    model: str
    documents: int
    tokens: int
    losses: np.ndarray  # [held-out windows, 3]: with their neighbours, with others, and with none
    ran_out_of_time: bool

    @property
    def verdict(self) -> str:
        gains = self.losses[:, 1:] - self.losses[:, :1]
        if len(gains) < _LEAST_TRIALS:
            return "Those are too few to tell whether the neighbours help."
        errors = gains.std(axis=0, ddof=1) / len(gains) ** 0.5
        if (gains.mean(axis=0) > _SIGNIFICANT * errors).all():
            return "The neighbours help."
        more = "documents or --minutes" if self.ran_out_of_time else "documents"
        return f"That does not show that the neighbours help. More {more} may."


def retrofit(
    options: dict[str, Any],
    documents: Iterable[tuple[str, str]],
    out: str | Path,
    embedder: str,
    minutes: float,
    seed: int,
    progress: Progress,
) -> Retrofitted:
    """Resumes an interrupted run. ``options`` name the model. A document is ``(name, text)``."""
    check_torch("Retrofitting a model")
    folder, store = folder_of(out), Store(options["cache_dir"])
    _check_unused(folder)
    texts = _distinct(documents)
    files = cpu_profile({}).obtain(options["model"], options["weights"], store)
    _check_model(files)
    tokenizer = Tokenizer(files, store)
    chunks = {
        name: chunks_of(tokenizer.encode(text, False), _CHUNK) for name, text in texts.items()
    }
    long = [number for number, each in enumerate(chunks.values()) if len(each) > 1]
    if len(long) < _LEAST_DOCUMENTS:
        raise InvalidInput(
            f"Retrofitting needs at least {_LEAST_DOCUMENTS} different documents of more than "
            f"{_CHUNK} tokens, as each is predicted from the others. There are {len(long)}."
        )
    count = min(len(long) // _HELD_OUT_EVERY + 1, _MOST_HELD_OUT)
    held_out = sorted(np.random.default_rng(seed).choice(long, count, replace=False).tolist())
    embedder = str(path) if (path := folder_of(embedder)).is_dir() else embedder
    contents = {name: sha256(each.tobytes()).hexdigest() for name, each in chunks.items()}
    key = digest([files.fingerprint(store), contents, embedder, seed])

    with _work_folder(folder, key) as work:
        schedule, seconds = Schedule(work, progress), 60 * minutes
        if not (work / "indexed").exists():
            with Embedder(embedder, "CPU", cache_dir=options["cache_dir"]) as model:
                _check_memory(
                    sum(map(len, chunks.values())) * 2 * (model.size + _LINK_BYTES), "The index"
                )
                vectors = _embed(chunks, model, tokenizer, work, schedule)
                write_passages(folder, chunks, vectors, model, embedder)
                del vectors
            (work / "indexed").touch()

        from pipeline.tuning.retro_fitting import RetroFit, load_frozen  # torch is slow to import

        assert files.checkpoint
        began, shape = time.monotonic(), _shape_for(files)
        passages = Passages(folder, shape)
        fit = RetroFit(shape, load_frozen(files.checkpoint), passages, set(held_out), seed)
        spent = schedule.state.writing_seconds + time.monotonic() - began
        left = max(seconds * (1 - _SCORING_SHARE) - spent, seconds * _LEAST_FITTING_SHARE)
        schedule.fit(fit, work / "fit.pt", left, _MOST_EPOCHS)
        tensors = fit.network.tensors()
        if not all(np.isfinite(each).all() for each in tensors.values()):
            raise NumericalError
        made_with = {"model": files.name, "seed": seed, "minutes": minutes, "held_out": held_out}
        made_with["epochs"] = round(fit.epochs, 2)
        done = Retrofit(shape, tensors, fit.signature, made_with, folder / LAYERS_FILE)
        done.write(draft := work / LAYERS_FILE)
        put_in_place(draft, done.file)

    losses, began = [], time.monotonic()
    for trial in fit.trials():
        losses.append(trial)
        progress(SCORING, seconds * (1 - _SCORING_SHARE) + (spent := time.monotonic() - began))
        if spent > seconds * _SCORING_SHARE and len(losses) >= _LEAST_TRIALS:
            break
    tokens = sum(int((each != PADDING).sum()) for each in chunks.values())
    return Retrofitted(files.name, len(chunks), tokens, np.array(losses), fit.epochs < _MOST_EPOCHS)


def _distinct(documents: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Drops duplicate texts, since a document could otherwise retrieve its own copy."""
    names: dict[str, str] = {}
    for name, text in documents:
        names.setdefault(text, name)
    return {name: text for text, name in names.items()}


def _check_unused(folder: Path) -> None:
    if (
        folder.exists()
        and not (folder / _WORK).is_dir()
        and (folder.is_file() or any(folder.iterdir()))
    ):
        raise InvalidInput(f"{folder} is in use. Give a new or an empty folder for the result.")


def _check_model(files: ModelFiles) -> None:
    if files.config.get("model_type") not in _FAMILIES:
        raise UnsupportedModel(
            f"{files.name} is a {files.config.get('model_type')} model. These families can be "
            f"retrofitted: {', '.join(_FAMILIES)}."
        )
    if files.checkpoint is None:
        raise ModelUnavailable(
            f"Retrofitting runs {files.name} in torch. Give its transformers checkpoint; the "
            "result then serves its IR too."
        )
    config = files.config
    size, inner = config["hidden_size"], config["intermediate_size"]
    parameters = size * (
        config["num_hidden_layers"] * (4 * size + 3 * inner) + config["vocab_size"]
    )
    _check_memory(_FITTING_BYTES + 4 * parameters, f"Retrofitting {files.name}")


def _check_memory(needed: int, what: str) -> None:
    if needed > Memory.now().available:
        raise ModelUnavailable(
            f"{what} needs {needed / 1e9:.1f} GB of free memory. Close other programs, or choose "
            "a smaller model or fewer documents."
        )


def _shape_for(files: ModelFiles) -> RetroShape:
    from pipeline.tuning.retro_network import layers_for

    size, vocabulary, layers = (
        files.config[n] for n in ("hidden_size", "vocab_size", "num_hidden_layers")
    )
    width = min(_WIDTH, size // (2 * _HEADS) * 2 * _HEADS)
    return RetroShape(
        size, vocabulary, layers_for(layers), width, _HEADS, _NEIGHBOURS, _CHUNK, 2 * _CHUNK
    )


def _embed(
    documents: dict[str, np.ndarray],
    embedder: Embedder,
    tokenizer: Tokenizer,
    work: Path,
    schedule: Schedule,
) -> np.ndarray:
    chunks, file = np.concatenate(list(documents.values())), work / "vectors"
    mode: Any = "r+" if schedule.state.rows else "w+"
    vectors = np.memmap(file, np.float16, mode, shape=(len(chunks), embedder.size))
    began = time.monotonic() - schedule.state.writing_seconds
    for start in range(schedule.state.rows, len(chunks), _CHUNKS_AT_ONCE):
        batch = chunks[start : start + _CHUNKS_AT_ONCE]
        texts = [tokenizer.decode(each[each != PADDING].tolist()) for each in batch]
        vectors[start : start + len(batch)] = embedder.embed(texts, truncate=True)
        vectors.flush()
        schedule.note(rows=start + len(batch), writing_seconds=time.monotonic() - began)
        schedule.progress(
            f"Indexing ({schedule.state.rows / len(chunks):.0%})", time.monotonic() - began
        )
    return vectors


@contextmanager
def _work_folder(folder: Path, key: str) -> Iterator[Path]:
    """A locked folder for this run. Those of runs with another ``key`` are deleted."""
    work = folder / _WORK / key
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # it will hold the documents' text
        work.mkdir(parents=True, exist_ok=True)
        with exclusive_lock(work.parent / "lock", f"writing to {folder}"):
            for other in work.parent.iterdir():
                if other.is_dir() and other != work:
                    log.info("The documents or the options have changed. Starting afresh.")
                    shutil.rmtree(other)
            yield work
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror}.") from error
    shutil.rmtree(work.parent, ignore_errors=True)
