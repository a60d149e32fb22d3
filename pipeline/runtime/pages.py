"""Tells Linux how compiled models use their memory. Other systems have no such calls."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

_HUGE_PAGE = 2 << 20
_HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MADV_COLLAPSE = 25  # since Linux 6.1; older kernels refuse it, which does no harm


def release_heap() -> None:
    """Returns freed memory to the system. glibc would keep blocks of up to 32 MB for itself."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def release_pages(file: Path) -> None:
    """Takes a mapped file that nothing writes to out of the resident set, until it is read again.

    Every compiled model maps the weights anew, and reads most of them just once to repack them.
    Windows trims such pages by itself.
    """
    for start, end, _ in _regions(bytes(file.resolve())):
        _advise(start, end - start, mmap.MADV_DONTNEED)


class HugePages:
    """A step reads all the weights, and spends about 5% of its time on finding their 4 kB pages.

    Many Linux systems give huge pages only on request, and the CPU plugin makes none.
    """

    def __init__(self) -> None:
        setting = _HUGE_PAGE_SETTING.read_bytes() if _HUGE_PAGE_SETTING.exists() else b""
        self._on_request = b"[madvise]" in setting
        # What was filled before is left alone, since it may be shared with a parent process.
        self._foreign = _filled_blocks() if self._on_request else set()
        self._pending: list[int] | None = []

    def look_again(self) -> None:
        self._pending = None if self._on_request else []

    def gather(self, wanted: Callable[[], bool]) -> None:
        """Moves memory that has been filled since into huge pages, at about 2 ms for each."""
        if self._pending is None and wanted():
            self._pending = sorted(_filled_blocks() - self._foreign)
        while self._pending and wanted():
            _advise(self._pending.pop(), _HUGE_PAGE, _MADV_COLLAPSE)


def _filled_blocks() -> set[int]:
    """The addresses at which a huge page would take no more memory than is in use already."""
    mincore, blocks = ctypes.CDLL(None).mincore, set()
    for start, end, access in _regions(b"", b"[heap]"):
        start += -start % _HUGE_PAGE
        count = (end - start) // _HUGE_PAGE
        if access == b"rw-p" and count > 0:
            present = np.zeros((count, _HUGE_PAGE // mmap.PAGESIZE), np.uint8)
            mincore(ctypes.c_void_p(start), ctypes.c_size_t(count * _HUGE_PAGE), present.ctypes)
            blocks.update((start + np.flatnonzero(present.all(axis=1)) * _HUGE_PAGE).tolist())
    return blocks


def _regions(*names: bytes) -> Iterator[tuple[int, int, bytes]]:
    """The start, end and access of each of this process's mappings with one of these names."""
    if sys.platform == "linux":
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            addresses, access, _, _, _, *rest = line.split(maxsplit=5)
            if b"".join(rest) in names:
                start, end = (int(address, 16) for address in addresses.split(b"-"))
                yield start, end, access


def _advise(address: int, size: int, advice: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)
