"""Results as Markdown tables."""

import statistics

from llm_bench.lineup import OURS
from llm_bench.markdown import table
from llm_bench.results import LABELS, Run
from llm_bench.summary import summary

_KEY = "Medians, with each peer at its best setting. Above 1x, ours is faster or smaller."


def report(runs: list[Run]) -> str:
    summaries = [f"## {run.title}: run of {run.date}\n\n{summary(run)}\n\n{_KEY}" for run in runs]
    return "\n\n".join([*summaries, *map(_details, runs)])


def in_order(engines: list[str]) -> list[str]:
    return sorted(engines, key=lambda name: (not name.startswith(OURS), name))


def _details(run: Run) -> str:
    machine = run.machine
    sections = [
        f"## {run.title}: details of the run of {run.date}",
        f"{machine['cpu']}, {machine['threads']} threads, memory reads at up to "
        f"{machine['gb_per_second']:.1f} GB/s. Medians (least to most) of n samples.",
    ]
    for part in run.distinct("part"):
        keys = (key for sample in run.matching(part=part) for key in sample)
        figures = [key for key in dict.fromkeys(keys) if key not in LABELS]
        rows = [
            [
                case,
                engine,
                str(len(run.matching(part=part, case=case, engine=engine))),
                *(_cell(run, figure, run.values(part, case, engine, figure)) for figure in figures),
            ]
            for case in run.distinct("case", part=part)
            for engine in in_order(run.distinct("engine", part=part, case=case))
        ]
        headings = [name.replace("gb_per_second", "GB/s").replace("_", " ") for name in figures]
        sections.append(table([part, "engine", "n", *headings], rows))
    return "\n\n".join([*sections, *dict.fromkeys(run.notes)])


def _cell(run: Run, figure: str, values: list[float]) -> str:
    if not values:
        return ""
    median = statistics.median(values)
    if figure == "gb_per_second":
        return f"{median:.1f} ({median / run.machine['gb_per_second']:.0%} of limit)"
    digits = 0 if abs(median) >= 100 or isinstance(values[0], int) else 1 if median >= 10 else 2
    spread = f" ({min(values):,.{digits}f} to {max(values):,.{digits}f})"
    return f"{median:,.{digits}f}{spread if min(values) < max(values) else ''}"
