"""The record of what an entry holds. Its modification time is the entry's last use."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

MANIFEST = ".entry.json"

FileHash = Callable[[Path], str]


@dataclass(frozen=True)
class Manifest:
    label: str
    sizes: dict[str, int]
    hashes: dict[str, str] = field(default_factory=dict)  # release 0.1.0 wrote none

    def describes(self, folder: Path, hash_of: FileHash) -> bool:
        try:
            return all(
                (folder / name).stat().st_size == size for name, size in self.sizes.items()
            ) and all(hash_of(folder / name) == known for name, known in self.hashes.items())
        except OSError:
            return False


def file_sizes(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def seal(folder: Path, label: str, hash_of: FileHash) -> None:
    """Record what the entry holds, and flush it so that a power cut cannot truncate it."""
    sizes = file_sizes(folder)
    for name in sizes:
        _flush(folder / name)
    manifest = Manifest(label, sizes, {name: hash_of(folder / name) for name in sizes})
    (folder / MANIFEST).write_text(json.dumps(asdict(manifest)), encoding="utf-8")
    _flush(folder / MANIFEST)


def read_manifest(folder: Path) -> Manifest | None:
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        return Manifest(fields["label"], dict(fields["sizes"]), dict(fields.get("hashes", {})))
    except OSError, ValueError, KeyError, TypeError:
        return None


def _flush(file: Path) -> None:
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
