"""Lists and removes the models on disk, and what the cache holds of them."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pipeline.errors import InvalidInput, StorageError
from pipeline.sources import FROM_GGUF, export, hub
from pipeline.sources.encoder import ENCODER
from pipeline.sources.inventory import (
    StoredModel,
    find_stored,
    meant_by,
    stored_encoders,
    stored_models,
)
from pipeline.store import Entry, Store


@dataclass(frozen=True)
class Holding:
    """All that the disk holds of one model."""

    name: str
    model: StoredModel | None  # None for one of the user's own
    entries: list[Entry]

    def described(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.model.kind if self.model else "yours",
            "file_bytes": self.model.size if self.model and self.model.files else 0,
            "cache_bytes": sum(entry.size for entry in self.entries),
        }


class DiskCache:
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

    def holdings(self) -> list[Holding]:
        """One for each model, including the user's own, which are known only from the cache."""
        entries, exports = self._store.entries(), export.by_origin(self._store)

        for entry in entries:
            if entry.kind == "exports" and entry.label.endswith(ENCODER):
                exports.setdefault(entry.label.removesuffix(ENCODER), []).append(entry.path)

        def holding(name: str, label: str, model: StoredModel | None = None) -> Holding:
            # Two models can share a label. Exports are slow to redo, so they are matched by origin.
            made = [e for e in entries if e.kind != "exports" and _is_named(e, label)]
            return Holding(
                name, model, made + [e for e in entries if e.path in exports.get(name, ())]
            )

        models = [*self.models(), *stored_encoders()]
        found = {model.name: holding(model.name, model.label, model) for model in models}
        for origin in sorted(exports.keys() - found.keys()):
            found[origin] = holding(origin, origin if hub.is_hub_id(origin) else Path(origin).name)
        for entry in entries:
            is_listed = any(entry in each.entries for each in found.values())
            if entry.kind in ("conversions", "graphs") and not is_listed:
                label = entry.label.removesuffix(FROM_GGUF)
                found.setdefault(label, holding(label, label))
        return list(found.values())

    def remove_model(self, name: str) -> tuple[int, list[str]]:
        """Returns the bytes freed, and a note for the user on each thing that is kept."""
        holdings = {each.name: each for each in self.holdings()}
        if (meant := meant_by(name, list(holdings))) is None:
            raise InvalidInput(f"There is no model {name!r} on this disk. See: static-llm models")
        model, entries = holdings[meant].model, holdings[meant].entries
        made = [entry for entry in entries if entry.kind != "heads"]
        kept = [
            f"Its draft head stays. To remove it: static-llm doctor --remove {entry.path.name}"
            for entry in entries
            if entry not in made
        ]
        self._remove(made)
        freed = sum(entry.size for entry in made)
        if model is None:
            kept.append("Any files of your own stay.")
        elif model.kind == "Ollama":
            kept.append(f"Ollama's own file stays. To remove it: ollama rm {model.name}")
        else:
            freed += hub.remove(model.files)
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
