"""Lists and removes the exports, graphs and compiled models on disk."""

from datetime import datetime
from pathlib import Path
from typing import Any

from pipeline.errors import InvalidInput, StorageError
from pipeline.store import Entry, Store


class DiskCache:
    """Entries are described as JSON data."""

    def __init__(self, cache_dir: str | Path | None) -> None:
        self._store = Store(cache_dir)
        self.root = self._store.root

    def entries(self) -> list[dict[str, Any]]:
        by_label = sorted(self._store.entries(), key=lambda entry: entry.label)
        return [_described(entry) for entry in by_label]

    def remove(self, name: str) -> list[dict[str, Any]]:
        """``name`` is a model's, or one entry's id."""
        chosen = [entry for entry in self._store.entries() if _is_named(entry, name)]
        if not chosen:
            raise InvalidInput(f"The cache in {self.root} has nothing named {name!r}. See --list.")
        if left := sum(not self._store.remove(entry.path) for entry in chosen):
            raise StorageError(
                f"{left} of {len(chosen)} entries could not be removed from {self.root}. Close the "
                "programs that use the model, and check the folder's permissions."
            )
        return [_described(entry) for entry in chosen]


def _is_named(entry: Entry, name: str) -> bool:
    """A label has the model's name first, or last as in "the tokenizer of NAME"."""
    label = entry.label
    return (
        name in (entry.path.name, label)
        or label.startswith((f"{name},", f"{name}:"))
        or (label.startswith("the ") and label.endswith(f" of {name}"))
    )


def _described(entry: Entry) -> dict[str, Any]:
    return {
        "id": entry.path.name,
        "kind": entry.kind,
        "label": entry.label,
        "bytes": entry.size,
        "last_used": datetime.fromtimestamp(entry.last_used).date().isoformat(),
    }
