"""The model files that the benchmarks run: the product's own export, and its checkpoint."""

import re
from pathlib import Path

from pipeline.errors import InvalidInput
from pipeline.runtime.cpu import cpu_profile
from pipeline.sources import ModelFiles, files, hub, obtain
from pipeline.store import Store

_NPU_INT4_GROUPS = (128,)


def exported(model: str, weights: str | None, device: str, store: Store) -> ModelFiles:
    groups = _NPU_INT4_GROUPS if device == "NPU" else cpu_profile({}).int4_groups
    return obtain(model, weights=weights, int4_groups=groups, store=store)


def weight_format(model: ModelFiles) -> str:
    """What the IR holds, which is int8 where int4 was asked for and the widths forbid it."""
    matrices = r'element_type="(\w+)" shape="\d{2,}, \d+(?:, \d+)?"'
    types = set(re.findall(matrices, model.graph.read_text(encoding="utf-8")))
    widths = {"int4": {"i4", "u4"}, "int8": {"i8", "u8"}, "fp16": {"f16", "bf16"}}
    return next((name for name, stored in widths.items() if types & stored), "fp32")


def checkpoint_of(model: str) -> Path:
    folder = Path(model) if Path(model).is_dir() else hub.find_on_disk(model) or hub.download(model)
    if (folder / files.GRAPH).exists():
        raise InvalidInput(f"{model} is an OpenVINO IR, and a transformers checkpoint is needed")
    return folder
