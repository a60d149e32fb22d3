"""Export a checkpoint once, and find that export again."""

import json
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from pipeline.errors import MissingExtra, PipelineError, StorageError, UnsupportedModel
from pipeline.sources import child, files, hub
from pipeline.sources.checkpoint import Checkpoint, ExportFormat, hash_of
from pipeline.store import Store

log = logging.getLogger(__name__)

# Raise it when older exports must not be used as they are. The tools' versions are not in the key,
# because an export stays valid when they are upgraded or uninstalled.
_FORMAT = 2
# Format 1 hashed the tokenizer's files into the key too, and held transformers' rewritten copies of
# them. Such an export is upgraded when it is found.
_FIRST_FORMAT = 1
_RECORD = "checkpoint.json"


def check_exportable(name: str, folder: Path) -> None:
    config = files.read_settings(folder / files.CONFIG)
    if config.get("quantization_config"):
        raise UnsupportedModel(
            f"{name} is already quantised for another runtime. Choose a checkpoint of it in 16 "
            "bits, or an OpenVINO IR."
        )
    if not child.can_run():
        raise MissingExtra(f"{name} is a transformers checkpoint. Exporting it", "export")
    # Some models, such as Phi-3, still carry code that transformers has since taken in.
    if config.get("auto_map") and not _is_built_in(str(config.get("model_type"))):
        raise UnsupportedModel(
            f"{name} needs remote code, which is never run here. If you trust it, export it "
            "yourself (optimum-cli export openvino --trust-remote-code) and give that folder."
        )


def export(
    name: str, folder: Path, checkpoint: Checkpoint, weight_format: ExportFormat, store: Store
) -> tuple[Path, bool]:
    """The export's folder, and whether it has just been made."""
    key, label = _key(checkpoint, weight_format), _label(name, weight_format)
    if found := store.find("exports", key):
        return found, False
    with_text_files = replace(checkpoint, content_hash=hash_of(folder, store))
    # An export that was upgraded while its checkpoint was absent still has the format 1 hash.
    for version in (_FIRST_FORMAT, _FORMAT):
        if first := store.find("exports", _key(with_text_files, weight_format, version)):
            return _upgrade(first, folder, checkpoint, key, label, store), False
    made = []

    def build(output: Path) -> None:
        check_exportable(name, folder)
        log.info("Exporting %s. This happens once, and can take minutes...", label)
        child.run(name, folder, output, *weight_format)
        _write_record(checkpoint, output)
        made.append(output)
        current = (checkpoint.content_hash, with_text_files.content_hash)
        if any(each.content_hash not in current for each in _checkpoints(checkpoint.origin, store)):
            log.info("Exports of earlier weights of %s stay. See: static-llm doctor --list", name)

    return store.fetch("exports", key, build, label=label), bool(made)


def find_without_checkpoint(
    hub_id: str, weights: str | None, int4_groups: tuple[int, ...], store: Store
) -> Path | None:
    """The last used export of a download that has since been deleted to save space."""
    for checkpoint in _checkpoints(hub_id, store):
        weight_format = checkpoint.choose_format(weights, int4_groups)
        key = _key(checkpoint, weight_format)
        if found := store.find("exports", key):
            return found
        if first := store.find("exports", _key(checkpoint, weight_format, _FIRST_FORMAT)):
            try:
                text_folder = hub.download(hub_id, with_weights=False)
            except PipelineError:
                return first  # its tokenizer is usually right, and is refused if it drops spaces
            label = _label(hub_id, weight_format)
            return _upgrade(first, text_folder, checkpoint, key, label, store)
    return None


def exists(origin: str, store: Store) -> bool:
    return any(_checkpoints(origin, store))


def last_used(origin: str, store: Store) -> Path | None:
    """The int8 or fp16 export of the checkpoint of ``origin`` that was used last."""
    for checkpoint in _checkpoints(origin, store):
        for weights in ("int8", "fp16"):
            if found := store.find("exports", _key(checkpoint, (weights, None))):
                return found
    return None


def _upgrade(
    first: Path, text_folder: Path, checkpoint: Checkpoint, key: object, label: str, store: Store
) -> Path:
    """Gives an export of the first format the checkpoint's own text files."""

    def link_or_copy(source: str, target: str) -> None:
        if Path(source).name == files.WEIGHTS:
            with suppress(OSError):  # FAT has no hard links
                os.link(source, target)
                return
        shutil.copyfile(source, target)

    def build(output: Path) -> None:
        shutil.copytree(first, output, copy_function=link_or_copy, dirs_exist_ok=True)
        files.copy_text_files(text_folder, output)
        _write_record(checkpoint, output)

    try:
        upgraded = store.fetch("exports", key, build, label=label)
    except StorageError:
        return first
    store.remove(first)
    return upgraded


def _key(checkpoint: Checkpoint, weight_format: ExportFormat, version: int = _FORMAT) -> object:
    return [version, checkpoint.content_hash, weight_format]


def _label(name: str, weight_format: ExportFormat) -> str:
    weights, group = weight_format
    return f"{name}, {weights}" + (f" in groups of {group}" if group else "")


def _write_record(checkpoint: Checkpoint, output: Path) -> None:
    (output / _RECORD).write_text(json.dumps(asdict(checkpoint)), encoding="utf-8")


def by_origin(store: Store) -> dict[str, list[Path]]:
    """The exports of each Hub id or folder, least recently used first."""
    found = defaultdict(list)
    for checkpoint, folder in _records(store):
        found[checkpoint.origin].append(folder)
    return dict(found)


def _checkpoints(origin: str, store: Store) -> Iterator[Checkpoint]:
    """The states of ``origin`` that have been exported, the last used first."""
    return (each for each, _ in reversed(list(_records(store))) if each.origin == origin)


def _records(store: Store) -> Iterator[tuple[Checkpoint, Path]]:
    for folder in store.folders("exports"):
        with suppress(OSError, TypeError, ValueError):  # a damaged one, or an encoder
            yield Checkpoint(**json.loads((folder / _RECORD).read_bytes())), folder


def _is_built_in(model_type: str) -> bool:
    """Whether transformers has this family. It is not imported, since that would load torch."""
    spec = find_spec("transformers")
    assert spec and spec.origin
    families = {path.name for path in Path(spec.origin).parent.glob("models/*")}
    return model_type.replace("-", "_").removesuffix("_text") in families
