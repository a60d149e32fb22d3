"""The layers that ``static-llm retrofit`` has fitted. docs/retrieval.md describes the format."""

import json
import os
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from pipeline.errors import InvalidInput
from pipeline.graph.retro import Tensors, tensor_shapes
from pipeline.graph.spec import RetroShape

FORMAT, VERSION = "static-llm-pipeline.retrieval", 1
LAYERS_FILE = "layers.safetensors"


@dataclass(frozen=True)
class Retrofit:
    shape: RetroShape
    tensors: Tensors
    signature: np.ndarray  # some rows of the model's output layer, which identify the model
    made_with: dict[str, Any]
    file: Path

    def write(self, file: Path) -> None:
        described = {"shape": asdict(self.shape), "made_with": self.made_with}
        metadata = {name: json.dumps(value) for name, value in described.items()}
        tensors = self.tensors | {"signature": self.signature}
        file.write_bytes(save(tensors, metadata | {"format": FORMAT, "version": str(VERSION)}))


def folder_of(retrieval: str | Path) -> Path:
    return Path(os.path.expanduser(retrieval)).absolute()  # noqa: PTH111  (pathlib's can raise)


def read_retrofit(retrieval: str | Path) -> Retrofit:
    if not (file := folder_of(retrieval) / LAYERS_FILE).is_file():
        raise InvalidInput(
            f"{retrieval} has no {LAYERS_FILE}. Give the result of static-llm retrofit."
        )
    try:
        with safe_open(file, "numpy") as opened:
            metadata = opened.metadata()
            if metadata["format"] == FORMAT and (version := metadata["version"]) != str(VERSION):
                raise InvalidInput(
                    f"{retrieval} has format version {version:.20}, and this release reads version "
                    f"{VERSION}. If a newer release wrote it, upgrade."
                )
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
        fields, made_with = (json.loads(metadata[key]) for key in ("shape", "made_with"))
        shape = RetroShape(**fields | {"layers": tuple(fields["layers"])})
        signature = tensors.pop("signature")
        sizes = [
            n for each in astuple(shape) for n in (each if isinstance(each, tuple) else [each])
        ]
        if not (
            all(type(size) is int and size > 0 for size in sizes)
            and {name: array.shape for name, array in tensors.items()} == tensor_shapes(shape)
        ):
            raise ValueError("its tensors do not fit its shape")
    except InvalidInput:
        raise
    except (OSError, SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(file) from error
    return Retrofit(shape, tensors, signature, made_with, file)


def damaged(file: Path) -> InvalidInput:
    return InvalidInput(f"{file} is damaged or unreadable. Copy it again, or retrofit anew.")
