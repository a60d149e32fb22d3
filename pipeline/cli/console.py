"""A command's console, and how a failure ends it."""

import errno
import io
import logging
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from pipeline import PipelineError
from pipeline.api import check_environment

_INTERRUPTED, _BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE
# Written as JSON escapes, so that a JSON document keeps its meaning.
_CONTROL_CHARACTERS: dict[int, str | None] = {
    code: None if code == ord("\r") else f"\\u{code:04x}"
    for code in (*range(0x20), *range(0x7F, 0xA0))
    if chr(code) not in "\t\n"
}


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
        check_environment()
        status = main()
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        sys.exit(_INTERRUPTED)
    except PipelineError as error:
        sys.exit(f"Error: {printable(str(error))}")
    except OSError as error:  # such as standard output on a full disk
        _discard_output()
        sys.exit(_BROKEN_PIPE if _is_broken_pipe(error) else f"Error: {printable(str(error))}")
    except MemoryError:
        sys.exit("Error: Out of memory. Try a smaller model, --weights int4 or --max-context.")
    sys.exit(status)


def printable(text: str) -> str:
    """``text`` without the characters that a terminal would obey instead of showing."""
    return text.translate(_CONTROL_CHARACTERS)


def _is_broken_pipe(error: OSError) -> bool:
    """Windows reports a closed pipe as EINVAL, with neither a file name nor a Windows code."""
    unexplained = not (error.filename or getattr(error, "winerror", None))
    on_windows = sys.platform == "win32" and error.errno == errno.EINVAL and unexplained
    return on_windows or isinstance(error, BrokenPipeError)


def _discard_output() -> None:
    """Python flushes standard output as it exits, and would report the same failure again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _StatusHandler(logging.Handler):
    """Looks standard error up for each line, because a line editor swaps it while it runs."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr, flush=True)
