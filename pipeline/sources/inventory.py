"""The models that are on this disk: the Hub's downloads, our exports, and Ollama's files."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pipeline.errors import PipelineError
from pipeline.sources import child, export, files, hub, ir
from pipeline.sources.architecture import check_architecture
from pipeline.sources.checkpoint import INT4_FROM_PARAMETERS
from pipeline.sources.gguf import names as gguf
from pipeline.sources.gguf import ollama
from pipeline.sources.recommended import spelled_out
from pipeline.store import Store

_GGUF_TYPE = re.compile(r"[-._]((?:Q\d\w*)|B?F16|F32)$", re.IGNORECASE)
_AS_INT8 = 1.8  # the most by which a GGUF file of four bits grows


@dataclass(frozen=True)
class StoredModel:
    name: str
    source: str  # what the pipeline is given
    label: str  # the pipeline's name for it, which its entries in the cache have
    kind: Literal["checkpoint", "IR", "GGUF", "Ollama"]
    files: tuple[Path, ...] = ()  # the weights that it came with
    folder: Path | None = None  # that holds its config
    export: Path | None = None  # the one that was used last

    @property
    def config(self) -> dict[str, Any]:
        config = files.read_settings(self.folder / files.CONFIG) if self.folder else {}
        return config.get("text_config") or config

    @property
    def is_runnable(self) -> bool:
        return self.kind != "checkpoint" or self.export is not None or child.can_run()

    @property
    def weights(self) -> str | None:
        """The format to ask for, so that nothing is exported again."""
        return ir.weight_format(self.export / files.GRAPH) if self.export else None

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self._weight_files)

    @property
    def modified(self) -> float:
        return self._weight_files[0].stat().st_mtime

    @property
    def running_bytes(self) -> int:
        """An estimate of its weights in memory."""
        if self.export:
            return (self.export / files.WEIGHTS).stat().st_size
        if self.kind == "checkpoint":  # of 16 bits, as nearly all are
            return self.size // (4 if self.size // 2 >= INT4_FROM_PARAMETERS else 2)
        keeps_size = self.kind == "IR" or re.search("Q8_0$|F16$|F32$", self.label, re.IGNORECASE)
        return int(self.size * (1 if keeps_size else _AS_INT8))

    @property
    def _weight_files(self) -> tuple[Path, ...]:
        return self.files or ((self.export / files.WEIGHTS,) if self.export else ())


def stored_models(store: Store) -> list[StoredModel]:
    return sorted(_models(store, lambda name: True), key=lambda model: model.name.lower())


def find_stored(name: str, store: Store) -> StoredModel | None:
    """By the name that it is listed under. That is never read as a path."""
    wanted = plain_name(spelled_out(name))
    for model in _models(store, lambda found: wanted.startswith(plain_name(found))):
        if plain_name(model.name) == wanted:
            return model
    return None


def plain_name(name: str) -> str:
    return name.lower().removesuffix(":latest")


def _models(store: Store, may_match: Callable[[str], bool]) -> Iterator[StoredModel]:
    exports = export.by_origin(store)
    for hub_id, folder in hub.downloads():
        if may_match(hub_id):
            with suppress(PipelineError, OSError):  # such as a model for images
                if model := _from_hub(hub_id, exports.get(hub_id)):
                    exports.pop(hub_id, None)
                    yield model
                yield from _gguf_files(hub_id, folder)
    for origin, folder in exports.items():
        name = Path(origin).name if Path(origin).is_absolute() else origin
        if may_match(name) and (name == origin or Path(origin).is_dir()):
            yield StoredModel(name, origin, name, "checkpoint", (), folder, folder)
    for name, manifest in ollama.manifests():
        if may_match(name) and (blob := ollama.runnable_weights(manifest)):
            yield StoredModel(name, name, name, "Ollama", (blob,))


def _from_hub(hub_id: str, exported: Path | None) -> StoredModel | None:
    if not (folder := hub.find_on_disk(hub_id)):
        return None
    names = files.names_in(folder)
    check_architecture(hub_id, files.read_settings(folder / files.CONFIG))
    weights = tuple(folder / name for name in files.weight_files(folder, names))
    if files.graphs_in(names):
        return StoredModel(hub_id, hub_id, hub_id, "IR", weights, folder)
    return StoredModel(hub_id, hub_id, hub_id, "checkpoint", weights, folder, exported)


def _gguf_files(hub_id: str, folder: Path) -> Iterator[StoredModel]:
    models = gguf.models_among(hub.names_under(folder))
    for first in models:
        label, parts = gguf.model_name(first), tuple(folder / p for p in gguf.parts_of(first))
        kind = _GGUF_TYPE.search(label)
        name = (
            f"{hub_id}:{kind[1] if kind and gguf.matching(models, kind[1]) == [first] else first}"
        )
        if all(map(Path.is_file, parts)):
            yield StoredModel(name, name, label, "GGUF", parts)
