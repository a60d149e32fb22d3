"""What the JSON files beside a tokenizer declare: added tokens, named tokens and end tokens."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.sources.files import ModelFiles, read_settings

DECLARING_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched whole, before the rest of the text is cut into words."""

    id: int
    text: str
    control: bool
    strips_left: bool = False  # swallows the white space on that side
    strips_right: bool = False


def tokenizer_settings(folder: Path) -> dict[str, Any]:
    older = read_settings(folder / "special_tokens_map.json")
    newer = read_settings(folder / "tokenizer_config.json")
    return older | {name: value for name, value in newer.items() if value is not None}


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Such as ``{"bos_token": "<s>"}``."""
    extra = settings.get("extra_special_tokens")
    entries = settings | (extra if isinstance(extra, dict) else {})
    named = {name: _text(value) for name, value in entries.items() if name.endswith("_token")}
    return {name: text for name, text in named.items() if isinstance(text, str)}


def added_tokens(folder: Path, spellings: list[bytes]) -> list[AddedToken]:
    settings = tokenizer_settings(folder)
    listed = read_settings(folder / "tokenizer.json").get("added_tokens", [])
    entries = {int(id_): entry for id_, entry in settings.get("added_tokens_decoder", {}).items()}
    entries |= {entry["id"]: entry for entry in listed}

    # transformers makes a control token of each token that the settings name.
    named = set(named_tokens(settings).values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), list):
            named.update(map(_text, settings[key]))
    for text in named - {entry["content"] for entry in entries.values()}:
        if text and text.encode() in spellings:
            entries[spellings.index(text.encode())] = {"content": text}

    return [
        AddedToken(
            id_,
            entry["content"],
            control=bool(entry.get("special")) or entry["content"] in named,
            strips_left=bool(entry.get("lstrip")),
            strips_right=bool(entry.get("rstrip")),
        )
        for id_, entry in sorted(entries.items())
        if entry["content"]
    ]


def spaces_first_text_only(folder: Path) -> bool:
    """Whether the dummy space goes before the first text alone, and not after control tokens."""
    first = read_settings(folder / "tokenizer.json").get("pre_tokenizer") or {}
    steps = first.get("pretokenizers", [first])
    return any(step.get("prepend_scheme") == "first" for step in steps)


def end_ids(files: ModelFiles, ids_by_text: dict[str, int]) -> frozenset[int]:
    """Files often disagree, and a model that was tuned for chat may use any of their answers."""
    declared: list[object] = []
    for config in (files.generation_config, files.config, files.config.get("text_config") or {}):
        value = config.get("eos_token_id")
        declared += value if isinstance(value, list) else [value]
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        text = _text(read_settings(files.folder / name).get("eos_token"))
        declared.append(ids_by_text.get(text))
    return frozenset(id_ for id_ in declared if isinstance(id_, int) and id_ >= 0)


def _text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
