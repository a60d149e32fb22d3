"""Times the copies that a pipeline really makes."""

import time
from dataclasses import dataclass
from typing import Self

import kvcopy


@dataclass(frozen=True)
class Copy:
    kind: str  # "prefill" or "decode" for a call's new rows, "window" for a move up the ladder
    first_token: int
    tokens: int
    path: str
    seconds: float


class CopyLog:
    """Wraps ``Plan.run`` for the whole process, as a profiler would, so others pay nothing."""

    def __init__(self) -> None:
        self.copies: list[Copy] = []
        self.stage = "prefill"
        self._cached = 0
        self._run = kvcopy.Plan.run

    def __enter__(self) -> Self:
        def timed(plan: kvcopy.Plan, src_start: int, dst_start: int, count: int) -> str:
            began = time.perf_counter()
            path = self._run(plan, src_start, dst_start, count)
            seconds = time.perf_counter() - began
            if count:
                # New rows go behind the cached ones; a move copies all of those again.
                kind = "window" if (dst_start, count) == (0, self._cached) else self.stage
                self._cached = dst_start + count
                self.copies.append(Copy(kind, dst_start, count, path, seconds))
            return path

        kvcopy.Plan.run = timed  # type: ignore[method-assign, assignment]
        return self

    def __exit__(self, *exception: object) -> None:
        kvcopy.Plan.run = self._run  # type: ignore[method-assign]
