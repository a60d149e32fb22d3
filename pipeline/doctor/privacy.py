"""Takes what is the user's own out of a report that is meant to be published."""

import getpass
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.doctor.report import Report

_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+")
# The fields that can hold a user's name or path. The others are left as they are.
_FREE_TEXT = ("name", "error", "device_reason", "no_npu_cause", "path", "properties")


def without_user(report: Report, given: Iterable[object]) -> Report:
    """``report`` without the user's name, their folders, and the models and paths in ``given``.

    A model on the Hub keeps its name.
    """
    hidden = {str(Path.home()): "~"}
    with suppress(OSError):  # a container may have no name for its user
        hidden[getpass.getuser()] = "<user>"
    found = [report.get("cache", {}).get("path"), report.get("model", {}).get("name")]
    for text in map(str, filter(None, [*given, *found])):
        path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111  (pathlib's can raise)
        if os.path.lexists(path) or not _HUB_ID.fullmatch(text):
            spellings = [text, str(path), os.path.realpath(path), Path(os.path.realpath(path)).name]
            spellings += [path.name, re.sub(r"(-\d+-of-\d+)?\.gguf$", "", path.name)]
            if os.path.isdir(path):  # noqa: PTH112
                spellings += [file.stem for file in path.glob("*.gguf")]
            hidden |= dict.fromkeys(spellings, "<local>")
    # A name of one character, such as "." or "/", says nothing and occurs everywhere.
    longest_first = sorted((text for text in hidden if len(text) > 1), key=len, reverse=True)
    pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)")

    def scrubbed(value: Any, is_free: bool) -> Any:
        if isinstance(value, dict):
            return {k: scrubbed(item, is_free or k in _FREE_TEXT) for k, item in value.items()}
        if is_free and isinstance(value, str):
            return pattern.sub(lambda match: hidden[match[0]], value)
        return value

    return scrubbed(report, False)
