"""Enforces ``uniqueItems``, which no grammar can, by dropping repeats from finished JSON."""

import json
import operator
from decimal import Decimal
from typing import Any

from pipeline.errors import InvalidInput
from pipeline.text.schema import Node, Schema
from pipeline.text.schema_keywords import IS_SET, Keywords, is_number

_MISFIT = object()
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
# For each kind of value, the keywords that bound it or its length.
_LIMITS = {
    "array": {"minItems": operator.ge, "maxItems": operator.le},
    "object": {"minProperties": operator.ge, "maxProperties": operator.le},
    "string": {"minLength": operator.ge, "maxLength": operator.le},
    "number": {
        **{"minimum": operator.ge, "exclusiveMinimum": operator.gt},
        **{"maximum": operator.le, "exclusiveMaximum": operator.lt},
    },
}


def without_repeats(text: str, schema: Schema) -> str:
    """``text`` is valid but for its sets. One that was cut short is left as it is."""
    try:
        value = json.loads(text, parse_float=Decimal, parse_int=Decimal)  # they keep their digits
        fitter = _Fitter(schema)
        unique = fitter.fitted(value, schema.root)
        if unique is _MISFIT or fitter.fitted(unique, schema.root) is not unique:
            raise InvalidInput(
                f"Cannot enforce uniqueItems beside the other rules of {schema.name}."
            )
        return text if unique is value else _written(unique)
    except json.JSONDecodeError, ArithmeticError, RecursionError:
        return text


class _Fitter:
    """Drops repeats. To find a value's branch of a union, it also validates, except patterns."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        # Results by the ids of a value and a node. The value is kept, so its id is not reused.
        self._known: dict[tuple[int, int], tuple[Any, Any]] = {}

    def fitted(self, value: Any, node: Node) -> Any:
        """``value`` itself if it fits, else a copy without repeats that does, or ``_MISFIT``."""
        if isinstance(node, bool) or value is _MISFIT:
            return value if node else _MISFIT
        if (key := (id(value), id(node))) not in self._known:
            self._known[key] = value, _MISFIT  # for a reference that leads back here
            self._known[key] = value, self._fitted(value, node)
        return self._known[key][1]

    def _fitted(self, value: Any, node: Keywords) -> Any:
        if isinstance(value, dict):
            items = [self._first(item, _for_key(node, key)) for key, item in value.items()]
            value = _rebuilt(value, items, dict(zip(value, items, strict=True)))
        elif isinstance(value, list):
            items = [self.fitted(item, _for_index(node, at)) for at, item in enumerate(value)]
            if IS_SET in node:
                items = list({_identity(item): item for item in items}.values())
            value = _rebuilt(value, items, items)
        referred = [self._schema.resolved(node["$ref"])] if "$ref" in node else []
        for part in [*referred, *node.get("allOf", ())]:
            value = self.fitted(value, part)
        for branches in (node[key] for key in ("anyOf", "oneOf") if key in node):
            value = self._best(value, branches)
        return value if value is not _MISFIT and _obeys(value, node) else _MISFIT

    def _first(self, value: Any, nodes: list[Node]) -> Any:
        results = (self.fitted(value, node) for node in nodes)
        return next((result for result in results if result is not _MISFIT), _MISFIT)

    def _best(self, value: Any, branches: list[Node]) -> Any:
        results = (self.fitted(value, branch) for branch in branches)
        return min(results, key=lambda r: (r is _MISFIT, r is not value), default=_MISFIT)


def _rebuilt(value: Any, items: list[Any], changed: Any) -> Any:
    before = list(value.values()) if isinstance(value, dict) else value
    if any(item is _MISFIT for item in items):
        return _MISFIT
    is_same = len(items) == len(before) and all(map(operator.is_, items, before, strict=True))
    return value if is_same else changed


def _obeys(value: Any, node: Keywords) -> bool:
    kind = _TYPES.get(type(value), "number")
    kinds = [kind, "integer"] if kind == "number" and value == value.to_integral_value() else [kind]
    limits = [(obeys, node.get(key)) for key, obeys in _LIMITS.get(kind, {}).items()]
    size = float(value) if kind == "number" else len(value) if limits else 0
    choices = [[node["const"]] if "const" in node else None, node.get("enum")]
    return (
        any(each in node.get("type", kinds) for each in kinds)
        and all(obeys(size, limit) for obeys, limit in limits if is_number(limit))
        and all(_identity(value) in map(_identity, each) for each in choices if each is not None)
        and (kind != "object" or all(key in value for key in node.get("required", ())))
    )


def _for_key(node: Keywords, key: str) -> list[Node]:
    if key in node.get("properties", {}):
        return [node["properties"][key]]
    # Patterns are not tried here, so the key may be that of any of them.
    return [*node.get("patternProperties", {}).values(), node.get("additionalProperties", True)]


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
    return value if is_number(value) or value is _MISFIT else repr(value)


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_written(k)}: {_written(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_written, value)) + "]"
    return str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)
