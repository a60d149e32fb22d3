"""Obtaining a model: from a Hub id or a folder to an OpenVINO IR on disk."""

from pathlib import Path

from pipeline.sources.files import DETOKENIZER, GRAPH, TOKENIZER, WEIGHTS, ModelFiles, read_settings
from pipeline.store import Store, digest

__all__ = ["ModelFiles", "obtain"]


def obtain(
    model: str | Path, *, weights: str | None, int4_groups: tuple[int, ...], store: Store
) -> ModelFiles:
    folder = Path(model).expanduser().resolve()
    return ModelFiles(
        name=folder.name,
        folder=folder,
        graph=folder / GRAPH,
        weights=folder / WEIGHTS,
        tokenizer=folder / TOKENIZER,
        detokenizer=folder / DETOKENIZER,
        config=read_settings(folder / "config.json"),
        generation_config=read_settings(folder / "generation_config.json"),
        fingerprint=digest([store.content_hash(folder / name) for name in (GRAPH, WEIGHTS)]),
    )
