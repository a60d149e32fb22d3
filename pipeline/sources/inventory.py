"""The models that are on this disk: the Hub's downloads, our exports, and Ollama's files."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pipeline.errors import PipelineError
from pipeline.sources import export, files, hub, ir
from pipeline.sources.architecture import check_architecture
from pipeline.sources.encoder import is_encoder
from pipeline.sources.gguf import names as gguf
from pipeline.sources.gguf import ollama
from pipeline.sources.recommended import spelled_out
from pipeline.store import Store

_GGUF_TYPE = re.compile(r"[-._](Q\d\w*|B?F16|F32)$", re.IGNORECASE)
_AS_INT8 = 1.8  # the largest factor by which a 4-bit GGUF file grows when converted to int8

Kind = Literal["checkpoint", "IR", "GGUF", "Ollama", "embedding"]


@dataclass(frozen=True)
class StoredModel:
    name: str
    label: str  # the pipeline's name for it, which its entries in the cache have
    kind: Kind
    files: Sequence[Path]  # the weights that it came with. An export may have outlived them.
    export: Path | None  # the one that was used last
    config: dict[str, Any]
    size: int
    modified: float
    running_bytes: int  # an estimate of its weights in memory

    @property
    def source(self) -> str:
        """The ``model`` argument that loads it."""
        return hub.url_of(self.name) if self.kind in ("checkpoint", "IR") else self.name

    @property
    def needs_export(self) -> bool:
        return self.kind == "checkpoint" and self.export is None

    @property
    def weights(self) -> str | None:
        """The format to ask for, so that nothing is exported again."""
        return ir.weight_format(self.export / files.GRAPH) if self.export else None


def stored_models(store: Store) -> list[StoredModel]:
    return sorted(_models(store, lambda name: True), key=lambda model: model.name.lower())


def stored_encoders() -> Iterator[StoredModel]:
    """The embedding models that have been downloaded."""
    for hub_id, folder in hub.downloads():
        with suppress(PipelineError, OSError):
            if is_encoder(folder) and hub.find_on_disk(hub_id):
                weights = files.weight_files(folder, files.names_in(folder))
                yield _described(hub_id, hub_id, "embedding", [folder / name for name in weights])


def find_stored(name: str, store: Store) -> StoredModel | None:
    """``name`` is never read as a path."""
    typed = tuple(map(_plain, (name, spelled_out(name))))
    likely = _models(store, lambda found: any(each.startswith(_plain(found)) for each in typed))
    by_name = {model.name: model for model in likely}
    return by_name.get(meant_by(name, list(by_name)) or "")


def meant_by(name: str, names: Sequence[str]) -> str | None:
    """The one of ``names`` that the user means, or None.

    An exact match comes first, then one that ignores case and ":latest", then the Hub id for a
    recommended model's short name.
    """
    if name in names:
        return name
    alike = (n for typed in (name, spelled_out(name)) for n in names if _plain(n) == _plain(typed))
    return next(alike, None)


def _plain(name: str) -> str:
    return name.lower().removesuffix(":latest")


def _models(store: Store, may_match: Callable[[str], bool]) -> Iterator[StoredModel]:
    """The models on disk, except those that are damaged or known not to run."""
    exports, downloads = export.by_origin(store), dict(hub.downloads())
    for hub_id in filter(may_match, downloads.keys() | filter(hub.is_hub_id, exports)):
        with suppress(PipelineError, OSError):
            yield from _from_hub(hub_id, exports[hub_id][-1] if hub_id in exports else None)
        if hub_id in downloads:
            yield from _gguf_files(hub_id, downloads[hub_id])
    for name, manifest in ollama.manifests():
        with suppress(PipelineError, OSError):
            if may_match(name):
                yield _described(name, name, "Ollama", [ollama.checked_weights(name, manifest)])


def _from_hub(hub_id: str, exported: Path | None) -> Iterator[StoredModel]:
    download = hub.find_on_disk(hub_id)
    if folder := download or exported:
        names, config = files.names_in(folder), files.read_settings(folder / files.CONFIG)
        check_architecture(hub_id, config)
        weights = [folder / name for name in files.weight_files(folder, names)] if download else []
        is_ir = download and files.graphs_in(names)
        kind: Kind = "IR" if is_ir else "checkpoint"
        yield _described(hub_id, hub_id, kind, weights, None if is_ir else exported, config)


def _gguf_files(hub_id: str, folder: Path) -> Iterator[StoredModel]:
    models = gguf.models_among(hub.names_under(folder))
    for first in models:
        label = gguf.model_name(first)
        kind = _GGUF_TYPE.search(label)
        tag = kind[1] if kind and gguf.matching(models, kind[1]) == [first] else first
        with suppress(PipelineError, OSError):
            gguf.check_type(first)
            yield _described(
                f"{hub_id}:{tag}", label, "GGUF", [folder / p for p in gguf.parts_of(first)]
            )


def _described(
    name: str,
    label: str,
    kind: Kind,
    weights: list[Path],
    exported: Path | None = None,
    config: dict[str, Any] | None = None,
) -> StoredModel:
    made = [(exported / files.WEIGHTS).stat()] if exported else []
    found = [file.stat() for file in weights] or made
    size = sum(each.st_size for each in found)
    grows = kind in ("GGUF", "Ollama") and not re.search("(Q8_0|F16|F32)$", label, re.IGNORECASE)
    running = made[0].st_size if made else int(size * (_AS_INT8 if grows else 1))
    return StoredModel(
        name, label, kind, weights, exported, config or {}, size, found[0].st_mtime, running
    )
