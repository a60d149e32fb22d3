"""The report as a picture: a row of panels for the keys, one for the values, then the costs."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, MaxNLocator

from pipeline.kvmap.ranges import OUTLIER_RATIO, channel_ratios
from pipeline.kvmap.report import INT8_ERRORS, ROLES, Report, shown_windows
from pipeline.kvmap.run import Run


def draw(report: Report, run: Run) -> Figure:
    figure = Figure(figsize=(15, 11), layout="constrained")
    title = f"{report['model']}: {report['kv']} KV cache of {report['tokens']:,} tokens"
    figure.suptitle(title, fontsize="x-large", parse_math=False)
    *by_role, (errors, sizes, copies) = figure.subplots(3, 3)
    for index, (role, (ranges, peaks, channels)) in enumerate(zip(ROLES, by_role, strict=True)):
        _ranges(ranges, report, role)
        _peaks(peaks, report, role)
        _channels(channels, [pair[index][0] for pair in run.layers], role)
    _errors(errors, report)
    _sizes(sizes, report)
    _copies(copies, report)
    return figure


def _ranges(axes: Axes, report: Report, role: str) -> None:
    low, high, rms = (_by_layer(report, role, figure) for figure in ("min", "max", "rms"))
    layers = range(len(rms))
    axes.bar(layers, high - low, bottom=low, color="lightsteelblue", label="least to greatest")
    axes.bar(layers, 2 * rms, bottom=-rms, color="steelblue", label="±RMS")
    axes.use_sticky_edges = False
    axes.margins(y=0.15)
    axes.legend(loc="upper left", ncols=2)
    _label(axes, f"Range of the {role}s", "value")


def _peaks(axes: Axes, report: Report, role: str) -> None:
    heads = [layer[role]["heads"] for layer in report["layers"]]
    peaks = [np.array([max(-head["min"], head["max"]) for head in layer]) for layer in heads]
    _heat_map(axes, peaks, None, "magnitude")
    _label(axes, f"Largest {role} in each head", "head")


def _channels(axes: Axes, layers: list[np.ndarray], role: str) -> None:
    ratios = [channel_ratios(rows).max(axis=0).clip(min=1) for rows in layers]
    scale = LogNorm(1, OUTLIER_RATIO**2)
    _heat_map(axes, ratios, scale, "RMS / median RMS, worst head")
    _label(axes, f"Outlier channels of the {role}s (above {OUTLIER_RATIO})", "channel")


def _errors(axes: Axes, report: Report) -> None:
    _label(axes, "Error that int8 would cause", "% of the RMS")
    if report["kv"] == "int8":
        axes.text(0.5, 0.5, "Already int8. Use --kv fp16.", ha="center")
        axes.set_axis_off()
        return
    for name, role, figure in INT8_ERRORS:
        style = "-" if figure == "int8_error" else ":"
        errors = 100 * _by_layer(report, role, figure)
        axes.plot(errors, f".{style}", color=f"C{ROLES.index(role)}", label=name)
    axes.set_ylim(bottom=0)
    axes.legend()


def _sizes(axes: Axes, report: Report) -> None:
    windows = shown_windows(report)
    bars = axes.bar([f"{w['tokens']:,}" for w in windows], [w["bytes"] / 1e6 for w in windows])
    axes.bar_label(bars, fmt="{:,.1f}")
    axes.margins(y=0.1)
    axes.set(title=f"{report['bytes_per_token']:,} bytes per token", xlabel="window", ylabel="MB")


def _copies(axes: Axes, report: Report) -> None:
    for kind, path in sorted({(copy["kind"], copy["path"]) for copy in report["copies"]}):
        alike = [copy for copy in report["copies"] if (copy["kind"], copy["path"]) == (kind, path)]
        ends = [copy["first_token"] + copy["tokens"] for copy in alike]
        axes.plot(ends, [copy["seconds"] * 1e3 for copy in alike], "o", label=f"{kind}, {path}")
    axes.set(title="Time of each copy", xlabel="tokens in the cache", ylabel="ms")
    axes.set_yscale("symlog", linthresh=1)  # a move to another window takes far longer
    axes.yaxis.set_major_locator(FixedLocator([0, 0.25, 0.5, 0.75, 1, 10, 100, 1000]))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylim(0, max(1, 1.2 * axes.get_ylim()[1]))
    axes.legend()


def _by_layer(report: Report, role: str, figure: str) -> np.ndarray:
    return np.array([layer[role][figure] for layer in report["layers"]])


def _heat_map(axes: Axes, columns: list[np.ndarray], scale: LogNorm | None, unit: str) -> None:
    grid = np.full((max(map(len, columns)), len(columns)), np.nan)  # layers may differ in size
    for layer, column in enumerate(columns):
        grid[: len(column), layer] = column
    image = axes.imshow(grid, aspect="auto", origin="lower", norm=scale, interpolation="nearest")
    ticks = (1, 2, 4, 8, 16) if scale else None
    axes.figure.colorbar(image, label=unit, ticks=ticks, format="%g").minorticks_off()
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _label(axes: Axes, title: str, vertical: str) -> None:
    axes.set(title=title, xlabel="layer", ylabel=vertical)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
