"""Enforces ``uniqueItems``, which no grammar can, by dropping repeats from finished JSON."""

import json
from decimal import Decimal
from typing import Any

from pipeline.text.schema import Node, Schema
from pipeline.text.schema_keywords import IS_SET, Keywords


def without_repeats(text: str, schema: Schema) -> str:
    """``text`` is valid but for its sets. One that was cut short is left as it is."""
    try:
        # Decimals keep their digits.
        value = json.loads(text, parse_float=Decimal, parse_int=Decimal)
        unique = _unique(value, [schema.root], schema)
        return text if unique == value else _written(unique)
    except (ValueError, ArithmeticError, RecursionError):
        return text


def _unique(value: Any, nodes: list[Node], schema: Schema) -> Any:
    if not isinstance(value, dict | list) or not (fitting := _fitting(value, nodes, schema)):
        return value
    if isinstance(value, dict):
        return {
            key: _unique(item, [part for n in fitting for part in _for_key(n, key)], schema)
            for key, item in value.items()
        }
    items = [
        _unique(item, [_for_index(node, index) for node in fitting], schema)
        for index, item in enumerate(value)
    ]
    if not any(IS_SET in node for node in fitting):
        return items
    unique = list({_identity(item): item for item in items}.values())
    # It may have been written for another branch of a union.
    return unique if all(len(unique) >= node.get("minItems", 0) for node in fitting) else items


def _fitting(value: Any, nodes: list[Node], schema: Schema) -> list[Keywords]:
    """``nodes`` and all that they combine, without the branches that ``value`` is plainly not."""
    found: dict[int, Keywords] = {}
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and id(node) not in found and _may_be(value, node):
            found[id(node)] = node
            pending += [each for key in ("allOf", "anyOf", "oneOf") for each in node.get(key, ())]
            pending += [schema.resolved(node["$ref"])] if "$ref" in node else []
    return list(found.values())


def _may_be(value: Any, node: Keywords) -> bool:
    kind = "array" if isinstance(value, list) else "object"
    if kind not in node.get("type", kind):
        return False
    if isinstance(value, list):
        return len(value) >= node.get("minItems", 0)
    return all(key in value for key in node.get("required", ())) and all(
        value[key] == each["const"]
        for key, each in node.get("properties", {}).items()
        if key in value and isinstance(each, dict) and isinstance(each.get("const"), str)
    )


def _for_key(node: Keywords, key: str) -> list[Node]:
    if key in node.get("properties", {}):
        return [node["properties"][key]]
    return [node.get("additionalProperties", True), *node.get("patternProperties", {}).values()]


def _for_index(node: Keywords, index: int) -> Node:
    first, rest = node.get("prefixItems", []), node.get("items", True)
    if isinstance(rest, list):  # as tuples were written before 2020
        first, rest = rest, node.get("additionalItems", True)
    return first[index] if index < len(first) else rest


def _identity(value: Any) -> object:
    """Equal for the same JSON value: 1 is 1.0, and is not true."""
    if isinstance(value, dict):
        return frozenset((key, _identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_identity, value))
    if isinstance(value, Decimal):  # as a reader will parse it
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    return repr(value)


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_written(k)}: {_written(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_written, value)) + "]"
    return str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)
