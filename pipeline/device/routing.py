"""Which device computes a sequence's next tokens."""

import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pipeline.device.executor import Executor
from pipeline.device.ladder import Ladder
from pipeline.device.memory import Memory

log = logging.getLogger(__name__)

_LEAST_SHARE = 1 / 4  # of a prefill call's rows. The CPU is done with fewer tokens as soon.
_SPARE_BYTES = 1 << 30


@dataclass(frozen=True)
class Route:
    executor: Executor
    owner: Executor  # the one whose layout the sequence's cache has
    limit: int  # the position at which the executor's windows end


class Router:
    """For one device."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor  # the one that decodes, as a rule
        self.label = executor.profile.label
        self.device = executor.profile.device
        self.ladder: Ladder | None = None

    def routes(self, pending: Sequence[range]) -> list[Route]:
        """For sequences that have these positions to compute. It may load models."""
        return [_all_on(self.executor)] * len(pending)

    def load(self, wanted: Callable[[], bool], start: int) -> None:
        self.executor.load(wanted, start)

    def load_all(self) -> None:
        self.executor.load()

    def clear(self) -> None:
        self.executor.clear()

    def close(self) -> None:
        if self.ladder:
            self.ladder.close()


class _WithNpu(Router):
    ladder: Ladder

    def __init__(self, executor: Executor, ladder: Ladder) -> None:
        super().__init__(executor)
        self.ladder, self._npu = ladder, ladder.executor
        self._told: str | None = None
        weakref.finalize(self, ladder.close)

    def load(self, wanted: Callable[[], bool], start: int) -> None:
        if wanted():
            self.ladder.reach(start + self._npu.shapes.prefill_rows[0])

    def load_all(self) -> None:
        self.ladder.wait(self._npu.shapes.max_context)
        self.ladder.reach(self._npu.shapes.max_context)

    def clear(self) -> None:
        self._npu.clear()

    def _tell(self, limit: int) -> None:
        """Once for each reason why the CPU stands in."""
        label, failure = self._npu.profile.label, self.ladder.progress.failure
        if failure or self.ladder.is_pending:
            reason = failure or f"The larger windows of the {label} are still compiling."
            if reason != self._told:
                log.warning(
                    "%s. Past %s tokens, the CPU takes over.", reason.rstrip("."), f"{limit:,}"
                )
            self._told = reason


class NpuFirst(_WithNpu):
    """The NPU as far as its windows reach, and from there on the CPU."""

    def __init__(self, ladder: Ladder, open_cpu: Callable[[], Executor]) -> None:
        super().__init__(ladder.executor, ladder)
        self._open_cpu = open_cpu
        self._cpu: Executor | None = None

    def routes(self, pending: Sequence[range]) -> list[Route]:
        needed, furthest = sum(each.stop for each in pending), max(each.start for each in pending)
        limit = self.ladder.reach(needed)
        if furthest >= limit and not self._cpu and not self._has_room_for_cpu():
            self.ladder.wait(furthest + 1)
            limit = self.ladder.reach(needed)
        routes = [Route(self._npu, self._npu, limit)] * len(pending)
        if furthest >= limit:
            self._tell(limit)
            cpu = self._cpu = self._cpu or self._open_cpu()
            return [
                r if p.start < limit else _all_on(cpu) for r, p in zip(routes, pending, strict=True)
            ]
        if not (self.ladder.progress.failure or self.ladder.is_pending):
            self._cpu = None
        return routes

    def _has_room_for_cpu(self) -> bool:
        """Beside a compile, which takes as much again."""
        return Memory.now().available > 2 * self._npu.graphs.geometry.weight_bytes + _SPARE_BYTES


class NpuPrefill(_WithNpu):
    """The NPU for prompts, and the CPU for the rest. Every cache is the CPU's."""

    def __init__(self, ladder: Ladder, cpu: Executor) -> None:
        super().__init__(cpu, ladder)
        self.label, self.device = f"{self._npu.profile.label}+CPU", "NPU+CPU"
        self._least = max(2, int(_LEAST_SHARE * self._npu.shapes.prefill_rows[0]))

    def routes(self, pending: Sequence[range]) -> list[Route]:
        prompts = [each for each in pending if len(each) >= self._least]
        limit = self.ladder.reach(sum(each.stop for each in prompts)) if prompts else 0
        if any(each.start >= limit for each in prompts):
            self._tell(limit)
        on_npu, on_cpu = Route(self._npu, self.executor, limit), _all_on(self.executor)
        return [on_npu if len(p) >= self._least and p.start < limit else on_cpu for p in pending]

    def load(self, wanted: Callable[[], bool], start: int) -> None:
        self.executor.load(wanted, start)
        super().load(wanted, start)

    def load_all(self) -> None:
        super().load_all()
        self.executor.load()


def _all_on(executor: Executor) -> Route:
    return Route(executor, executor, executor.shapes.windows[-1])
