"""Text files and piped input."""

import os
import stat
import sys
from pathlib import Path

from pipeline.api import MAX_CHARACTERS
from pipeline.errors import InvalidInput

STANDARD_INPUT = "-"


def as_message(path: str) -> str:
    """A file under its name, so that a question can refer to it."""
    text = read_text(path).rstrip()
    if not text:
        raise InvalidInput(f"There is no text in {_name(path)}.")
    return text if path == STANDARD_INPUT else f"File {Path(path).name}:\n\n{text}"


def read_text(path: str, max_characters: int = MAX_CHARACTERS) -> str:
    is_file = path != STANDARD_INPUT
    if not is_file and sys.stdin is None:  # closed by whoever started the command
        return ""
    source = path if is_file else sys.stdin.fileno()
    not_text = f"Cannot read {_name(path)}: it is not UTF-8 text"
    advice = "Save it as plain text in UTF-8."
    try:
        with open(source, encoding="utf-8-sig", closefd=is_file) as stream:
            text = stream.read(max_characters + 1)
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{not_text}. {advice}") from error
    except OSError as error:
        raise InvalidInput(f"Cannot read {_name(path)}: {error.strerror}.") from error
    if "\0" in text:
        raise InvalidInput(f"{not_text}, as it has NUL bytes. {advice}")
    if len(text) > max_characters:
        raise InvalidInput(
            f"There are more than {max_characters:,} characters in {_name(path)}, which is far "
            "more than can be used. Give a part of it."
        )
    return text


def is_input_redirected() -> bool:
    """Whether standard input is a pipe or a file, and neither a terminal nor the null device."""
    mode = os.fstat(sys.stdin.fileno()).st_mode if sys.stdin else 0
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def _name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path
