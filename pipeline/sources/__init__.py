"""Obtaining a model: from a Hub id, a folder or a GGUF file to an OpenVINO IR on disk."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import InvalidInput, ModelUnavailable
from pipeline.sources import child, export, files, hub, ir
from pipeline.sources.architecture import check_architecture
from pipeline.sources.checkpoint import Checkpoint
from pipeline.sources.files import ModelFiles
from pipeline.sources.gguf import names as gguf
from pipeline.sources.gguf import ollama
from pipeline.sources.recommended import spelled_out
from pipeline.store import Store

__all__ = ["FROM_GGUF", "WEIGHT_FORMATS", "ModelFiles", "find_export", "obtain"]

log = logging.getLogger(__name__)

WEIGHT_FORMATS = ("int4", "int8", "fp16")
FROM_GGUF = ", from GGUF"  # ends the label of a conversion


@dataclass(frozen=True)
class _Wanted:
    weights: str | None
    int4_groups: tuple[int, ...]
    gguf_weights: str | None
    store: Store


def obtain(
    model: str | Path,
    *,
    weights: str | None,
    int4_groups: tuple[int, ...],
    store: Store,
    gguf_weights: str | None = None,
) -> ModelFiles:
    """Download, export and convert ``model`` as far as that is still to be done.

    An int4 export takes the first of ``int4_groups`` that divides the model's widths. For a GGUF
    file, ``gguf_weights`` is the default for ``weights``.
    """
    if weights is not None and weights not in WEIGHT_FORMATS:
        raise InvalidInput(f"weights must be one of {', '.join(WEIGHT_FORMATS)}, not {weights!r}.")
    if not isinstance(model, str | Path) or model == "":
        raise InvalidInput(f"The model must be a Hub id, a folder or a GGUF file, not {model!r}.")
    wanted = _Wanted(weights, int4_groups, weights or gguf_weights, store)
    try:
        path = Path(os.path.expanduser(model))  # noqa: PTH111  (pathlib raises on an unknown user)
        if path.is_dir():
            return _from_own_folder(path.resolve(), wanted)
        if path.is_file() and gguf.is_gguf(path):
            return _from_gguf(gguf.model_name(path.name), path.absolute(), wanted)
        if path.exists():
            raise ModelUnavailable(
                f"{model} is a file, and not a GGUF file. For a transformers checkpoint or an "
                "OpenVINO IR, give the folder."
            )
        # owner/name without a tag always means the Hub, even if Ollama has a model of that name.
        if isinstance(model, str) and (":" in model or "/" not in model):  # noqa: SIM102
            if blob := ollama.find(model):
                return _from_gguf(model, blob, wanted)
        if isinstance(model, str) and (address := hub.Address.parse(spelled_out(model))):
            return _from_address(model, address, wanted)
        raise ModelUnavailable(
            f"There is no folder or file {model}. Check the path, or give a Hub id (owner/name)."
        )
    except OSError as error:
        raise ModelUnavailable(
            f"Cannot read {error.filename or model} ({error.strerror}). "
            "Check the path and its permissions."
        ) from error


def find_export(hub_id: str, store: Store) -> ModelFiles | None:
    """The model if it is ready to run, with no download and no export."""
    found = export.last_used(hub_id, store)
    return _describe(hub_id, found) if found else None


def _from_own_folder(folder: Path, wanted: _Wanted) -> ModelFiles:
    names = files.names_in(folder)
    if files.has_weights(names) or not (models := gguf.models_among(names)):
        return _from_folder(folder.name, str(folder), folder, wanted)
    if len(models) > 1:
        raise ModelUnavailable(f"{folder} has several GGUF files. Give one: {gguf.listed(models)}")
    return _from_gguf(gguf.model_name(models[0]), folder / models[0], wanted)


def _from_address(text: str, address: hub.Address, wanted: _Wanted) -> ModelFiles:
    hub_id = address.hub_id
    if "/" not in hub_id and address.gguf:
        raise ModelUnavailable(
            f"Ollama has no model {text} on this disk. Fetch it with: ollama pull {text}. If "
            "Ollama keeps its models elsewhere, set OLLAMA_MODELS."
        )
    if hub_id.lower().endswith(".gguf") and text == hub_id:
        raise ModelUnavailable(f"There is no file {text}. Check the path.")
    if address.gguf is None and address.revision != "main":
        raise ModelUnavailable(
            f"{text} is not on the model's main branch. Download it, and give the folder."
        )
    may_be_gguf = address.gguf or not (
        hub.find_on_disk(hub_id) or export.exists(hub_id, wanted.store)
    )
    file = hub.find_gguf(address) if may_be_gguf else None
    if not (address.gguf or file):
        with suppress(hub.OnlyGguf):
            return _from_hub(hub_id, wanted)
    file = file or hub.download_gguf(address)
    return _from_gguf(gguf.model_name(file.name), file, wanted)


def _from_gguf(name: str, file: Path, wanted: _Wanted) -> ModelFiles:
    store, parts = wanted.store, [file.with_name(part) for part in gguf.parts_of(file.name)]
    if missing := [part for part in parts if not part.is_file()]:
        raise ModelUnavailable(f"{name} lacks its file {missing[0]}. Get the whole model.")
    settings = wanted.gguf_weights, wanted.int4_groups if wanted.gguf_weights == "int4" else ()
    made = []

    def build(output: Path) -> None:
        log.info("Converting %s. This happens once, and can take a minute or two...", name)
        child.convert_gguf(name, parts, output, *settings)
        made.append(output)

    here = Path(__file__).parent
    code = [*here.glob("gguf/*.py"), *here.parent.glob("ir/*.py"), here / "tokenizer_file.py"]
    key = [list(map(store.content_hash, parts)), settings, store.code_hash(code)]
    folder = store.fetch("conversions", key, build, label=name + FROM_GGUF)
    return _describe(name, folder, just_exported=bool(made))


def _from_hub(hub_id: str, wanted: _Wanted) -> ModelFiles:
    weights, int4_groups, store = wanted.weights, wanted.int4_groups, wanted.store

    def vet(folder: Path, names: set[str]) -> None:
        _check_model(hub_id, folder, names, weights)
        if not files.graphs_in(names):
            export.check_exportable(hub_id, folder)

    folder = hub.find_on_disk(hub_id)
    if folder is None:
        if exported := export.find_without_checkpoint(hub_id, weights, int4_groups, store):
            return _describe(hub_id, exported)
        folder = hub.download(hub_id, vet)
    hub.complete(hub_id, folder, store)
    return _from_folder(hub_id, hub_id, folder, wanted)


def _from_folder(name: str, origin: str, folder: Path, wanted: _Wanted) -> ModelFiles:
    weights, int4_groups, store = wanted.weights, wanted.int4_groups, wanted.store
    names = files.names_in(folder)
    _check_model(origin, folder, names, weights)
    if not (graphs := files.graphs_in(names)):
        checkpoint = Checkpoint.read(origin, folder, store)
        weight_format = checkpoint.choose_format(weights, int4_groups)
        exported, is_new = export.export(name, folder, checkpoint, weight_format, store)
        return _describe(name, exported, folder, is_new)
    if not all(ir.is_whole(folder / graph) for graph in graphs):
        raise ModelUnavailable(
            f"The IR in {folder} is cut short. Get the model again (in a clone: git lfs pull)."
        )
    return _describe(name, folder)


def _check_model(origin: str, folder: Path, names: set[str], weights: str | None) -> None:
    """The checks that need no weights. ``names`` lists the model's files, downloaded or not."""
    if files.CONFIG not in names:
        raise ModelUnavailable(
            f"{origin} is not a model: it has no {files.CONFIG}. Give the folder of a "
            "transformers checkpoint or of an OpenVINO IR from optimum-intel, or a GGUF file."
        )
    check_architecture(origin, files.read_settings(folder / files.CONFIG))
    needed = files.weight_files(folder, names)
    if not needed or not names.issuperset(needed):
        absent = min(set(needed) - names, default=f"model.safetensors or {files.GRAPH}")
        raise ModelUnavailable(
            f"{origin} lacks its weights ({absent}). Get the whole model; ONNX files do not run "
            "here."
        )
    if graphs := files.graphs_in(names):
        ir.check_weights(origin, folder / graphs[0], weights)
    elif names.isdisjoint(files.VOCABULARIES):
        raise ModelUnavailable(
            f"{origin} has no tokenizer. Put the model's tokenizer.json and tokenizer_config.json "
            "beside its weights."
        )


def _describe(
    name: str, folder: Path, checkpoint: Path | None = None, just_exported: bool = False
) -> ModelFiles:
    graph = folder / files.graphs_in(files.names_in(folder))[0]
    weights = graph.with_suffix(".bin")
    return ModelFiles(
        name=name,
        folder=folder,
        graph=graph,
        weights=weights,
        tokenizer=folder / files.TOKENIZER,
        detokenizer=folder / files.DETOKENIZER,
        config=files.read_settings(folder / files.CONFIG),
        generation_config=files.read_settings((checkpoint or folder) / files.GENERATION_CONFIG),
        stamp=files.stamp_of(graph, weights),
        checkpoint=checkpoint,
        just_exported=just_exported,
    )
