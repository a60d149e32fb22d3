"""Finds a model that Ollama has on this disk. Its weights are a GGUF file, which is only read."""

import logging
import os
import re
from pathlib import Path

from pipeline.errors import ModelUnavailable, UnsupportedModel
from pipeline.sources.files import read_settings

log = logging.getLogger(__name__)

_NAME = re.compile(r"((?:\w[\w.-]*/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_LAYER = "application/vnd.ollama.image."
_SERVICE_FOLDERS = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama")  # on Linux


def find(name: str) -> Path | None:
    """``name`` is as ``ollama list`` shows it."""
    if not (parsed := _NAME.fullmatch(name)):
        return None
    parts = parsed[1].split("/")
    pattern = "/".join(["manifests", *["*", "library"][: 3 - len(parts)], *parts])
    chosen = os.environ.get("OLLAMA_MODELS")
    for folder in [chosen] if chosen else ["~/.ollama/models", *_SERVICE_FOLDERS]:
        root = Path(os.path.expanduser(folder))  # noqa: PTH111  (pathlib raises without a home)
        for manifest in root.glob(f"{pattern}/{parsed[2] or 'latest'}", case_sensitive=False):
            return root / "blobs" / _weights(name, manifest).replace(":", "-")
    return None


def _weights(name: str, manifest: Path) -> str:
    layers = read_settings(manifest).get("layers")
    listed = [each for each in layers if isinstance(each, dict)] if isinstance(layers, list) else []
    digests = {str(layer.get("mediaType")): str(layer.get("digest")) for layer in listed}
    if f"{_LAYER}adapter" in digests:
        raise UnsupportedModel(f"Ollama's {name} has a LoRA adapter, which does not run here.")
    if not _DIGEST.fullmatch(digest := digests.get(f"{_LAYER}model", "")):
        raise ModelUnavailable(f"Ollama has no GGUF weights for {name} on this disk ({manifest}).")
    if f"{_LAYER}system" in digests:
        log.warning("The system prompt that Ollama has for %s is not used. Give it yourself.", name)
    return digest
