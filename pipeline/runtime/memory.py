"""How much memory this process may use, and giving back what it no longer needs."""

import ctypes
import mmap
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Memory:
    total: int
    available: int

    @classmethod
    def now(cls) -> "Memory":
        system = psutil.virtual_memory()
        limit = _CONTAINER_LIMIT.read_text("ascii").strip() if _CONTAINER_LIMIT.exists() else ""
        total = min(system.total, int(limit)) if limit.isdigit() else system.total
        return cls(total, min(system.available, total))


def release_heap() -> None:
    """Returns freed memory to the system. glibc would keep blocks of up to 32 MB for itself."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def release_pages(file: Path) -> None:
    """Takes a mapped file that nothing writes to out of the resident set, until it is read again.

    Every compiled model maps the weights anew, and reads most of them just once to repack them.
    Windows trims such pages by itself.
    """
    if sys.platform == "linux":
        libc, name = ctypes.CDLL(None), bytes(file.resolve())
        for region in Path("/proc/self/maps").read_bytes().splitlines():
            if region.endswith(name):
                start, end = (int(address, 16) for address in region.split()[0].split(b"-"))
                size = ctypes.c_size_t(end - start)
                libc.madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)
