"""The on-disk cache: folders that are built once, under a lock, and appear all at once."""

import errno
import hashlib
import json
import logging
import math
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from pipeline.errors import InvalidInput, StorageError

if TYPE_CHECKING:
    from filelock import BaseFileLock

log = logging.getLogger(__name__)

DEFAULT_LIMIT_GB = 20
# Making these again takes minutes and packages that may be gone, so only the user removes them.
KEPT_KINDS = frozenset({"exports"})
_MANIFEST = ".entry.json"
_NEARLY_FULL_BYTES = 8 << 20


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    label: str
    size: int  # bytes
    last_used: float  # seconds since the epoch


class Store:
    """Entries live in ``root/kind/digest``, beside the hidden folders for locks and builds."""

    def __init__(self, root: str | Path | None = None) -> None:
        if not isinstance(root, str | os.PathLike | None):
            raise InvalidInput(f"cache_dir must be the path of a folder, not {root!r}.")
        root = root or os.environ.get("PIPELINE_CACHE")
        root = root or platformdirs.user_cache_path("static-llm-pipeline", appauthor=False)
        self.root = Path(root).expanduser().absolute()
        self.limit_bytes = _limit_bytes()
        self._in_use: set[Path] = set()  # the caller may read these at any time

    def find(self, kind: str, key: object) -> Path | None:
        """The folder for ``key`` if it is there and whole."""
        folder = self.root / kind / digest(key)
        if not _is_whole(folder):
            return None
        with suppress(OSError):  # a read-only cache still serves what it has
            now = time.time_ns()
            os.utime(folder / _MANIFEST, ns=(now, now))
        self._in_use.add(folder)
        return folder

    def fetch(self, kind: str, key: object, build: Callable[[Path], None], *, label: str) -> Path:
        """The folder for the JSON-able ``key``, which ``build(empty_folder)`` fills if need be."""
        if found := self.find(kind, key):
            return found
        folder = self.root / kind / digest(key)
        with self._explaining_failures(), self._locked(folder.name, waiting_for=label):
            if found := self.find(kind, key):
                return found
            self._sweep(own=folder.name)
            self._build(folder, build, label)
            self._in_use.add(folder)
            self._evict()
        return folder

    def entries(self) -> list[Entry]:
        """Every entry, least recently used first."""
        found = []
        for manifest in self.root.glob(f"[!.]*/*/{_MANIFEST}"):
            folder = manifest.parent
            with suppress(OSError):  # another process has just removed it
                label, _ = _read_manifest(folder) or ("damaged entry", {})
                size = sum(_file_sizes(folder).values())
                last_used = manifest.stat().st_mtime
                found.append(Entry(folder, folder.parent.name, label, size, last_used))
        return sorted(found, key=lambda entry: entry.last_used)

    def remove(self, folder: Path) -> None:
        """Delete an entry. Windows refuses while a file is mapped; the entry then stays whole."""
        if folder.resolve().parent.parent != self.root.resolve():
            raise InvalidInput(f"{folder} is not an entry of the cache in {self.root}.")
        doomed = self._scratch(folder.name)
        try:
            doomed.parent.mkdir(exist_ok=True)
            folder.rename(doomed)
        except FileNotFoundError:
            return
        except OSError as error:
            log.info("Cannot remove %s, which may be in use: %s", folder, error.strerror)
            return
        shutil.rmtree(doomed, ignore_errors=True)  # a later sweep takes what is left

    def content_hash(self, file: Path) -> str:
        """SHA-256 of a file, which is read in full only if it has changed since the last time."""
        memo = self.root / ".hashes" / digest(str(file.resolve()))
        stamp = _change_stamp(file)
        with suppress(OSError, ValueError):
            known_stamp, known_hash = json.loads(memo.read_bytes())
            if known_stamp == stamp:
                return known_hash
        settled = _has_settled(file)
        with file.open("rb") as stream:
            content_hash = hashlib.file_digest(stream, "sha256").hexdigest()
        if settled:
            with suppress(OSError):  # a memo that is missing or cut short only costs time
                memo.parent.mkdir(parents=True, exist_ok=True)
                memo.write_text(json.dumps([stamp, content_hash]), encoding="utf-8")
        return content_hash

    def _build(self, folder: Path, build: Callable[[Path], None], label: str) -> None:
        scratch = self._scratch(folder.name)
        scratch.mkdir(parents=True)
        try:
            with self._explaining_failures():  # now, while a full disk is still full
                build(scratch)
                _seal(scratch, label)
            folder.parent.mkdir(exist_ok=True)
            self.remove(folder)
            scratch.rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _scratch(self, name: str) -> Path:
        return self.root / ".partial" / f"{name}-{uuid.uuid4().hex[:8]}"

    def _sweep(self, own: str) -> None:
        """Delete what killed builds left. A build that is alive holds its entry's lock."""
        for leftover in self.root.glob(".partial/*"):
            name = leftover.name.partition("-")[0]
            if name == own:
                shutil.rmtree(leftover, ignore_errors=True)
                continue
            with suppress(TimeoutError), self._lock(name).acquire(blocking=False):
                shutil.rmtree(leftover, ignore_errors=True)

    def _evict(self) -> None:
        derived = [entry for entry in self.entries() if entry.kind not in KEPT_KINDS]
        excess = sum(entry.size for entry in derived) - self.limit_bytes
        for entry in derived:
            if excess <= 0:
                return
            if entry.path not in self._in_use:
                self.remove(entry.path)
                excess -= 0 if entry.path.exists() else entry.size

    def _lock(self, name: str) -> "BaseFileLock":
        from filelock import FileLock  # slow to import, and a warm start takes no lock

        (self.root / ".locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.root / ".locks" / name)

    @contextmanager
    def _locked(self, name: str, waiting_for: str) -> Iterator[None]:
        lock = self._lock(name)
        try:
            lock.acquire(blocking=False)
        except TimeoutError:
            log.info("Waiting for another process that is preparing %s...", waiting_for)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        elsewhere = "or choose another folder with PIPELINE_CACHE or --cache-dir."
        try:
            yield
        except StorageError:
            raise
        except Exception as error:
            if is_disk_full(error, self.root):
                raise StorageError(
                    f"The disk that holds {self.root} is full. Free some space, {elsewhere}"
                ) from error
            if isinstance(error, OSError):
                raise StorageError(
                    f"Cannot write to the cache in {self.root} ({error}). Check its permissions "
                    f"and close programs that use it, {elsewhere}"
                ) from error
            raise


def digest(key: object) -> str:
    """A short name for a JSON-able key. Windows limits the length of a path."""
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]


def is_disk_full(error: BaseException, folder: Path) -> bool:
    """Native libraries report a failed write without its errno, so look for other signs too."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return True
    if "iostream" in str(error):  # from OpenVINO, which has by then deleted what it wrote
        return True
    return folder.is_dir() and shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES


def _limit_bytes() -> float:
    text = os.environ.get("PIPELINE_CACHE_LIMIT_GB") or str(DEFAULT_LIMIT_GB)
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    if not gigabytes >= 0:
        raise InvalidInput(f"PIPELINE_CACHE_LIMIT_GB must be a number of gigabytes, not {text!r}.")
    return gigabytes * 1e9


def _file_sizes(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != _MANIFEST)
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def _seal(folder: Path, label: str) -> None:
    """Record what the entry holds, and flush it so that a power cut cannot leave it hollow."""
    sizes = _file_sizes(folder)
    for name in sizes:
        with (folder / name).open("rb+") as stream:
            os.fsync(stream.fileno())
    manifest = json.dumps({"label": label, "sizes": sizes})
    (folder / _MANIFEST).write_text(manifest, encoding="utf-8")


def _read_manifest(folder: Path) -> tuple[str, dict[str, int]] | None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        return manifest["label"], dict(manifest["sizes"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _is_whole(folder: Path) -> bool:
    manifest = _read_manifest(folder)
    if manifest is None:
        return False
    try:
        return all((folder / name).stat().st_size == size for name, size in manifest[1].items())
    except OSError:
        return False


def _change_stamp(file: Path) -> str:
    """Changes whenever the file does.

    On Windows a copy over a file can keep every field of its status, hence the samples.
    """
    status = file.stat()
    samples = hashlib.sha256()
    with file.open("rb", buffering=0) as stream:
        for part in range(16):
            stream.seek(status.st_size * part // 16)
            samples.update(stream.read(4096))
    times = [status.st_mtime_ns, status.st_ctime_ns]
    return digest([status.st_size, status.st_ino, times, samples.hexdigest()])


def _has_settled(file: Path) -> bool:
    """Whether a further write would get a later time stamp: file systems' clocks are coarse."""
    status = file.stat()
    tick = 0.05 if status.st_mtime_ns % 10**9 else 2
    return all(abs(time.time() - changed) > tick for changed in (status.st_mtime, status.st_ctime))
