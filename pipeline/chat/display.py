"""The chat's output. Replies go to standard output, and everything else to standard error."""

import logging
import os
import sys
from typing import TextIO

from pipeline.cli import printable
from pipeline.reply import Piece

_DIM, _NORMAL = "\x1b[2m", "\x1b[0m"
_LONG_PROMPT = 256  # tokens left to compute, above which progress is shown


class Display:
    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._dims = self._is_terminal and _has_styles()
        self._open_line: TextIO | None = None  # the stream whose last line is unfinished
        self._progress_width = 0
        self._tenths_shown: int | None = None

    def note(self, text: str) -> None:
        self.end_line()
        self._write(sys.stderr, text + "\n")

    def piece(self, piece: Piece) -> None:
        self._write(sys.stderr, piece.reasoning, dim=self._dims)
        self._write(sys.stdout, piece.text)

    def progress(self, done: int, total: int) -> None:
        """One line that is rewritten on a terminal, and a line for each tenth in a log."""
        if done >= total:
            self.end_line()
            return
        if self._tenths_shown is None and total - done < _LONG_PROMPT:
            return
        line = f"Reading the prompt: {done:,} of {total:,} tokens"
        tenths = 10 * done // total
        if self._is_terminal:
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
            self._progress_width = len(line)
        elif tenths != self._tenths_shown:
            print(line, file=sys.stderr, flush=True)
        self._tenths_shown = tenths

    def make_way(self, record: logging.LogRecord) -> bool:
        """A logging filter that gives a status line a line of its own, and spares a piped reply."""
        if sys.stdout.isatty() or self._open_line is not sys.stdout:
            self.end_line()
        return True

    def end_line(self) -> None:
        if self._progress_width:
            print(f"\r{' ' * self._progress_width}\r", end="", file=sys.stderr, flush=True)
        if self._open_line:
            print(file=self._open_line, flush=True)
        self._open_line, self._progress_width, self._tenths_shown = None, 0, None

    def _write(self, stream: TextIO, text: str, dim: bool = False) -> None:
        if not (text := printable(text)):
            return
        if stream is not self._open_line:
            self.end_line()
        self._open_line = None if text.endswith("\n") else stream
        print(f"{_DIM}{text}{_NORMAL}" if dim else text, end="", file=stream, flush=True)


def _has_styles() -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    # The old Windows console shows escape codes as text. Newer terminals announce themselves.
    return os.name != "nt" or "WT_SESSION" in os.environ or "TERM_PROGRAM" in os.environ
