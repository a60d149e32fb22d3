"""Which device computes a sequence's next tokens."""

import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pipeline.device.executor import Executor
from pipeline.device.ladder import Ladder
from pipeline.device.memory import Memory
from pipeline.errors import PipelineError

log = logging.getLogger(__name__)

_LEAST_SHARE = 1 / 4  # of an NPU prefill call's rows. For fewer tokens the CPU is as fast.
_SPARE_BYTES = 1 << 30
_PAUSE_SECONDS = 0.1  # after which the engine looks for new and cancelled requests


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

    def routes(self, pending: Sequence[range]) -> Sequence[Route | None]:
        """For sequences that have these positions to compute. None: it must wait.

        It may load models. If every sequence must wait, it blocks for a moment.
        """
        return [_all_on(self.executor)] * len(pending)

    def owner_for(self, tokens: int) -> Executor:
        """The one whose layout a cache of so many tokens should have."""
        return self.executor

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
        self._warned: str | None = None
        self._cpu: Executor | None = None  # if it has had to take over
        weakref.finalize(self, ladder.close)

    def load(self, wanted: Callable[[], bool], start: int) -> None:
        if wanted():
            self.ladder.reach(start + self._npu.shapes.prefill_rows[0])

    def load_all(self) -> None:
        self.ladder.wait(self._npu.shapes.max_context)
        self.ladder.reach(self._npu.shapes.max_context)

    def clear(self) -> None:
        for executor in {self._npu, self.executor, self._cpu or self._npu}:
            executor.clear()

    def _warn_of_cpu(self, limit: int) -> None:
        """Warns that the CPU takes over, once for each reason."""
        label, failure = self._npu.profile.label, self.ladder.progress.failure
        if failure or self.ladder.is_pending:
            reason = failure or f"The larger windows of the {label} are still compiling."
            if reason != self._warned:
                log.warning(
                    "%s. Past %s tokens, the CPU takes over.", reason.rstrip("."), f"{limit:,}"
                )
            self._warned = reason


class NpuFirst(_WithNpu):
    """The NPU as far as its windows reach, and from there on the CPU."""

    def __init__(self, ladder: Ladder, open_cpu: Callable[[], Executor]) -> None:
        super().__init__(ladder.executor, ladder)
        self._open_cpu = open_cpu

    def routes(self, pending: Sequence[range]) -> Sequence[Route | None]:
        ladder = self.ladder
        is_pending = ladder.is_pending  # first, so that a window that passes meanwhile is reached
        limit = ladder.reach(sum(each.stop for each in pending))
        beyond = None
        if all(each.start < limit for each in pending):
            self._cpu = self._cpu if is_pending or ladder.progress.failure else None
        elif self._cpu or ladder.progress.failure or (is_pending and self._has_room_for_cpu()):
            self._warn_of_cpu(limit)
            beyond = _all_on(self._cpu_executor())
        elif not is_pending:
            raise PipelineError("This pipeline has been closed.")
        elif all(each.start >= limit for each in pending):
            ladder.wait(limit + 1, _PAUSE_SECONDS)
        on_npu = Route(self._npu, self._npu, limit)
        return [on_npu if each.start < limit else beyond for each in pending]

    def owner_for(self, tokens: int) -> Executor:
        has_failed = self.ladder.progress.failure and tokens > self.ladder.reach(tokens)
        return self._cpu_executor() if has_failed else self._npu

    def _cpu_executor(self) -> Executor:
        self._cpu = self._cpu or self._open_cpu()
        return self._cpu

    def _has_room_for_cpu(self) -> bool:
        """The CPU's weights must fit beside a running compile, which needs as much memory."""
        return Memory.now().available > 2 * self._npu.graphs.geometry.weight_bytes + _SPARE_BYTES


class NpuPrefill(_WithNpu):
    """The NPU for prompts, and the CPU for the rest. Every cache is the CPU's."""

    def __init__(self, ladder: Ladder, cpu: Executor) -> None:
        super().__init__(cpu, ladder)
        self.label, self.device = f"{self._npu.profile.label}+CPU", "NPU+CPU"
        self._least = max(2, int(_LEAST_SHARE * self._npu.shapes.prefill_rows[0]))

    def routes(self, pending: Sequence[range]) -> Sequence[Route | None]:
        prompts = [each for each in pending if len(each) >= self._least]
        limit = self.ladder.reach(sum(each.stop for each in prompts)) if prompts else 0
        if any(each.start >= limit for each in prompts):
            self._warn_of_cpu(limit)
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
