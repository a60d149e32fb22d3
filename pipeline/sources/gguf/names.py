"""Which of several files make up one GGUF model."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from pipeline.errors import ModelUnavailable, UnsupportedModel
from pipeline.sources.recommended import SUGGESTION

ARCHITECTURES = ("gemma3", "llama", "phi3", "qwen2", "qwen3")
# A choice of weights. Q8_0's groups stay in the embeddings and the head, where they matter most.
LAYERS_PER_CHANNEL = "int8 layers"

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_USUAL_TYPE = "Q4_K_M"
_MOST_LISTED = 12


def check_architecture(name: str, architecture: object) -> None:
    if architecture not in ARCHITECTURES:
        raise UnsupportedModel(
            f"{name} has the architecture {architecture!s:.40}, and GGUF files run here only with "
            f"{', '.join(ARCHITECTURES)}. Give the original checkpoint or an OpenVINO IR of it. "
            + SUGGESTION
        )


def check_type(file: str) -> None:
    """Refuses an unsupported quantisation by the file's name, before it is downloaded."""
    if found := re.search(r"[-._]([IT]Q\d\w*)$", model_name(file), re.IGNORECASE):
        raise UnsupportedModel(f"{found[1]} weights do not run here. Choose {_USUAL_TYPE}.")


def is_gguf(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) == b"GGUF" or file.suffix.lower() == ".gguf"


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each model. Image projectors and importance matrices are left out."""
    files = (PurePosixPath(name) for name in names if name.lower().endswith(".gguf"))
    wanted = (f for f in files if not re.search(r"^\.|mmproj|^imatrix", f.name, re.IGNORECASE))
    return sorted({parts_of(str(file))[0] for file in wanted})


def parts_of(name: str) -> list[str]:
    """All the files of a split model, given any of them."""
    if not (part := _PART.search(name)):
        return [name]
    numbers = range(1, max(int(part[1]), 1) + 1)
    return [_PART.sub(f"-{number:05}-of-{part[1]}", name) for number in numbers]


def model_name(name: str) -> str:
    return PurePosixPath(_PART.sub("", name)).name.removesuffix(".gguf")


def matching(models: list[str], wanted: str | None) -> list[str]:
    """``wanted`` is a file's name, a folder with its slash, or the type that a name ends in."""
    if wanted is None or wanted == "latest":
        return models if len(models) == 1 else matching(models, _USUAL_TYPE)
    if wanted.endswith("/"):
        return [model for model in models if model.startswith(wanted)]
    ending = re.compile(rf"(^|[-._]){re.escape(model_name(wanted))}$", re.IGNORECASE)
    exact = [model for model in models if model == parts_of(wanted)[0]]
    return exact or [model for model in models if ending.search(model_name(model))]


def choose(origin: str, models: list[str], wanted: str | None) -> str:
    if len(found := matching(models, wanted)) == 1:
        return found[0]
    if not models:
        raise ModelUnavailable(f"{origin} has no GGUF file.")
    problem = f"no GGUF file for {wanted}" if wanted and not found else "several GGUF files"
    raise ModelUnavailable(
        f"{origin} has {problem}. Name one, as in {origin}:{(found or models)[0]}. It has: "
        f"{listed(found or models)}"
    )


def listed(models: list[str]) -> str:
    return ", ".join(models[:_MOST_LISTED]) + (", ..." if len(models) > _MOST_LISTED else ".")
