"""A draft head's weights, and the file that ``static-llm tune`` stores them in.

docs/drafts.md describes the format.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from pipeline.errors import InvalidInput
from pipeline.graph.draft_head import MATRICES, HeadShape, Tensors, tensor_shapes

FORMAT = "static-llm-pipeline.draft-head"
VERSION = 1

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class HeadWeights:
    shape: HeadShape
    tensors: Tensors
    made_with: dict[str, Any] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        """The number of tokens that it was fitted on."""
        return self.made_with.get("tokens", 0)

    def check(self, name: object) -> None:
        try:
            found = {key: array.shape for key, array in self.tensors.items()}
            fits = found == tensor_shapes(self.shape, self.tensors) and all(
                (array.dtype == np.int8) == (key in MATRICES) for key, array in self.tensors.items()
            )
            ids = self.tensors["token_ids"]
            fits &= ids.dtype == np.int32 and ids[0] >= 0 and ids[-1] < self.shape.vocabulary
            fits &= bool((np.diff(ids) > 0).all())
        except KeyError, IndexError, TypeError, ValueError:
            fits = False
        if not fits:
            raise InvalidInput(f"The weights in {name} do not make up a draft head.")


def quantised(name: str, rows: Callable[[np.ndarray], np.ndarray], ids: np.ndarray) -> Tensors:
    """The matrix ``rows(ids)`` in int8, with a scale for each row. It converts few at a time."""
    whole, scales = [], []
    for start in range(0, len(ids), _ROWS_AT_ONCE):
        part = rows(ids[start : start + _ROWS_AT_ONCE])
        scales.append(np.abs(part).max(axis=1, keepdims=True) / 127 + np.float32(1e-30))
        whole.append(np.rint(part / scales[-1]).astype(np.int8))
    return {name: np.vstack(whole), f"{name}.scale": np.vstack(scales)}


def write(path: Path, head: HeadWeights) -> None:
    metadata = {"shape": json.dumps(asdict(head.shape)), "made_with": json.dumps(head.made_with)}
    save_file(head.tensors, path, metadata | {"format": FORMAT, "version": str(VERSION)})


def read(path: Path, *only: str) -> HeadWeights:
    """With all its tensors, or ``only`` these."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            fields, made_with = (json.loads(metadata[key]) for key in ("shape", "made_with"))
            head = HeadWeights(
                HeadShape(**fields | {"taps": tuple(fields["taps"])}),
                {name: file.get_tensor(name) for name in only or file.keys()},
                made_with | {"tokens": int(made_with.get("tokens", 0))},
            )
    except InvalidInput:
        raise
    except (OSError, SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InvalidInput(
            f"{path} is not a draft head, or it is damaged or unreadable. Give a file that "
            "static-llm tune has written, or the folder of a model or of an EAGLE-3 head."
        ) from error
    if not only:
        head.check(path)
    return head


def _check_format(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise InvalidInput(f"{path} is a safetensors file, but not a draft head.")
    if (version := metadata.get("version")) != str(VERSION):
        raise InvalidInput(
            f"{path} has format version {version!s:.20}, and this release reads version "
            f"{VERSION}. If a newer release wrote it, upgrade."
        )
