"""Exports and converts in a child process, which gives its gigabytes back when it ends."""

import json
import logging
import os
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from pipeline.children import ChildMain, child_process
from pipeline.errors import InvalidInput, ModelUnavailable, UnsupportedModel
from pipeline.sources import conversion

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONWARNINGS": "ignore",
    "TRANSFORMERS_VERBOSITY": "warning",  # _LoadWatcher reads its warnings
}
_OWN_ERRORS = {kind.__name__: kind for kind in (InvalidInput, ModelUnavailable, UnsupportedModel)}
_SOURCE_LOCATION = re.compile(r"^.*\.[ch]pp:\d+:\n", re.MULTILINE)  # in OpenVINO's messages


def can_run() -> bool:
    return all(find_spec(package) for package in ("optimum", "nncf", "torch", "transformers"))


def run(name: str, source: Path, output: Path, weights: str, group: int | None) -> None:
    _run(f"export {name}", export_main, [str(source), str(output), weights, group])


def export_encoder(name: str, source: Path, output: Path) -> None:
    _run(f"export {name}", encoder_main, [str(source), str(output)])


def convert_gguf(
    name: str, parts: list[Path], output: Path, weights: str | None, int4_groups: tuple[int, ...]
) -> None:
    arguments = [name, list(map(str, parts)), str(output), weights, int4_groups]
    _run(f"convert {name}", gguf_main, arguments)


def _run(task: str, main: ChildMain, arguments: Sequence[object]) -> None:
    """The child shows its progress on standard error, and reports a failure on standard output."""
    with child_process(main, json.dumps(arguments), _ENVIRONMENT) as process:
        report, _ = process.communicate()
    if process.returncode == 0:
        return
    if not report:
        raise ModelUnavailable(
            f"Cannot {task}: the work ended abruptly (status {process.returncode}), most likely "
            "for lack of memory. Close other programs, or choose a ready-made OpenVINO IR."
        )
    kind, error_number, reason = json.loads(report)
    if kind in _OWN_ERRORS:
        raise _OWN_ERRORS[kind](reason)
    if error_number:
        raise OSError(error_number, reason)  # the store turns it into a StorageError
    raise ModelUnavailable(
        f"Cannot {task}: {textwrap.shorten(reason, 400)}\n"
        "Check that its files are whole, or choose a ready-made OpenVINO IR."
    )


def export_main(request: str, report: int) -> None:
    source, output, weights, group = json.loads(request)
    with _reporting(report):
        _quieten_tools()
        conversion.convert_model(Path(source), Path(output), weights, group)


def encoder_main(request: str, report: int) -> None:
    with _reporting(report):
        _quieten_tools()
        conversion.convert_encoder(*map(Path, json.loads(request)))


def gguf_main(request: str, report: int) -> None:
    with _reporting(report):
        from pipeline.sources.gguf.conversion import convert  # which is slow to import

        convert(*json.loads(request))


@contextmanager
def _reporting(report: int) -> Iterator[None]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        yield
    except Exception as error:
        while isinstance(error.__cause__, Exception) and type(error).__name__ not in _OWN_ERRORS:
            error = error.__cause__
        kind = type(error).__name__
        reason = _SOURCE_LOCATION.sub("", str(error)) or kind
        os.write(report, json.dumps([kind, getattr(error, "errno", None), reason]).encode())
        sys.exit(1)


class _LoadWatcher(logging.Handler):
    """Raises on missing weights, which transformers would initialise at random with a warning."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        # An encoder's pooler is not used.
        missing = (line for line in message.splitlines() if "|" in line and "MISSING" in line)
        if "LOAD REPORT" in message and not all(line.startswith("pooler.") for line in missing):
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
