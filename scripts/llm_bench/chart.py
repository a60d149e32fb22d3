"""Results as a picture: two rows for each model, and in each panel the figures of one run."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from llm_bench.results import Run, by_title
from llm_bench.tables import in_order

_COLOURS = {
    "ours": "#0b5cad",
    "ours-plain": "#8dbdea",
    "genai": "#d9730d",
    "genai-lookup": "#f3c08a",
    "genai-cached": "#a83c09",
    "genai-static": "#7a7a7a",
    "llama.cpp": "#23855a",
    "llama.cpp-lookup": "#9bd3b6",
    "llama.cpp-flash": "#12492f",
    "llama.cpp-flash-lookup": "#a9b83c",
}
_OTHER_COLOURS = ("#5e3c99", "#b2abd2", "#c51b7d", "#f1b6da", "#8c510a", "#dfc27d", "#01665e")


@dataclass(frozen=True)
class Panel:
    title: str
    parts: tuple[str, ...]
    figure: str
    width: float
    case_ending: str = ""
    convert: Callable[[float], float] = float
    scale: str = "linear"

    def cases(self, run: Run) -> list[tuple[str, str]]:
        cases = ((part, case) for part in self.parts for case in run.distinct("case", part=part))
        return [(part, case) for part, case in cases if case.endswith(self.case_ending)]


_DECODE = "Decode, {} (tokens/s, higher is better)"
_ROWS = [
    [
        Panel(
            _DECODE.format(mode), ("workloads",), "token_ms", 1, f", {mode}", lambda ms: 1000 / ms
        )
        for mode in ("greedy", "sampled")
    ],
    [
        Panel(
            "First token (s, log scale, lower is better)",
            ("lengths", "follow-up"),
            "first_token_ms",
            4,
            convert=lambda ms: ms / 1000,
            scale="log",
        ),
        Panel("Start to first token (s)", ("startup",), "start_seconds", 2),
        Panel("Peak memory (MB)", ("memory",), "peak_mb", 1.2),
    ],
]


def draw(runs: list[Run], file: Path) -> None:
    rows = []
    for title, group in by_title(runs).items():
        for panels in _ROWS:
            # The run with the most cases, and of those the latest.
            best = [(p, max(group, key=lambda run: len(p.cases(run)))) for p in panels]
            if shown := [(panel, run) for panel, run in best if panel.cases(run)]:
                rows.append((title, shown))
    if not rows:
        return
    engines = in_order(list({engine for run in runs for engine in run.distinct("engine")}))
    others = [engine for engine in engines if engine not in _COLOURS]
    colours = _COLOURS | {e: _OTHER_COLOURS[i % len(_OTHER_COLOURS)] for i, e in enumerate(others)}

    figure = Figure(figsize=(13, 0.6 + 3.3 * len(rows)), layout="constrained")
    drawn: set[str] = set()
    strips = figure.subfigures(len(rows), squeeze=False)[:, 0]
    for strip, (title, shown) in zip(strips, rows, strict=True):
        strip.suptitle(title, x=0.005, ha="left", fontweight="bold")
        widths = [panel.width for panel, _ in shown]
        row = strip.subplots(1, len(shown), squeeze=False, width_ratios=widths)[0]
        for axes, (panel, run) in zip(row, shown, strict=True):
            drawn |= _bars(axes, panel, run, colours)
    figure.legend(
        handles=[Patch(color=colours[e], label=e) for e in engines if e in drawn],
        loc="outside lower center",
        ncols=8,
        frameon=False,
        title="Bars are medians; lines run from the least sample to the most",
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)


def _bars(axes: Axes, panel: Panel, run: Run, colours: dict[str, str]) -> set[str]:
    cases = panel.cases(run)
    engines = {e for part, case in cases for e in run.distinct("engine", part=part, case=case)}
    width = 0.86 / len(engines)
    for slot, engine in enumerate(in_order(list(engines))):
        for place, (part, case) in enumerate(cases):
            if samples := run.values(part, case, engine, panel.figure):
                x = place + (slot - (len(engines) - 1) / 2) * width
                median = panel.convert(statistics.median(samples))
                values = [panel.convert(sample) for sample in samples]
                axes.bar(x, median, width * 0.92, color=colours[engine])
                axes.vlines(x, min(values), max(values), color="#222222", linewidth=0.8)
                axes.annotate(
                    f"{median:,.{0 if median >= 10 else 1 if median >= 1 else 2}f}",
                    (x, max(values)),
                    xytext=(0, 2),
                    textcoords="offset points",
                    ha="center",
                    fontsize=7.5,
                )
    axes.set_xticks(range(len(cases)), [case.removesuffix(panel.case_ending) for _, case in cases])
    axes.set_yscale(panel.scale)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(y=0.12)
    axes.set_title(panel.title, fontsize=10, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return engines
