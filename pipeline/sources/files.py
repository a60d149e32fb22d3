"""The files of a model that is ready to run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import ModelUnavailable

GRAPH = "openvino_model.xml"
WEIGHTS = "openvino_model.bin"
TOKENIZER = "openvino_tokenizer.xml"
DETOKENIZER = "openvino_detokenizer.xml"


@dataclass(frozen=True)
class ModelFiles:
    name: str  # the Hub id, or the name of the user's folder
    folder: Path  # holds tokenizer_config.json, chat_template.jinja and the like
    graph: Path
    weights: Path
    tokenizer: Path
    detokenizer: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]
    fingerprint: str  # of the content of the graph and the weights


def read_settings(file: Path) -> dict[str, Any]:
    """One of a model's JSON files; empty if the model has none."""
    if not file.is_file():
        return {}
    try:
        settings = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelUnavailable(f"Cannot read {file} ({error}). Get the model again.") from error
    if not isinstance(settings, dict):
        raise ModelUnavailable(f"{file} does not hold a JSON object. Get the model again.")
    return settings
