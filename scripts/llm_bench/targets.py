"""The figures that the project aims for, each computed from the medians of one run."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from statistics import StatisticsError, geometric_mean

from llm_bench.footprint import MEMORY_CASE
from llm_bench.lineup import GENAI, GENAI_CACHED, LLAMA, OURS, PEERS, PLAIN, STATIC
from llm_bench.overhead import LARGE
from llm_bench.prompts import WORKLOADS
from llm_bench.results import Run
from llm_bench.speed import FOLLOW_UP_AFTER

Measure = Callable[[Run], float]


@dataclass(frozen=True)
class Target:
    name: str
    against: str
    goal: float | None
    measure: Measure
    at_most: bool = False
    unit: str = "x"

    def latest(self, runs: list[Run]) -> tuple[float, Run] | None:
        """From the first of ``runs`` that has everything it needs."""
        for run in runs:
            with suppress(StatisticsError):
                return self.measure(run), run
        return None

    def is_met(self, value: float) -> bool:
        return self.goal is None or (value <= self.goal if self.at_most else value >= self.goal)


def _median(part: str, case: str, engine: str, figure: str) -> Measure:
    return lambda run: run.median(part, case, engine, figure)


def _ratio(part: str, case: str, figure: str, over: str, under: str = OURS) -> Measure:
    return lambda run: run.median(part, case, over, figure) / run.median(part, case, under, figure)


def _decode(
    sampling: str,
    peers: tuple[str, ...],
    ours: str = OURS,
    combine: Callable[[list[float]], float] = geometric_mean,
) -> Measure:
    """Our speed over that of the fastest of ``peers`` on each workload."""

    def measure(run: Run) -> float:
        ratios = []
        for case in (f"{workload}, {sampling}" for workload in WORKLOADS):
            present = [peer for peer in peers if run.values("workloads", case, peer, "token_ms")]
            ratios.append(
                min(_ratio("workloads", case, "token_ms", p, ours)(run) for p in present or peers)
            )
        return combine(ratios)

    return measure


def _first_token(length: int, peer: str) -> Measure:
    return _ratio("lengths", f"{length} tokens", "first_token_ms", peer)


FASTEST = "fastest peer"
_FOLLOW_UP = _ratio("follow-up", f"after {FOLLOW_UP_AFTER} tokens", "first_token_ms", STATIC)
_MEMORY = _ratio("memory", MEMORY_CASE, "peak_mb", OURS, GENAI)

TARGETS = [
    Target("Decode, geometric mean", GENAI, 2, _decode("greedy", (GENAI,))),
    Target("Decode, geometric mean", FASTEST, 1.2, _decode("greedy", PEERS)),
    Target("Decode, worst workload", FASTEST, 0.9, _decode("greedy", PEERS, combine=min)),
    Target("Decode, speculate=False", STATIC, 2, _decode("greedy", (STATIC,), PLAIN)),
    Target("First token, 32-token prompt", STATIC, 15, _first_token(32, STATIC)),
    Target(f"First token, turn after {FOLLOW_UP_AFTER} tokens", STATIC, 15, _FOLLOW_UP),
    Target("Prefill of 1,024 tokens", GENAI, 1, _first_token(1024, GENAI)),
    Target("Prefill of 1,024 tokens", LLAMA, 2.5, _first_token(1024, LLAMA)),
    *(
        Target(
            "Warm start to first token", peer, 1, _ratio("startup", "warm", "start_seconds", peer)
        )
        for peer in (GENAI, GENAI_CACHED)
    ),
    Target(f"Peak memory, {MEMORY_CASE}", GENAI, 1.6, _MEMORY, at_most=True),
    *(
        Target(
            f"Host time, {case}",
            "the step",
            3,
            _median("host", case, OURS, "host_percent"),
            True,
            "%",
        )
        for case in ("greedy", "sampled", f"greedy, {LARGE}", f"sampled, {LARGE}")
    ),
    *(
        Target(name, "the API", goal, _median("server", "streamed", "server", figure), True, unit)
        for name, goal, figure, unit in (
            ("Server, added time per token", 5, "added_token_percent", "%"),
            ("Server, added to first token", 10, "added_first_token_ms", " ms"),
        )
    ),
    Target("Sampled decode, geometric mean", GENAI, None, _decode("sampled", (GENAI,))),
    Target("Sampled decode, geometric mean", FASTEST, None, _decode("sampled", PEERS)),
    Target("Sampled decode, worst workload", FASTEST, None, _decode("sampled", PEERS, combine=min)),
]
