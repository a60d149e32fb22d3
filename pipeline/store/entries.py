"""Finding, building, listing and evicting the cache's entries."""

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

from pipeline.errors import InvalidInput
from pipeline.store.failures import explaining_failures
from pipeline.store.hashes import digest, quick_stamp, remembered_hash
from pipeline.store.manifest import MANIFEST, file_sizes, is_whole, read_manifest, seal

if TYPE_CHECKING:
    from filelock import BaseFileLock

log = logging.getLogger(__name__)

DEFAULT_LIMIT_GB = 20
# Making these again takes minutes and packages that may be gone, so only the user removes them.
KEPT_KINDS = frozenset({"exports"})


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
        try:
            self.root = Path(root).expanduser().absolute()
        except RuntimeError as error:  # such as ~cache, for ~/cache
            raise InvalidInput(f"Cannot find the home folder in the cache path {root}.") from error
        self.limit_bytes = _limit_bytes()
        self._in_use: set[Path] = set()  # the caller may read these at any time

    def find(self, kind: str, key: object) -> Path | None:
        """The folder for ``key`` if it is there and whole."""
        folder = self.root / kind / digest(key)
        if not is_whole(folder):
            return None
        with suppress(OSError):  # a read-only cache still serves what it has
            now = time.time_ns()
            os.utime(folder / MANIFEST, ns=(now, now))
        self._in_use.add(folder)
        return folder

    def fetch(self, kind: str, key: object, build: Callable[[Path], None], *, label: str) -> Path:
        """The folder for the JSON-able ``key``, which ``build(empty_folder)`` fills if need be."""
        if found := self.find(kind, key):
            return found
        folder = self.root / kind / digest(key)
        with explaining_failures(self.root), self._locked(folder.name, waiting_for=label):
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
        for manifest in self.root.glob(f"[!.]*/*/{MANIFEST}"):
            folder = manifest.parent
            with suppress(OSError):  # another process has just removed it
                label, _ = read_manifest(folder) or ("damaged entry", {})
                size = sum(file_sizes(folder).values())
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
        return remembered_hash(file, memos=self.root / ".hashes")

    def change_stamp(self, file: Path) -> str:
        """Tells the states of one file apart, and is quick however large the file is."""
        return quick_stamp(file, memos=self.root / ".hashes")

    def _build(self, folder: Path, build: Callable[[Path], None], label: str) -> None:
        scratch = self._scratch(folder.name)
        scratch.mkdir(parents=True)
        try:
            with explaining_failures(self.root):  # now, while a full disk is still full
                build(scratch)
                seal(scratch, label)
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


def _limit_bytes() -> float:
    text = os.environ.get("PIPELINE_CACHE_LIMIT_GB") or str(DEFAULT_LIMIT_GB)
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    if not gigabytes >= 0:
        raise InvalidInput(f"PIPELINE_CACHE_LIMIT_GB must be a number of gigabytes, not {text!r}.")
    return gigabytes * 1e9
