"""What the JSON files beside a tokenizer declare: added tokens, named tokens and end tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.sources.files import ModelFiles, read_settings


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


def named_texts(folder: Path) -> set[str]:
    """The texts of the tokens that the settings name. transformers makes them control tokens."""
    settings = tokenizer_settings(folder)
    named = set(named_tokens(settings).values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), list):
            named.update(map(_text, settings[key]))
    return named


def added_tokens(folder: Path, id_of: Callable[[str], int | None]) -> list[AddedToken]:
    """The added tokens that the settings declare, by id. ``id_of`` looks up a text's id."""
    older = read_settings(folder / "added_tokens.json")
    entries = {id_: {"content": text} for text, id_ in older.items()}
    declared = tokenizer_settings(folder).get("added_tokens_decoder") or {}
    entries |= {int(id_): entry for id_, entry in declared.items()}
    named = named_texts(folder)
    for text in named - {entry["content"] for entry in entries.values()}:
        if text and (id_ := id_of(text)) is not None:
            entries[id_] = {"content": text}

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


def end_ids(files: ModelFiles, ids_by_text: dict[str, int]) -> frozenset[int]:
    """Every end token that any file declares. They often disagree, and a chat model may use any."""
    declared: list[object] = []
    for config in (files.generation_config, files.config, files.config.get("text_config") or {}):
        value = config.get("eos_token_id")
        declared += value if isinstance(value, list) else [value]
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        text = _text(read_settings(files.text_folder / name).get("eos_token"))
        declared.append(ids_by_text.get(text))
    return frozenset(id_ for id_ in declared if isinstance(id_, int) and id_ >= 0)


def _text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
