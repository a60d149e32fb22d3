"""Marks a file as in use, for every process, until its holder lets go or dies.

Windows needs no lock for this: it neither moves nor deletes a folder that has an open file.
"""

import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl


class Lease:
    """Any number of holders may share a file. It may be read-only."""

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
