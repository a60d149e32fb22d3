"""Writes a text's keys and values for other tools to read."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from pipeline import StorageError
from pipeline.kvmap.report import ROLES
from pipeline.kvmap.run import Run


def write_dump(path: Path, run: Run, model: str, kv: str) -> None:
    tensors = {"tokens": np.array(run.token_ids, np.int32)}
    for index, pair in enumerate(run.layers):
        tensors |= {f"layers.{index}.{role}": rows for role, rows in zip(ROLES, pair, strict=True)}
    try:
        save_file(tensors, path, {"model": model, "kv": kv, "axes": "batch, heads, tokens, size"})
    except SafetensorError as error:
        raise StorageError(f"Cannot write {path}: {error}. Choose another place.") from error
