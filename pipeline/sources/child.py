"""Runs an export in a child process, which gives torch's gigabytes back when it ends."""

import json
import logging
import os
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

from pipeline.children import child_process
from pipeline.errors import ModelUnavailable
from pipeline.sources import conversion

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONWARNINGS": "ignore",
    "TRANSFORMERS_VERBOSITY": "warning",  # _LoadWatcher reads its warnings
}


def can_run() -> bool:
    return all(find_spec(package) for package in ("optimum", "nncf", "torch", "transformers"))


def run(name: str, source: Path, output: Path, weights: str, group: int | None) -> None:
    """The child shows its progress on standard error, and reports a failure on standard output."""
    request = json.dumps([str(source), str(output), weights, group])
    with child_process(main, request, _ENVIRONMENT) as process:
        report, _ = process.communicate()
    if process.returncode == 0:
        return
    if not report:
        raise ModelUnavailable(
            f"The export of {name} ended abruptly (status {process.returncode}), most likely for "
            "lack of memory. Close other programs, or choose a ready-made OpenVINO IR."
        )
    error_number, reason = json.loads(report)
    if error_number:
        raise OSError(error_number, reason)  # the store explains these
    raise ModelUnavailable(
        f"Cannot export {name}: {reason}\n"
        "Check that its files are whole, or choose a ready-made OpenVINO IR."
    )


def main(request: str, report: int) -> None:
    source, output, weights, group = json.loads(request)
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        _quieten_tools()
        conversion.convert_model(Path(source), Path(output), weights, group)
    except Exception as error:
        while isinstance(error.__cause__, Exception):
            error = error.__cause__
        reason = textwrap.shorten(str(error) or type(error).__name__, 400)
        os.write(report, json.dumps([getattr(error, "errno", None), reason]).encode())
        sys.exit(1)


class _LoadWatcher(logging.Handler):
    """transformers fills in absent weights at random, and only warns."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if "LOAD REPORT" in message and "MISSING" in message:
            raise ValueError("its files lack some of the weights that config.json calls for.")


def _quieten_tools() -> None:
    """Leave the progress bars, and none of the advice that is meant for the tools' developers."""
    import transformers

    transformers.logging.disable_default_handler()
    transformers.logging.disable_propagation()
    transformers.logging.add_handler(_LoadWatcher())
    logging.getLogger().addHandler(logging.NullHandler())
    for tool in ("nncf", "optimum", "torch.utils.cpp_extension"):  # these print for themselves
        logging.getLogger(tool).addFilter(lambda record: record.levelno >= logging.ERROR)
