"""Lists and removes what the cache holds."""

from datetime import datetime

from pipeline import InvalidInput, StorageError
from pipeline.doctor.report import Report
from pipeline.store import Entry, Store


def list_entries(store: Store) -> list[Report]:
    return [_described(entry) for entry in sorted(store.entries(), key=lambda entry: entry.label)]


def remove_entries(store: Store, name: str) -> list[Report]:
    """``name`` is a model's, or one entry's id."""
    chosen = [entry for entry in store.entries() if _is_named(entry, name)]
    if not chosen:
        raise InvalidInput(f"The cache in {store.root} has nothing named {name!r}. See --list.")
    for entry in chosen:
        store.remove(entry.path)
    if left := sum(entry.path.exists() for entry in chosen):
        raise StorageError(
            f"{left} of {len(chosen)} entries could not be removed from {store.root}. Close the "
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


def _described(entry: Entry) -> Report:
    return {
        "id": entry.path.name,
        "kind": entry.kind,
        "label": entry.label,
        "bytes": entry.size,
        "last_used": datetime.fromtimestamp(entry.last_used).date().isoformat(),
    }
