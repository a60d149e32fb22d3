"""Finds a model that Ollama has on this disk. Its weights are a GGUF file, which is only read."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from pipeline.errors import ModelUnavailable, UnsupportedModel
from pipeline.sources.files import read_settings
from pipeline.sources.gguf.names import check_architecture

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
    for root in _roots():
        for manifest in root.glob(f"{pattern}/{parsed[2] or 'latest'}", case_sensitive=False):
            layers = _layers(manifest)
            if f"{_LAYER}system" in layers:
                log.warning(
                    "The system prompt that Ollama has for %s is not used. Give it yourself.", name
                )
            return _weights(name, manifest, layers)
    return None


def manifests() -> Iterator[tuple[str, Path]]:
    """The name and the manifest of each of Ollama's models."""
    for root in _roots():
        for manifest in root.glob("manifests/*/*/*/*"):
            host, owner, model, tag = manifest.parts[-4:]
            name = f"{owner}/{model}" if "ollama" in host else f"{host}/{owner}/{model}"
            yield f"{name.removeprefix('library/')}:{tag}", manifest


def checked_weights(name: str, manifest: Path) -> Path:
    """The model's GGUF file. Raises if the manifest shows that the model cannot run."""
    layers = _layers(manifest)
    if family := read_settings(_blob(manifest, layers.get("config", ""))).get("model_family"):
        check_architecture(name, family)
    return _weights(name, manifest, layers)


def _roots() -> Iterator[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    for folder in [chosen] if chosen else ["~/.ollama/models", *_SERVICE_FOLDERS]:
        yield Path(os.path.expanduser(folder))  # noqa: PTH111  (pathlib raises without a home)


def _layers(manifest: Path) -> dict[str, str]:
    """The digest of each layer of a manifest, by media type."""
    settings = read_settings(manifest)
    layers, config = settings.get("layers"), settings.get("config")
    listed = [each for each in layers if isinstance(each, dict)] if isinstance(layers, list) else []
    listed += [config | {"mediaType": "config"}] if isinstance(config, dict) else []
    digests = {str(layer.get("mediaType")): str(layer.get("digest")) for layer in listed}
    return {kind: digest for kind, digest in digests.items() if _DIGEST.fullmatch(digest)}


def _weights(name: str, manifest: Path, layers: dict[str, str]) -> Path:
    if f"{_LAYER}adapter" in layers:
        raise UnsupportedModel(f"Ollama's {name} has a LoRA adapter, which does not run here.")
    if not (digest := layers.get(f"{_LAYER}model")):
        raise ModelUnavailable(f"Ollama has no GGUF weights for {name} on this disk ({manifest}).")
    return _blob(manifest, digest)


def _blob(manifest: Path, digest: str) -> Path:
    return manifest.parents[4] / "blobs" / digest.replace(":", "-")
