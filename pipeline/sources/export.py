"""Export a checkpoint once, and find that export again."""

import json
import logging
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipeline.errors import MissingExtra, UnsupportedModel
from pipeline.sources import child, conversion, files
from pipeline.sources.checkpoint import Checkpoint
from pipeline.store import Store

log = logging.getLogger(__name__)

# Raise it when older exports must not be used. The tools' versions are not in the key, because an
# export stays valid when they are upgraded or uninstalled.
_FORMAT = 1
_RECORD = "checkpoint.json"


def check_exportable(name: str, config: dict[str, Any]) -> None:
    if config.get("quantization_config"):
        raise UnsupportedModel(
            f"{name} is already quantised for another runtime. Choose the original checkpoint, "
            "or an OpenVINO IR of it."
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
    name: str,
    folder: Path,
    checkpoint: Checkpoint,
    weight_format: tuple[str, int | None],
    store: Store,
) -> Path:
    weights, group = weight_format
    label = f"{name}, {weights}" + (f" in groups of {group}" if group else "")

    def build(output: Path) -> None:
        check_exportable(name, files.read_settings(folder / files.CONFIG))
        log.info("Exporting %s. This happens once, and can take minutes...", label)
        child.run(name, conversion.convert_model, folder, output, weights, group)
        if (folder / files.GENERATION_CONFIG).is_file():  # the exporter drops what it dislikes
            shutil.copyfile(folder / files.GENERATION_CONFIG, output / files.GENERATION_CONFIG)
        (output / _RECORD).write_text(json.dumps(asdict(checkpoint)), encoding="utf-8")
        for earlier, source in _exports_from(checkpoint.origin, store):
            if source.content_hash != checkpoint.content_hash:
                store.remove(earlier)  # the checkpoint has been replaced

    return store.fetch("exports", _key(checkpoint, weight_format), build, label=label)


def find_without_checkpoint(
    origin: str, weights: str | None, int4_groups: tuple[int, ...], store: Store
) -> Path | None:
    """An export whose download has since been deleted to save space."""
    for _, checkpoint in _exports_from(origin, store):
        weight_format = checkpoint.choose_format(weights, int4_groups)
        return store.find("exports", _key(checkpoint, weight_format))
    return None


def _key(checkpoint: Checkpoint, weight_format: tuple[str, int | None]) -> object:
    return [_FORMAT, checkpoint.content_hash, weight_format]


def _exports_from(origin: str, store: Store) -> Iterator[tuple[Path, Checkpoint]]:
    for entry in store.entries():
        try:
            checkpoint = Checkpoint(**json.loads((entry.path / _RECORD).read_bytes()))
        except (OSError, ValueError):  # another kind of entry, or a damaged one
            continue
        if checkpoint.origin == origin:
            yield entry.path, checkpoint


def _is_built_in(model_type: str) -> bool:
    """Looks at the package's folders, since importing it would bring torch into this process."""
    spec = find_spec("transformers")
    assert spec and spec.origin
    families = {path.name for path in Path(spec.origin).parent.glob("models/*")}
    return model_type.replace("-", "_").removesuffix("_text") in families
