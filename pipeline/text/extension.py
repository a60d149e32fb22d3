"""The operations of openvino-tokenizers, loaded without its Python package.

That package imports its converters, and makes every later ``Core`` load the library too.
"""

import ctypes
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import openvino as ov

from pipeline.core import CORE
from pipeline.errors import PipelineError

_ADVICE = "Install matching versions: pip install --upgrade openvino openvino-tokenizers"


def library_path() -> str:
    spec = find_spec("openvino_tokenizers")
    if spec and spec.origin:
        for library in Path(spec.origin).parent.glob("lib/*openvino_tokenizers.*"):
            return str(library)
    raise PipelineError(f"The library of openvino-tokenizers is missing. {_ADVICE}")


@cache
def load_extension() -> None:
    try:
        CORE.add_extension(library_path())
    except RuntimeError as error:
        raise PipelineError(
            f"openvino-tokenizers does not load into OpenVINO {ov.__version__}. {_ADVICE}"
        ) from error
    # Pins the library. A Core that is destroyed would unload it, even while a model uses it.
    ctypes.CDLL(library_path())


def compile_tokenizer(model: ov.Model | Path) -> ov.CompiledModel:
    """One unpinned thread, which leaves the cores to the language model."""
    return CORE.compile_model(
        model, "CPU", {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    )
