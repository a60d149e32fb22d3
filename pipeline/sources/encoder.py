"""Obtaining a sentence-transformers model: its encoder as an IR, and what it does around that."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import InvalidInput, ModelUnavailable, UnsupportedModel
from pipeline.sources import child, export, files, hub
from pipeline.sources.checkpoint import hash_of
from pipeline.store import Store

log = logging.getLogger(__name__)

ENCODER = ", encoder"  # ends the label of an export

_MODULES, _SETTINGS = "modules.json", "sentence_bert_config.json"
_PROMPTS = "config_sentence_transformers.json"
_OWN_FILE = re.compile(rf"{_MODULES}|{_SETTINGS}|{_PROMPTS}|\d+_Pooling/config\.json")
# The older spelling of each kind of pooling, in the order in which their results are joined.
_POOLING_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_MOST_TOKENS = 8192


@dataclass(frozen=True)
class EncoderFiles:
    name: str
    folder: Path  # has the tokenizer
    graph: Path
    size: int  # of a vector, which may be cut short after normalising
    vocabulary: int
    max_tokens: int
    pooling: tuple[str, ...]
    normalises: bool
    lowers_case: bool
    prompt: str  # goes before every text


def obtain_encoder(model: str | Path, store: Store) -> EncoderFiles:
    """From a Hub id, or the folder of a checkpoint or of its IR."""
    if not isinstance(model, str | Path) or model == "":
        raise InvalidInput(f"The model must be a Hub id or a folder, not {model!r}.")
    try:
        if (folder := Path(os.path.expanduser(model))).is_dir():  # noqa: PTH111
            name = (folder := folder.resolve()).name
        elif isinstance(model, str) and (address := hub.Address.parse(model)) and not address.gguf:
            name, folder = address.hub_id, _download(address.hub_id)
        else:
            raise ModelUnavailable(
                f"There is no folder {model}. Give a sentence-transformers model or its Hub id."
            )
        settings = _settings(name, folder)
        return EncoderFiles(name, folder, _graph(name, folder, store), **settings)
    except OSError as error:
        raise ModelUnavailable(
            f"Cannot read {error.filename or model} ({error.strerror})."
        ) from error


def is_encoder(folder: Path) -> bool:
    return (folder / _MODULES).exists()


def _download(hub_id: str) -> Path:
    folder = hub.find_on_disk(hub_id)
    if folder and is_encoder(folder) and any(folder.glob("*_Pooling/config.json")):
        return folder

    def vet(folder: Path, names: set[str]) -> None:
        _settings(hub_id, folder)
        if not files.graphs_in(names):
            export.check_exportable(hub_id, folder)

    return hub.download(hub_id, vet, also=_OWN_FILE)


def _settings(name: str, folder: Path) -> dict[str, Any]:
    if not (modules := files.read_list(folder / _MODULES)):
        raise UnsupportedModel(
            f"{name} has no {_MODULES}, so it is not a sentence-transformers model. "
            "Try sentence-transformers/all-MiniLM-L6-v2."
        )
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise UnsupportedModel(
            f"{name} consists of {', '.join(kinds)}. Only a Transformer, its Pooling and a "
            "Normalize run here."
        )
    pooling = files.read_settings(folder / Path(str(modules[1].get("path"))).name / files.CONFIG)
    modes = pooling.get("pooling_mode") or [
        mode for mode, flag in _POOLING_FLAGS.items() if pooling.get(f"pooling_mode_{flag}")
    ]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not set(modes) <= _POOLING_FLAGS.keys():
        raise UnsupportedModel(f"{name} has no known kind of pooling. Get the whole model.")
    prompts = files.read_settings(folder / _PROMPTS)
    prompt = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), "")
    if prompt and pooling.get("include_prompt") is False:
        raise UnsupportedModel(
            f"{name} leaves its prompt out of the pooling, which is not done here."
        )
    config, own = (files.read_settings(folder / file) for file in (files.CONFIG, _SETTINGS))
    tokenizer = files.read_settings(folder / files.TOKENIZER_CONFIG)
    limits = (tokenizer.get("model_max_length"), config.get("max_position_embeddings"))
    longest = own.get("max_seq_length") or min(filter(None, [*limits, _MOST_TOKENS]))
    size, vocabulary = config.get("hidden_size") or config.get("dim"), config.get("vocab_size")
    if not (size and vocabulary):
        raise ModelUnavailable(f"{name} has no {files.CONFIG} with its sizes. Get the whole model.")
    return {
        "size": min(size * len(modes), prompts.get("truncate_dim") or size * len(modes)),
        "vocabulary": vocabulary,
        "max_tokens": int(min(longest, _MOST_TOKENS)),
        "pooling": tuple(modes),
        "normalises": len(kinds) == 3,
        "lowers_case": bool(own.get("do_lower_case")),
        "prompt": prompt,
    }


def _graph(name: str, folder: Path, store: Store) -> Path:
    for graph in (folder / files.GRAPH, folder / "openvino" / files.GRAPH):
        if graph.exists():
            return graph

    def build(output: Path) -> None:
        export.check_exportable(name, folder)
        log.info("Exporting %s. This happens once...", name)
        child.export_encoder(name, folder, output)

    key = ["encoder", hash_of(folder, store)]
    return store.fetch("exports", key, build, label=name + ENCODER) / files.GRAPH
