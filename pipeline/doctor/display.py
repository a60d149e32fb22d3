"""The reports as lines of text."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from pipeline.cli.tables import size
from pipeline.doctor.report import USUAL_REPLY_TOKENS, Report

_BACKENDS = {
    "native": "native (C)",
    "copy_to": "copy_to, the slower fallback. Install with a C compiler, and unset KVCOPY_BACKEND.",
}


def machine_lines(report: Report) -> Iterator[str]:
    yield _line("System", f"{report['system']}, {size(report['memory_bytes'])} of memory")
    for package, version in report["versions"].items():
        yield _line(package, version or "not installed")
    for device, name in report["devices"].items():
        yield _line(device, name)
    if npu := report["npu"]:
        major, minor = divmod(npu["compiler"], 1 << 16)
        yield _line("NPU platform", f"{npu['platform']}, {npu['tiles']} tiles")
        yield _line("NPU driver", f"{npu['driver']}, compiler {major}.{minor}")
    else:
        yield _line("NPU", f"not found. {report['no_npu_cause']}")
    yield _line("KV copy", _BACKENDS[report["copy_backend"]])
    cache = report["cache"]
    yield _line("Cache", f"{cache['path']}, {size(cache['bytes'])} in {cache['entries']} entries")


def model_lines(model: Report) -> Iterator[str]:
    yield _line("Model", f"{model['name']}, {' and '.join(model['weights'])}")
    yield _line("Runs on", ". ".join(filter(None, [model["device"], model["device_reason"]])))
    yield _line("Windows", _windows(model["windows"]))
    if check := model["self_check"]:
        yield _line(
            "Self-check",
            f"passed. Logits differ from the CPU's by {check['logit_error']:.1%} "
            f"({check['logit_tolerance']:.0%} allowed), and cached rows by "
            f"{check['row_error']:.1%} ({check['row_tolerance']:.0%} allowed).",
        )
    else:
        yield _line("Self-check", "is for the NPU" if model["device"] == "CPU" else "skipped")
    if timing := model.get("timing"):
        yield _line("Timing", _timing(timing))
    elif model["device"] == "CPU":
        yield _line("Compiled", "without error, and not kept. The graphs and the probe are cached")
    else:
        yield _line("Compiled", "every window that has passed is in the cache")


def comparison_lines(report: Report) -> Iterator[str]:
    for device, timing in report["timings"].items():
        turn = f"{timing['turn_seconds']:.1f} s with a reply of {USUAL_REPLY_TOKENS}"
        yield _line(f"--device {device}", f"{_timing(timing)}: {turn}")
    yield _line("Recommended", f"--device {report['recommended']}")


def entry_lines(entries: list[Report], verb: str) -> Iterator[str]:
    for entry in entries:
        held = size(entry["bytes"])
        yield f"{entry['id']}  {entry['kind']:10} {held:>9}  {entry['last_used']}  {entry['label']}"
    yield f"{verb} {size(sum(entry['bytes'] for entry in entries))} in {len(entries)} entries."


def _timing(timing: Report) -> str:
    return (
        f"first token in {timing['first_token_seconds']:.2f} s for {timing['prompt_tokens']} "
        f"tokens, then {timing['tokens_per_second']:.1f} tokens/s"
    )


def _windows(windows: Sequence[int]) -> str:
    if len({b - a for a, b in pairwise(windows)}) > 1 or len(windows) < 4:
        return " / ".join(f"{window:,}" for window in windows)
    return f"{windows[0]:,} to {windows[-1]:,}, in steps of {windows[1] - windows[0]:,}"


def _line(name: str, text: str) -> str:
    return f"{name:21}{text}"
