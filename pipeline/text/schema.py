"""A JSON schema as a rule of llguidance's grammar language."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.errors import InvalidInput

MAX_SCHEMA_CHARACTERS = 200_000
MAX_SCHEMA_DEPTH = 64

# With one layout the model cannot ramble in white space, and most punctuation is forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def check_json(value: Any, name: str, max_characters: int) -> None:
    """Refuses what is too large, too deep or not plain JSON."""
    level, count = [value], 0
    for _ in range(MAX_SCHEMA_DEPTH):
        level = _children(level)
        count += len(level)
        if count > max_characters:
            break
    if level and count <= max_characters:
        raise InvalidInput(f"{name} is nested over {MAX_SCHEMA_DEPTH} levels deep. Flatten it.")
    try:
        text = "" if level else json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{name} must be plain JSON: {error}.") from None
    if level or len(text) > max_characters:
        raise InvalidInput(f"{name} is longer than {max_characters:,} characters. Shorten it.")


def schema_rule(schema: Mapping[str, Any], name: str) -> str:
    check_json(schema, name, MAX_SCHEMA_CHARACTERS)
    for node in _nodes(schema):
        match node:
            case {"$ref": str(target)} if not target.startswith("#"):
                raise InvalidInput(
                    f"{name} refers to {target[:200]!r}, which is not fetched. "
                    'Put that schema under "$defs", and refer to it as "#/$defs/...".'
                )
            # The grammar would count a repeated key twice, and a validator once.
            case {"minProperties": int(least) | float(least)} if least > 1:
                raise InvalidInput(
                    f'{name} has minProperties above 1, which is unsupported. Use "required".'
                )
            case {"const": value} | {"enum": value} if _has_huge_integer(value):
                raise InvalidInput(
                    f"{name} has a const or enum number above 2**53, which would be rounded. "
                    "Make it a string."
                )
    # Ours replaces the caller's "x-guidance", which could switch keywords off.
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})


def _has_huge_integer(value: Any) -> bool:
    return any(isinstance(node, int) and abs(node) > 2**53 for node in _nodes(value))


def _nodes(value: Any) -> Iterator[Any]:
    level = [value]
    while level:
        yield from level
        level = _children(level)


def _children(nodes: list[Any]) -> list[Any]:
    return [
        child
        for node in nodes
        if isinstance(node, dict | list | tuple)
        for child in (node.values() if isinstance(node, dict) else node)
    ]
