"""The chat's output. Replies go to standard output, and everything else to standard error."""

import logging
import os
import shutil
import sys
from typing import TYPE_CHECKING, TextIO

from pipeline.cli import printable
from pipeline.reply import Piece

if TYPE_CHECKING:
    from pipeline.chat.markdown import Renderer

_DIM, _NORMAL = "\x1b[2m", "\x1b[0m"
_LONG_PROMPT = 256  # tokens left to compute, above which progress is shown


class Display:
    def __init__(self, markdown: bool = False) -> None:
        """``markdown`` applies only to a stream that is a terminal."""
        self._markdown = markdown
        self._is_terminal = sys.stderr.isatty()
        self._dims = self._is_terminal and _has_styles()
        self._stream: TextIO | None = None  # that the reply is being written to
        self._renderer: Renderer | None = None
        self._is_line_open = False
        self._waiting: list[str] = []  # status lines, until the reply has ended
        self._progress_width = 0
        self._tenths_shown: int | None = None

    def note(self, text: str) -> None:
        self.end()
        print(printable(text), file=sys.stderr, flush=True)

    def piece(self, piece: Piece, is_prose: bool = True) -> None:
        for stream, text in ((sys.stderr, piece.reasoning), (sys.stdout, piece.text)):
            if text := printable(text):
                if stream is not self._stream:
                    self._begin(stream, is_prose)
                self._write(self._renderer.push(text) if self._renderer else text)

    def progress(self, done: int, total: int) -> None:
        """One line that is rewritten on a terminal, and a line for each tenth in a log."""
        if done >= total:
            if not self._stream:  # a reply may have to compute its prompt again
                self.end()
            return
        if self._stream or (self._tenths_shown is None and total - done < _LONG_PROMPT):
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
        """A logging filter. A status line gets a line of its own, and never splits a reply."""
        if self._stream:
            self._waiting.append(record.getMessage())
            return False
        self.end()
        return True

    def end(self) -> None:
        """Ends the reply or the progress line, and prints the status lines that were held back."""
        self._end_line()
        while self._waiting:
            print(printable(self._waiting.pop(0)), file=sys.stderr, flush=True)

    def _begin(self, stream: TextIO, is_prose: bool) -> None:
        self._end_line()
        self._stream = stream
        if self._markdown and is_prose and stream.isatty():
            from pipeline.chat.markdown import Renderer  # slow to import

            width = shutil.get_terminal_size().columns - 1  # some terminals wrap a full line
            self._renderer = Renderer(width, styled=stream is sys.stdout and _has_styles())

    def _end_line(self) -> None:
        if self._progress_width:
            print(f"\r{' ' * self._progress_width}\r", end="", file=sys.stderr, flush=True)
        if self._renderer:
            self._write(self._renderer.finish())
        if self._is_line_open:
            print(file=self._stream, flush=True)
        self._stream = self._renderer = self._tenths_shown = None
        self._is_line_open, self._progress_width = False, 0

    def _write(self, text: str) -> None:
        if text:
            self._is_line_open = not text.endswith("\n")
            dim = self._dims and self._stream is sys.stderr
            print(f"{_DIM}{text}{_NORMAL}" if dim else text, end="", file=self._stream, flush=True)


def _has_styles() -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    # The old Windows console shows escape codes as text. Newer terminals announce themselves.
    return os.name != "nt" or "WT_SESSION" in os.environ or "TERM_PROGRAM" in os.environ
