"""Obtaining a model: from a Hub id or a folder to an OpenVINO IR on disk."""

import os
from pathlib import Path

from pipeline.errors import InvalidInput, ModelUnavailable
from pipeline.sources import export, files, hub, ir
from pipeline.sources.architecture import check_architecture
from pipeline.sources.checkpoint import Checkpoint
from pipeline.sources.files import ModelFiles
from pipeline.store import Store

__all__ = ["WEIGHT_FORMATS", "ModelFiles", "find_export", "obtain"]

WEIGHT_FORMATS = ("int4", "int8", "fp16")


def obtain(
    model: str | Path, *, weights: str | None, int4_groups: tuple[int, ...], store: Store
) -> ModelFiles:
    """Download and export ``model`` as far as that is still to be done.

    An int4 export takes the first of ``int4_groups`` that divides the model's widths.
    """
    if weights is not None and weights not in WEIGHT_FORMATS:
        raise InvalidInput(f"weights must be one of {', '.join(WEIGHT_FORMATS)}, not {weights!r}.")
    if not isinstance(model, str | Path) or model == "":
        raise InvalidInput(f"The model must be a Hub id or a folder, not {model!r}.")
    try:
        path = Path(os.path.expanduser(model))  # noqa: PTH111  (pathlib raises on an unknown user)
        if path.is_dir():
            folder = path.resolve()
            return _from_folder(folder.name, str(folder), folder, weights, int4_groups, store)
        if path.exists():
            raise ModelUnavailable(
                f"{model} is a file. Give the folder of a transformers checkpoint or OpenVINO IR."
            )
        if isinstance(model, Path) or not hub.is_hub_id(model):
            raise ModelUnavailable(
                f"There is no folder {model}. Check the path, or give a Hub id (owner/name)."
            )
        return _from_hub(model, weights, int4_groups, store)
    except OSError as error:
        raise ModelUnavailable(
            f"Cannot read {error.filename or model} ({error.strerror}). "
            "Check the path and its permissions."
        ) from error


def find_export(hub_id: str, store: Store) -> ModelFiles | None:
    """The model if it is ready to run, with no download and no export."""
    found = export.last_used(hub_id, store)
    return _describe(hub_id, found) if found else None


def _from_hub(
    hub_id: str, weights: str | None, int4_groups: tuple[int, ...], store: Store
) -> ModelFiles:
    def vet(folder: Path, names: set[str]) -> None:
        _check_model(hub_id, folder, names, weights)
        if not files.graphs_in(names):
            export.check_exportable(hub_id, files.read_settings(folder / files.CONFIG))

    folder = hub.find_on_disk(hub_id)
    if folder is None:
        if exported := export.find_without_checkpoint(hub_id, weights, int4_groups, store):
            return _describe(hub_id, exported)
        folder = hub.download(hub_id, vet)
    hub.complete(hub_id, folder, store)
    return _from_folder(hub_id, hub_id, folder, weights, int4_groups, store)


def _from_folder(
    name: str,
    origin: str,
    folder: Path,
    weights: str | None,
    int4_groups: tuple[int, ...],
    store: Store,
) -> ModelFiles:
    names = files.names_in(folder)
    _check_model(origin, folder, names, weights)
    if not files.graphs_in(names):
        checkpoint = Checkpoint.read(origin, folder, store)
        weight_format = checkpoint.choose_format(weights, int4_groups)
        exported, is_new = export.export(name, folder, checkpoint, weight_format, store)
        return _describe(name, exported, folder, is_new)
    if not all(ir.is_whole(folder / graph) for graph in files.graphs_in(names)):
        raise ModelUnavailable(
            f"The IR in {folder} is cut short. Get the model again (in a clone: git lfs pull)."
        )
    return _describe(name, folder)


def _check_model(origin: str, folder: Path, names: set[str], weights: str | None) -> None:
    """All that can be refused without the weights. ``names`` are the model's files."""
    if files.CONFIG not in names:
        raise ModelUnavailable(
            f"{origin} is not a model: it has no {files.CONFIG}. Give the folder of a "
            "transformers checkpoint, or of an OpenVINO IR from optimum-intel."
        )
    check_architecture(origin, files.read_settings(folder / files.CONFIG))
    needed = files.weight_files(folder, names)
    if not needed or not names.issuperset(needed):
        absent = min(set(needed) - names, default=f"model.safetensors or {files.GRAPH}")
        raise ModelUnavailable(
            f"{origin} lacks its weights ({absent}). Get the whole model; GGUF and ONNX files do "
            "not run here."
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
