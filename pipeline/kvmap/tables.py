"""The report as text."""

from collections import defaultdict
from itertools import groupby
from statistics import median
from typing import Any

from pipeline.cli.tables import size, table
from pipeline.kvmap.ranges import OUTLIER_RATIO
from pipeline.kvmap.report import INT8_ERRORS, ROLES, Report, shown_windows

_CHANNELS_SHOWN = 6


def as_text(report: Report) -> str:
    sections = [_heading, _layers, _windows]
    if "tokens" in report:
        sections += [_ranges, _int8_summary, _copies]
    return "\n\n".join(section(report) for section in sections)


def _heading(report: Report) -> str:
    prefill_rows = " or ".join(map(str, report["prefill_rows"]))
    return (
        f"{report['model']} on {report['device']}, {report['kv']} cache\n"
        f"Weights: {', '.join(report['weight_formats'])}\n"
        f"Tokens per call: {prefill_rows} in prefill, {report['decode_rows']} in decode"
    )


def _layers(report: Report) -> str:
    alike = defaultdict(list)
    for layer in report["layers"]:
        rows = tuple(
            (
                tensor["role"],
                tensor["dtype"],
                " x ".join(map(str, tensor["shape"])),
                ", ".join(tensor["axes"]),
                ", ".join(map(str, tensor["strides"])),
                layer["sliding_window"] or "none",
            )
            for tensor in layer["tensors"]
        )
        alike[rows].append(layer["layer"])
    return table(
        f"Layers, at a window of {report['window']:,} tokens",
        ["Layers", "Tensor", "Type", "Shape", "Layout", "Strides (bytes)", "Sliding window"],
        (
            ["" if index else _as_ranges(numbers), *row]
            for rows, numbers in alike.items()
            for index, row in enumerate(rows)
        ),
    )


def _as_ranges(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _windows(report: Report) -> str:
    title, last = f"{report['bytes_per_token']:,} bytes per token", report["windows"][-1]
    if last["bytes"] < last["tokens"] * report["bytes_per_token"]:
        sliding = sum(bool(layer["sliding_window"]) for layer in report["layers"])
        title += f", until the {sliding} layers with a sliding window stop growing"
    if report["state_bytes"]:
        title += f", and {size(report['state_bytes'])} for each copy of the recurrent state"
    return table(
        title,
        ["Window", "Total"],
        ([f"{w['tokens']:,}", f"{w['bytes'] / 1e6:,.2f} MB"] for w in shown_windows(report)),
    )


def _ranges(report: Report) -> str:
    title = f"Measured on {report['tokens']:,} tokens"
    if firsts := [layer["first_token"] for layer in report["layers"] if layer["first_token"]]:
        held = " or ".join(f"{report['tokens'] - first:,}" for first in sorted(set(firsts)))
        title += f", of which {len(firsts)} layers with a sliding window hold only the last {held}"
    return table(
        f"{title}. An outlier channel's RMS is over {OUTLIER_RATIO} times its head's median.",
        ["Layer", "Head"]
        + [f"{name} {column}" for name in "KV" for column in ("range", "int8 error", "outliers")],
        (
            [layer["layer"], head, *_head_cells(key), *_head_cells(value)]
            for layer in report["layers"]
            for head, (key, value) in enumerate(
                zip(*(layer[role]["heads"] for role in ROLES), strict=True)
            )
        ),
    )


def _head_cells(head: dict[str, Any]) -> list[str]:
    channels = head["outlier_channels"]
    listed = ",".join(map(str, channels[:_CHANNELS_SHOWN])) or "-"
    if len(channels) > _CHANNELS_SHOWN:
        listed += f" and {len(channels) - _CHANNELS_SHOWN} more"
    error = f"{head['int8_error']:.2%}" if "int8_error" in head else "-"
    return [f"{head['min']:.3g} to {head['max']:.3g}", error, listed]


def _int8_summary(report: Report) -> str:
    if report["kv"] == "int8":
        return "These values are already rounded to int8. To see the error, use --kv fp16."

    def row(name: str, role: str, figure: str) -> list[str]:
        errors = [layer[role][figure] for layer in report["layers"]]
        worst = f"{max(errors):.2%} in layer {errors.index(max(errors))}"
        return [name, f"{sum(errors) / len(errors):.2%}", worst]

    return table(
        "The error that int8 would cause, as a share of the RMS",
        ["Tensor", "Mean", "Worst"],
        (row(*error) for error in INT8_ERRORS),
    )


def _copies(report: Report) -> str:
    alike = defaultdict(list)
    for copy in report["copies"]:
        alike[copy["kind"], copy["path"], copy["tokens"], copy["bytes"]].append(copy["seconds"])
    return table(
        "Copies into the cache, each of every layer (--json lists them one by one)",
        ["Kind", "Path", "Tokens", "Bytes", "Copies", "Median ms", "Longest ms"],
        (
            [kind, path, f"{tokens:,}", f"{copied:,}", len(seconds)]
            + [f"{pick(seconds) * 1e3:.3f}" for pick in (median, max)]
            for (kind, path, tokens, copied), seconds in alike.items()
        ),
    )
