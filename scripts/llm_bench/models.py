"""The model files that the benchmarks run: the product's own export, and its checkpoint."""

from pathlib import Path

from pipeline import InvalidInput
from pipeline.device.cpu import cpu_profile
from pipeline.device.npu import Npu, npu_profile
from pipeline.sources import ModelFiles, files, hub, obtain
from pipeline.store import Store


def exported(model: str, weights: str | None, device: str, store: Store) -> ModelFiles:
    profile = npu_profile(Npu(), {}) if device == "NPU" else cpu_profile({})
    return obtain(model, weights=weights, int4_groups=profile.int4_groups, store=store)


def checkpoint_of(model: str) -> Path:
    folder = Path(model) if Path(model).is_dir() else hub.find_on_disk(model) or hub.download(model)
    if (folder / files.GRAPH).exists():
        raise InvalidInput(f"{model} is an OpenVINO IR, and a transformers checkpoint is needed")
    return folder
