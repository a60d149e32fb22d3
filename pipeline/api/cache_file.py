"""The container of a saved conversation: a safetensors file with a version and a checksum."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from pipeline.errors import InvalidInput, StorageError
from pipeline.store import ScratchFolder
from pipeline.store.renaming import put_in_place

FORMAT = "static-llm-pipeline.conversation"
VERSION = 1

Metadata = dict[str, str]
Tensors = dict[str, np.ndarray]


def write(path: str | Path, metadata: Metadata, tensors: Tensors) -> None:
    """Replaces ``path`` in one step, or leaves it as it was. ``tensors`` must be contiguous."""
    metadata = metadata | {"format": FORMAT, "version": str(VERSION)}
    metadata["checksum"] = _checksum(metadata, tensors)
    try:
        target = _resolved(path)
        _check_replaceable(target)
        with _temporary_in(target.parent) as draft:
            save_file(tensors, draft, metadata)
            draft.chmod(0o600)
            with draft.open("rb+") as stream:
                os.fsync(stream.fileno())
            put_in_place(draft, target)
    except (OSError, SafetensorError) as error:
        raise StorageError(
            f"Cannot save to {path}: {_cause(error)}. Choose a folder that exists, has room and "
            "may be written to."
        ) from error


def read(path: str | Path) -> tuple[Metadata, Tensors]:
    """The file's content. Raises unless its format, version and checksum are right."""
    try:
        source = _resolved(path)
        if source.exists() and not source.is_file():
            raise InvalidInput(f"{path} is not a file. Give the path of a saved conversation.")
        source.open("rb").close()  # safetensors reports every failure to open as a missing file
        with safe_open(source, "numpy") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {_cause(error)}.") from error
    except (SafetensorError, TypeError, AttributeError) as error:  # the last two: an unknown type
        raise InvalidInput(
            f"{path} is not a saved conversation, or it is truncated or damaged. Use another copy."
        ) from error
    if metadata.pop("checksum", None) != _checksum(metadata, tensors):
        raise damaged(path)
    return metadata, tensors


def damaged(path: str | Path) -> InvalidInput:
    return InvalidInput(f"{path} has been altered or damaged since it was saved. Use another copy.")


@contextmanager
def _temporary_in(parent: Path) -> Iterator[Path]:
    """A temporary path in a private folder, so that no other user can read the new file."""
    folder = ScratchFolder(parent, ".saving-")
    try:
        yield folder.path / "draft"
    finally:
        folder.remove()


def _resolved(path: str | Path) -> Path:
    """Follows links, so that saving replaces the file and not a link to it."""
    try:
        return Path(os.path.realpath(path))
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{path!r:.80} is not a file's path.") from error


def _check_format(path: str | Path, metadata: Metadata) -> None:
    if metadata.get("format") != FORMAT:
        raise InvalidInput(f"{path} is a safetensors file, but not a saved conversation.")
    if (version := metadata.get("version")) != str(VERSION):
        raise InvalidInput(
            f"{path} has format version {version!s:.20}, and this release reads version "
            f"{VERSION}. If a newer release saved it, upgrade."
        )


def _check_replaceable(target: Path) -> None:
    """Only an empty file or a saved conversation is overwritten, in case the path is mistyped."""
    if not target.exists():
        return
    if not (target.is_file() and (target.stat().st_size == 0 or _is_conversation(target))):
        raise InvalidInput(
            f"{target} exists and is not a saved conversation. Choose another name, or remove it."
        )
    if not os.access(target, os.W_OK):
        raise StorageError(f"{target} is read-only. Choose another name, or remove it.")


def _is_conversation(file: Path) -> bool:
    try:
        with safe_open(file, "numpy") as opened:
            return (opened.metadata() or {}).get("format") == FORMAT
    except SafetensorError:
        return False


def _checksum(metadata: Mapping[str, str], tensors: Tensors) -> str:
    """SHA-256, which CPUs accelerate, of the metadata and every tensor's type, shape and data."""
    described = {name: [array.dtype.name, array.shape] for name, array in tensors.items()}
    checksum = hashlib.sha256(json.dumps([metadata, described], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum.update(tensors[name].reshape(-1).data)
    return checksum.hexdigest()


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
