"""Marks a file as in use, for every process, until its holder lets go or dies.

Windows needs no lock for this: it neither moves nor deletes a folder that has an open file.
"""

import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_LEASE = "lease"


class Lease:
    """A shared lock on a file, which may be read-only. It lasts until released or collected."""

    def __init__(self, file: Path) -> None:
        descriptor = os.open(file, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        if sys.platform != "win32":
            with suppress(OSError):  # a file system without locks
                fcntl.flock(descriptor, fcntl.LOCK_SH)
        if not os.path.samestat(os.fstat(descriptor), file.stat()):
            raise FileNotFoundError(file)  # it was replaced while this waited for the lock


@contextmanager
def unleased(file: Path) -> Iterator[None]:
    """Keeps leases off ``file`` during the block. Raises ``BlockingIOError`` if it has one."""
    if sys.platform == "win32" or not file.exists():
        yield
        return
    with file.open("rb+") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


class ScratchFolder:
    """A private folder. If its process is killed, the next one with that prefix removes it."""

    def __init__(self, parent: Path, prefix: str) -> None:
        for folder in parent.glob(prefix + "?" * 8):
            with suppress(OSError):
                # A folder with only a lease file may be new, and not yet locked by its owner.
                if not folder.is_symlink() and any(f.name != _LEASE for f in folder.iterdir()):
                    with unleased(folder / _LEASE):
                        (folder / _LEASE).unlink(missing_ok=True)  # Windows refuses if it is held
                    shutil.rmtree(folder)
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        (self.path / _LEASE).touch()
        self.remove = weakref.finalize(self, _remove, self.path, Lease(self.path / _LEASE))


def _remove(folder: Path, lease: Lease) -> None:
    lease.release()
    shutil.rmtree(folder, ignore_errors=True)
