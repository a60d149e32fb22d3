"""The model files that the benchmarks run: the product's own export, and its checkpoint."""

import logging
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from pipeline import InvalidInput, MissingExtra
from pipeline.device.cpu import cpu_profile
from pipeline.device.npu import Npu, npu_profile
from pipeline.sources import ModelFiles, files, hub
from pipeline.sources.ir import weight_format
from pipeline.store import Store

GGUF_TYPES = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0")


def exported(model: str, weights: str | None, device: str, store: Store) -> ModelFiles:
    """For one of ``GGUF_TYPES``, what we make of llama.cpp's file."""
    profile = npu_profile(Npu(), {}) if device == "NPU" else cpu_profile({})
    if weights is None or weights not in GGUF_TYPES:
        return profile.obtain(model, weights, store)
    converted = profile.obtain(gguf_for(model, weights, store), None, store)
    return replace(converted, name=model if hub.is_hub_id(model) else Path(model).name)


def gguf_for(model: str, weights: str, store: Store) -> Path:
    if not find_spec("llama_cpp"):
        raise MissingExtra("llama.cpp", "bench")
    from llm_bench.gguf_file import gguf_of

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    return gguf_of(checkpoint_of(model), weights, store)


def format_of(model: ModelFiles, weights: str | None) -> str:
    return weights if weights and weights in GGUF_TYPES else weight_format(model.graph)


def checkpoint_of(model: str) -> Path:
    folder = Path(model) if Path(model).is_dir() else hub.find_on_disk(model) or hub.download(model)
    if (folder / files.GRAPH).exists():
        raise InvalidInput(f"{model} is an OpenVINO IR, and a transformers checkpoint is needed")
    return folder
