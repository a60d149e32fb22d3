"""Takes what is the user's own out of a report that is meant to be published."""

import getpass
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.doctor.report import Report


def without_user(report: Report, model: str, *paths: object) -> Report:
    """Their name, their folders, and the names of their own files, in messages too."""
    hidden = {str(Path.home()): "~"}
    with suppress(OSError):  # a container may have no name for its user
        hidden[getpass.getuser()] = "<user>"
    files = [model, *paths, report.get("cache", {}).get("path")]
    for given in filter(None, files):
        path = Path(os.path.expanduser(str(given)))  # noqa: PTH111  (pathlib raises on ~unknown)
        if os.path.lexists(path) or path.is_absolute() or str(given).startswith("."):
            path = path.absolute()
            spellings = [str(given), str(path), str(path.resolve())]
            spellings += [path.resolve().name, path.resolve().stem] if given is model else []
            hidden |= dict.fromkeys(spellings, "<model>" if given is model else "<path>")
    # A name of one character, such as "." or "/", says nothing and occurs everywhere.
    longest_first = sorted((text for text in hidden if len(text) > 1), key=len, reverse=True)
    pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)")

    def scrubbed(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: scrubbed(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(scrubbed, value))
        return pattern.sub(lambda m: hidden[m[0]], value) if isinstance(value, str) else value

    return scrubbed(report)
