"""The files that make up a model, as a checkpoint or as an IR."""

import json
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.errors import ModelUnavailable
from pipeline.store import Store, digest

GRAPH = "openvino_model.xml"
WEIGHTS = "openvino_model.bin"
# A multimodal IR has this instead, and a graph for each input that is computed from token ids.
LANGUAGE_GRAPH = "openvino_language_model.xml"
EMBEDDING_GRAPHS = {
    "inputs_embeds": "openvino_text_embeddings_model.xml",
    "per_layer_inputs": "openvino_text_embeddings_per_layer_model.xml",
}
TOKENIZER = "openvino_tokenizer.xml"
DETOKENIZER = "openvino_detokenizer.xml"
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SENTENCEPIECE_FILE = "tokenizer.model"

# Only the exporter reads these, and writes a tokenizer.json from them.
BPE_FILES = ("vocab.json", "merges.txt")
VOCABULARIES = (TOKENIZER_FILE, SENTENCEPIECE_FILE, BPE_FILES[0])
TOKENIZER_SETTINGS = ("added_tokens.json", "special_tokens_map.json", TOKENIZER_CONFIG)
TEMPLATES = ("chat_template.jinja", "chat_template.json")
TOKENIZER_SOURCES = (
    TOKENIZER_FILE,
    SENTENCEPIECE_FILE,
    *BPE_FILES,
    *TOKENIZER_SETTINGS,
    *TEMPLATES,
)
# In order of preference. transformers reads the last two with torch's tensors-only loader.
_CHECKPOINT_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SHARD = re.compile(r"[\w.-]+\.(safetensors|bin)")
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[\w.-]+\.jinja")


Stamp = tuple[tuple[int, int, int], ...]


def stamp_of(*files: Path) -> Stamp:
    return tuple((s.st_ino, s.st_size, s.st_mtime_ns) for s in map(Path.stat, files))


@dataclass(frozen=True)
class ModelFiles:
    name: str  # the Hub id, or the name of the folder, the GGUF file or Ollama's model
    folder: Path  # of the IR
    graph: Path
    weights: Path
    tokenizer: Path  # this IR and the next need not exist
    detokenizer: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]
    stamp: Stamp = ()  # of the graph and the weights, as they were found
    checkpoint: Path | None = None  # what the IR was exported from, if that is on disk
    just_exported: bool = field(default=False, compare=False)

    @property
    def embeddings(self) -> dict[str, Path]:
        """The other graphs of a multimodal IR, by the input that each fills."""
        graphs = graphs_in(names_in(self.folder))
        return {port: self.folder / xml for port, xml in EMBEDDING_GRAPHS.items() if xml in graphs}

    @property
    def ir_files(self) -> list[Path]:
        graphs = [self.graph, *self.embeddings.values()]
        return [file for graph in graphs for file in (graph, graph.with_suffix(".bin"))]

    @property
    def text_folder(self) -> Path:
        """Holds the tokenizer's own files, its settings and the chat template."""
        return self.checkpoint or self.folder

    def fingerprint(self, store: Store) -> str | None:
        """A hash of the IR's content, or None if its files have changed since they were found."""
        with suppress(OSError):
            hashes = list(map(store.content_hash, self.ir_files))
            if stamp_of(self.graph, self.weights) == self.stamp:
                return digest(hashes)
        return None

    @property
    def text_config(self) -> dict[str, Any]:
        """The decoder's settings, which some models keep one level down."""
        return self.config.get("text_config") or self.config


def read_settings(file: Path) -> dict[str, Any]:
    """One of a model's JSON files; empty if the model has none."""
    if not isinstance(settings := _read_json(file, {}), dict):
        raise ModelUnavailable(f"{file} does not hold a JSON object. Get the model again.")
    return settings


def read_list(file: Path) -> list[dict[str, Any]]:
    """A JSON file that lists objects; empty if the model has none."""
    items = _read_json(file, [])
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise ModelUnavailable(f"{file} does not list JSON objects. Get the model again.")
    return items


def _read_json(file: Path, absent: object) -> object:
    try:
        return json.loads(file.read_bytes()) if file.is_file() else absent
    except (OSError, ValueError) as error:
        raise ModelUnavailable(f"Cannot read {file} ({error}). Get the model again.") from error


def names_in(folder: Path) -> set[str]:
    """The files of a model's folder, named as the Hub lists them."""
    files = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    return {file.relative_to(folder).as_posix() for file in files if file.is_file()}


def graphs_in(names: Collection[str]) -> list[str]:
    """The IR's graphs that text generation needs, the main one first. Empty for a checkpoint."""
    if GRAPH in names:
        return [GRAPH]
    if LANGUAGE_GRAPH not in names:
        return []
    first, *others = EMBEDDING_GRAPHS.values()
    return [LANGUAGE_GRAPH, first, *(graph for graph in others if graph in names)]


def has_weights(names: Collection[str]) -> bool:
    """Whether ``names`` are those of a checkpoint or an IR."""
    return bool(graphs_in(names) or _preferred_weights(names))


def text_files(names: Collection[str]) -> list[str]:
    """Those of ``names`` that say how text is read and written, and so do not affect the IR."""
    wanted = [
        GENERATION_CONFIG,
        *TOKENIZER_SOURCES,
        *sorted(filter(_NAMED_TEMPLATE.fullmatch, names)),
    ]
    return [name for name in wanted if name in names]


def description_files(names: Collection[str]) -> list[str]:
    """Those of ``names`` that are needed, other than the weights."""
    wanted = [CONFIG, *text_files(names)]
    if graphs := graphs_in(names):
        wanted += [*graphs, TOKENIZER, DETOKENIZER, *map(_weights_of, (TOKENIZER, DETOKENIZER))]
    elif (first := _preferred_weights(names)) and first.endswith(".json"):
        wanted.append(first)
    return [name for name in wanted if name in names]


def copy_text_files(checkpoint: Path, export: Path) -> None:
    """Copies them unchanged. transformers would replace the tokenizer's steps with its own."""
    names = text_files(names_in(checkpoint))
    if TOKENIZER_FILE in names or SENTENCEPIECE_FILE in names:
        for name in set(text_files(names_in(export))) - {GENERATION_CONFIG}:
            (export / name).unlink()
    for name in names:
        (export / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(checkpoint / name, export / name)


def weight_files(folder: Path, names: Collection[str]) -> list[str]:
    """One copy of the weights, whichever formats ``names`` has. ``folder`` holds any index."""
    if graphs := graphs_in(names):
        return list(map(_weights_of, graphs))
    first = _preferred_weights(names)
    if first is None or not first.endswith(".json"):
        return [first] if first else []
    shards = read_settings(folder / first).get("weight_map")
    if not isinstance(shards, dict) or not all(_SHARD.fullmatch(str(s)) for s in shards.values()):
        raise ModelUnavailable(f"{folder / first} does not list weight files. Get the model again.")
    return sorted(set(shards.values()))


def _weights_of(graph: str) -> str:
    return graph.replace(".xml", ".bin")


def _preferred_weights(names: Collection[str]) -> str | None:
    return next((name for name in _CHECKPOINT_WEIGHTS if name in names), None)
