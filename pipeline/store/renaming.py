"""Puts a finished file or folder in its place."""

import time
from pathlib import Path

_LOCKED = (5, 32, 33)  # Windows's errors: access denied, a sharing violation and a lock violation
_PAUSES = [0.05 * 2**attempt for attempt in range(9)]  # seconds, 25 in all


def put_in_place(source: Path, target: Path) -> None:
    """Renames, with retries on Windows, where a virus scanner briefly locks new files."""
    for pause in _PAUSES:
        try:
            source.replace(target)
        except OSError as error:
            if getattr(error, "winerror", None) not in _LOCKED:
                raise
            time.sleep(pause)
        else:
            return
    source.replace(target)
