"""Makes a GGUF file of a checkpoint, with llama.cpp's own quantiser."""

import ctypes
import logging
import os
from importlib.metadata import version
from pathlib import Path

import llama_cpp

from llm_bench import gguf_writer
from pipeline import StorageError
from pipeline.sources.checkpoint import hash_of
from pipeline.store import Store

log = logging.getLogger("pipeline.bench")

_LIKE = {"int4": "Q4_0", "int8": "Q8_0", "fp16": "F16", "fp32": "F16"}


def gguf_of(checkpoint: Path, weights: str, store: Store) -> Path:
    """``weights`` is a GGUF type, or one of our formats, which stands for the type most like it."""
    file_type = _LIKE.get(weights, weights)
    name = f"{file_type}.gguf"

    def build(folder: Path) -> None:
        log.info("Writing a %s file (once)...", file_type)
        whole = folder / "unquantised.gguf"
        gguf_writer.write(gguf_writer.writer_for(checkpoint, whole))
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}")
        paths = os.fsencode(whole), os.fsencode(folder / name)
        if llama_cpp.llama_model_quantize(*paths, ctypes.byref(settings)):
            raise StorageError("llama.cpp could not quantise the model")
        whole.unlink()

    code = store.code_hash([Path(gguf_writer.__file__)])
    key = [hash_of(checkpoint, store), file_type, version("llama-cpp-python"), code]
    return store.fetch("gguf", key, build, label=f"{file_type} for llama.cpp") / name
