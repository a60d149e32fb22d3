"""How much memory this process may use."""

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
