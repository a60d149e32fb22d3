"""What every command shares: the model's arguments, the console, and how a failure ends it."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import kvcopy
from pipeline.errors import PipelineError
from pipeline.sources import WEIGHT_FORMATS

if TYPE_CHECKING:
    from pipeline import StaticLLMPipeline

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_INTERRUPTED, _BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE
_CONSTRUCTOR_OPTIONS = (
    "device",
    "weights",
    "max_context",
    "prefill_rows",
    "decode_rows",
    "speculate",
    "kv",
    "cache_dir",
    "self_check",
)
# Written as JSON escapes, so that a JSON document keeps its meaning.
_CONTROL_CHARACTERS: dict[int, str | None] = {
    code: None if code == ord("\r") else f"\\u{code:04x}"
    for code in (*range(0x20), *range(0x7F, 0xA0))
    if chr(code) not in "\t\n"
}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        default=DEFAULT_MODEL,
        help="a Hub id, or a folder with a checkpoint or an OpenVINO IR (default: %(default)s)",
    )
    add("--device", default="auto", help="auto, NPU or CPU (default: %(default)s)")
    add("--weights", choices=WEIGHT_FORMATS, help="format to export a checkpoint to")
    add("--max-context", type=int, metavar="N", help="most tokens in a prompt and its reply")
    add("--prefill-rows", type=int, metavar="N", help="tokens per prefill call")
    add("--decode-rows", type=int, metavar="N", help="tokens per decode call")
    add(
        "--speculate",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="check drafted tokens along with each real one (default: on)",
    )
    add("--kv", choices=("fp16", "int8"), default="fp16", help="KV cache type (default: fp16)")
    add(
        "--cache-dir",
        metavar="FOLDER",
        help="for exports and compiled models (default: $PIPELINE_CACHE, else the user's cache)",
    )
    add(
        "--property",
        "--properties",
        dest="properties",
        action="append",
        type=_key_and_value,
        metavar="KEY=VALUE",
        help="an OpenVINO compile property; may be repeated",
    )
    add(
        "--self-check",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="compare a model that is newly compiled for the NPU with the CPU (default: on)",
    )


def open_pipeline(args: argparse.Namespace, **extra: Any) -> "StaticLLMPipeline":
    """The pipeline that ``add_model_arguments`` describes. Keywords in ``extra`` win."""
    from pipeline import StaticLLMPipeline

    options = {name: getattr(args, name) for name in _CONSTRUCTOR_OPTIONS}
    options["properties"] = dict(args.properties) if args.properties else None
    return StaticLLMPipeline(args.model, **options | extra)


def run_command(main: Callable[[], int | None]) -> NoReturn:
    """Run ``main`` and exit with its status. An error that the user can fix is one message."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    logger = logging.getLogger("pipeline")
    logger.addHandler(_StatusHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        kvcopy.backend()
    except ValueError as error:  # a mistyped KVCOPY_BACKEND
        sys.exit(f"Error: {error}")
    try:
        status = main()
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        _discard_output()
        sys.exit(_BROKEN_PIPE)
    except (PipelineError, OSError) as error:
        if isinstance(error, OSError):  # such as standard output on a full disk
            _discard_output()
        sys.exit(f"Error: {printable(str(error))}")
    except MemoryError:
        sys.exit("Error: Out of memory. Try a smaller model, --weights int4 or --max-context.")
    sys.exit(status)


def printable(text: str) -> str:
    """``text`` without the characters that a terminal would obey instead of showing."""
    return text.translate(_CONTROL_CHARACTERS)


def _key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    return key, value


def _discard_output() -> None:
    """Python flushes standard output as it exits, and would report the same failure again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _StatusHandler(logging.Handler):
    """Looks standard error up for each line, because a line editor swaps it while it runs."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr, flush=True)
