"""Lists and removes the models on disk, and what the cache holds of them."""

from datetime import datetime
from pathlib import Path
from typing import Any

from pipeline.errors import InvalidInput, StorageError
from pipeline.sources import hub
from pipeline.sources.inventory import StoredModel, find_stored, plain_name, stored_models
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
        self._remove(chosen)
        return [_described(entry) for entry in chosen]

    def models(self) -> list[StoredModel]:
        return stored_models(self._store)

    def find_model(self, name: str) -> StoredModel | None:
        return find_stored(name, self._store)

    def model_rows(self) -> list[dict[str, Any]]:
        """Also for a model of the user's own, of which only the cache tells."""
        entries, models = self._store.entries(), self.models()
        rows: dict[str, tuple[str, str, int]] = {
            model.label: (model.name, model.kind, model.size if model.files else 0)
            for model in models
        }
        known = set(map(plain_name, rows))
        for entry in entries:
            name = entry.label.rpartition(", ")[0] if entry.kind != "graphs" else entry.label
            if entry.kind in ("exports", "conversions", "graphs") and plain_name(name) not in known:
                rows[name] = name, "cache only", 0
        return [
            {
                "name": name,
                "kind": kind,
                "file_bytes": size,
                "cache_bytes": sum(e.size for e in entries if _is_named(e, label)),
            }
            for label, (name, kind, size) in rows.items()
        ]

    def remove_model(self, name: str) -> tuple[int, list[str]]:
        """The bytes that are freed, and what there is to say about anything that stays."""
        model = self.find_model(name)
        own = [e for e in self._store.entries() if _is_named(e, model.label if model else name)]
        if not (model or own):
            raise InvalidInput(f"There is no model {name!r} on this disk. See: static-llm models")
        heads = [entry for entry in own if entry.kind == "heads"]
        made = [entry for entry in own if entry not in heads]
        kept = [
            f"Its draft head stays. To remove it: static-llm doctor --remove {e.path.name}"
            for e in heads
        ]
        freed = sum(entry.size for entry in made)
        self._remove(made)
        if model and model.kind == "Ollama":
            kept.append(f"Ollama's own file stays. To remove it: ollama rm {model.name}")
        elif model and model.files:
            freed += model.size
            hub.remove(model.files)
        else:
            kept.append("Any files of your own stay.")
        return freed, kept

    def _remove(self, chosen: list[Entry]) -> None:
        if left := sum(not self._store.remove(entry.path) for entry in chosen):
            raise StorageError(
                f"{left} of {len(chosen)} entries could not be removed from {self.root}. Close the "
                "programs that use the model, and check the folder's permissions."
            )


def _is_named(entry: Entry, name: str) -> bool:
    """A label has the model's name first, or last as in "the tokenizer of NAME"."""
    label, spellings = entry.label, {name, name.removesuffix(":latest")}
    return name == entry.path.name or any(
        label == each
        or label.startswith((f"{each},", f"{each}: "))
        or (label.startswith("the ") and label.endswith(f" of {each}"))
        for each in spellings
    )


def _described(entry: Entry) -> dict[str, Any]:
    return {
        "id": entry.path.name,
        "kind": entry.kind,
        "label": entry.label,
        "bytes": entry.size,
        "last_used": datetime.fromtimestamp(entry.last_used).date().isoformat(),
    }
