"""Finding, building, listing and evicting the cache's entries."""

import io
import logging
import math
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import platformdirs

from pipeline.errors import InvalidInput, StorageError
from pipeline.store.failures import explaining_failures
from pipeline.store.hashes import code_hash, digest, quick_stamp, remembered_hash
from pipeline.store.leases import Lease, ScratchFolder, unleased
from pipeline.store.manifest import MANIFEST, file_sizes, read_manifest, seal
from pipeline.store.renaming import put_in_place

if TYPE_CHECKING:
    from filelock import BaseFileLock

log = logging.getLogger(__name__)

DEFAULT_LIMIT_GB = 20
# Making these again takes the network, hours, or packages that may be gone. Only the user removes
# them.
KEPT_KINDS = frozenset({"exports", "heads", "listings"})
# Too slow to make at every start, so a cache that cannot take them is an error.
_SLOW_KINDS = frozenset({"exports", "compiled", "heads"})
_VALUE = "value"

Build = Callable[[Path], None]


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    label: str
    size: int  # bytes
    last_used: float  # seconds since the epoch


class Store:
    """Entries live in ``root/kind/digest``, beside the hidden folders for locks and builds.

    No process evicts a folder that a store has handed out, until that store is released or gone.
    """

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
        self._memos = self.root / ".hashes"
        self._leases: dict[Path, Lease] = {}

    def find(self, kind: str, key: object) -> Path | None:
        """The folder for ``key`` if it is there and undamaged."""
        folder = self._folder(kind, key)
        try:
            lease = Lease(folder / MANIFEST)
        except OSError:
            return None
        manifest = read_manifest(folder)
        if manifest is None or not manifest.describes(folder, self.content_hash):
            return None
        with suppress(OSError):  # a read-only cache still serves what it has
            now = time.time_ns()
            os.utime(folder / MANIFEST, ns=(now, now))
        self._leases[folder] = lease
        return folder

    def fetch(self, kind: str, key: object, build: Build, *, label: str) -> Path:
        """The folder for the JSON-able ``key``, which ``build(empty_folder)`` fills if need be."""
        try:
            return self._fetch(kind, key, build, label)
        except StorageError as error:
            if kind not in _SLOW_KINDS:
                with suppress(StorageError, OSError):
                    folder = self._temporary._fetch(kind, key, build, label)
                    log.info("%s Using a temporary folder for now.", error)
                    return folder
            raise

    def remember(self, kind: str, key: object, make: Callable[[], bytes], *, label: str) -> bytes:
        """A small result, which is kept if the cache can take it."""
        make_once = cache(make)

        def build(folder: Path) -> None:
            (folder / _VALUE).write_bytes(make_once())

        try:
            return (self._fetch(kind, key, build, label) / _VALUE).read_bytes()
        except StorageError, OSError:
            return make_once()

    def remember_arrays(
        self, kind: str, key: object, make: Callable[[], Iterable[np.ndarray]], *, label: str
    ) -> list[np.ndarray]:
        def packed() -> bytes:
            np.savez(buffer := io.BytesIO(), *make())
            return buffer.getvalue()

        return list(np.load(io.BytesIO(self.remember(kind, key, packed, label=label))).values())

    def recall(self, kind: str, key: object) -> bytes | None:
        """What ``remember`` has kept."""
        folder = self.find(kind, key)
        return (folder / _VALUE).read_bytes() if folder else None

    def forget(self, kind: str, key: object) -> None:
        """Removes an entry that is wrong, even if another process is using it."""
        self.remove(self._folder(kind, key), even_in_use=True)

    def release(self) -> None:
        """The caller no longer reads any folder that it was given."""
        self._leases.clear()

    def folders(self, kind: str = "[!.]*") -> list[Path]:
        """The folders of all entries, or of one kind, least recently used first."""
        last_used = {}
        for file in self.root.glob(f"{kind}/*/{MANIFEST}"):
            with suppress(OSError):  # another process has just removed it
                last_used[file.parent] = file.stat().st_mtime
        return sorted(last_used, key=last_used.__getitem__)

    def entries(self) -> list[Entry]:
        """All entries, least recently used first."""
        found = []
        for folder in self.folders():
            with suppress(OSError):
                manifest = read_manifest(folder)
                label = manifest.label if manifest else "damaged entry"
                size, used = sum(file_sizes(folder).values()), (folder / MANIFEST).stat().st_mtime
                found.append(Entry(folder, folder.parent.name, label, size, used))
        return found

    def remove(self, folder: Path, *, even_in_use: bool = False) -> bool:
        """Deletes an entry, and returns whether it is gone. It is never left half deleted."""
        if folder.resolve().parent.parent != self.root.resolve():
            raise InvalidInput(f"{folder} is not an entry of the cache in {self.root}.")
        self._leases.pop(folder, None)
        doomed = self._scratch(folder.name)
        with suppress(OSError), nullcontext() if even_in_use else unleased(folder / MANIFEST):
            doomed.parent.mkdir(exist_ok=True)
            folder.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)  # a later sweep takes what is left
        return not folder.exists()

    def content_hash(self, file: Path) -> str:
        """SHA-256 of a file. A large one is read only if it has changed, and once a week."""
        return remembered_hash(file, self._memos)

    def change_stamp(self, file: Path) -> str:
        """A stamp that changes whenever the file does, and is quick however large the file is."""
        return quick_stamp(file, self._memos)

    def code_hash(self, files: Iterable[Path]) -> str:
        """A hash of Python sources, to key their results. Comments and layout do not count."""
        return code_hash(files, self._memos)

    @cached_property
    def _temporary(self) -> Store:
        self._scratch_folder = ScratchFolder(Path(tempfile.gettempdir()), "static-llm-pipeline-")
        return Store(self._scratch_folder.path)

    def _fetch(self, kind: str, key: object, build: Build, label: str) -> Path:
        if found := self.find(kind, key):
            return found
        folder = self._folder(kind, key)
        with explaining_failures(self.root), self._locked(folder.name, waiting_for=label):
            if found := self.find(kind, key):
                return found
            if folder.exists():
                log.info("A cached file is damaged (%s). Making it again...", label)
            self._sweep(own=folder.name)
            self._build(folder, build, label)
            self._evict()
        return folder

    def _build(self, folder: Path, build: Build, label: str) -> None:
        scratch = self._scratch(folder.name)
        scratch.mkdir(parents=True)
        try:
            with explaining_failures(self.root):  # now, while a full disk is still full
                build(scratch)
                seal(scratch, label, self.content_hash)
            folder.parent.mkdir(exist_ok=True)
            self.remove(folder, even_in_use=True)
            put_in_place(scratch, folder)
            self._leases[folder] = Lease(folder / MANIFEST)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _folder(self, kind: str, key: object) -> Path:
        return self.root / kind / digest(key)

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
            if entry.path not in self._leases:
                # Its builder's lock covers the moment between an entry's arrival and its lease.
                with suppress(TimeoutError), self._lock(entry.path.name).acquire(blocking=False):
                    excess -= entry.size if self.remove(entry.path) else 0

    def _lock(self, name: str) -> BaseFileLock:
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
