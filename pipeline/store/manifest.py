"""The record of what an entry holds. Its modification time is the entry's last use."""

import json
import os
from pathlib import Path

MANIFEST = ".entry.json"


def file_sizes(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def seal(folder: Path, label: str) -> None:
    """Record what the entry holds, and flush it so that a power cut cannot leave it hollow."""
    sizes = file_sizes(folder)
    for name in sizes:
        with (folder / name).open("rb+") as stream:
            os.fsync(stream.fileno())
    manifest = json.dumps({"label": label, "sizes": sizes})
    (folder / MANIFEST).write_text(manifest, encoding="utf-8")


def read_manifest(folder: Path) -> tuple[str, dict[str, int]] | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return manifest["label"], dict(manifest["sizes"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def is_whole(folder: Path) -> bool:
    manifest = read_manifest(folder)
    if manifest is None:
        return False
    try:
        return all((folder / name).stat().st_size == size for name, size in manifest[1].items())
    except OSError:
        return False
