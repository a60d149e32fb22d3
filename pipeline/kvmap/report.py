"""The report as JSON data. The tables and the plot show the same figures."""

from dataclasses import asdict
from typing import Any

from pipeline import StaticLLMPipeline
from pipeline.kvmap.ranges import measure
from pipeline.kvmap.run import Run

Report = dict[str, Any]

ROLES = ("key", "value")
# The label, the role and the report's field of each error that is shown.
INT8_ERRORS = (
    ("keys", "key", "int8_error"),
    ("keys, if not rotated", "key", "int8_error_unrotated"),
    ("values", "value", "int8_error"),
)


def build_report(llm: StaticLLMPipeline, run: Run | None) -> Report:
    layout = llm.kv_layout()
    layers = [{"layer": index, **asdict(layer)} for index, layer in enumerate(layout.layers)]
    report = {
        "model": llm.name,
        "device": llm.device,
        "kv": layout.kv,
        "weight_formats": layout.weight_formats,
        "max_context": llm.max_context,
        "prefill_rows": layout.prefill_rows,
        "decode_rows": layout.decode_rows,
        "bytes_per_token": layout.bytes_per_token,
        "state_bytes": layout.state_bytes,
        "windows": [
            {"tokens": window, "bytes": size}
            for window, size in zip(layout.windows, layout.window_bytes, strict=True)
        ],
        "window": layout.window,
        "layers": layers,
    }
    if run:
        for layer, pair in zip(layers, run.layers, strict=True):
            layer["first_token"] = len(run.token_ids) - pair[0].shape[2]
            for role, rows in zip(ROLES, pair, strict=True):
                layer[role] = measure(rows, role, layout.kv)
        report["tokens"] = len(run.token_ids)
        report["copies"] = [asdict(copy) for copy in run.copies]
    return report


def shown_windows(report: Report) -> list[dict[str, int]]:
    """Only each doubling and the last, because the CPU has a window for every block."""
    shown: list[dict[str, int]] = []
    for window in report["windows"][:-1]:
        if not shown or window["tokens"] >= 2 * shown[-1]["tokens"]:
            shown.append(window)
    return [*shown, report["windows"][-1]]
