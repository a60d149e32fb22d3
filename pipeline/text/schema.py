"""A JSON schema, rewritten so that llguidance sees only what has been measured and checked."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from typing import Any
from urllib.parse import unquote

from pipeline.errors import InvalidInput
from pipeline.text.schema_keywords import (
    COMBINERS,
    IS_SET,
    Keywords,
    Unenforceable,
    listed_values,
    own_rules,
    string_rules,
    with_plain_properties,
)

MAX_SCHEMA_CHARACTERS = 200_000
MAX_SCHEMA_DEPTH = 64  # of the JSON
MAX_REFERENCE_DEPTH = 200  # of schemas within schemas, where each $ref is followed
# References let a small schema have its parts read many times.
_MOST_VALUES_READ = 3 * MAX_SCHEMA_CHARACTERS

Node = Keywords | bool

# With one layout the model cannot ramble in white space, and most punctuation is forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties")
_SCHEMA_LISTS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_NOTES = {"title", "description"}
_MOST_BRANCHES = 1000
_OF_STRINGS = {"minLength", "maxLength", "pattern", "format"}
_SCHEMA_MAPS = ("properties", "patternProperties")
# With these, or a combiner beside another keyword, llguidance multiplies schemas or regexes.
_INTERSECTING = {"allOf", "oneOf", "pattern", "patternProperties", "multipleOf"}


@dataclass(frozen=True)
class Schema:
    name: str  # for messages
    root: Keywords  # each $ref in it is "#/$defs/" and a number
    fields: list[tuple[str, Keywords]]  # where each part was, for finding the cause of an error
    is_plain: bool  # llguidance's work on it cannot outgrow its size
    has_sets: bool

    @classmethod
    def of(cls, schema: Mapping[str, Any], name: str) -> Schema:
        check_json(schema, name, MAX_SCHEMA_CHARACTERS)
        rewriter = _Rewriter(json.loads(json.dumps(schema)), name)
        try:
            root = rewriter.reference(rewriter.source, "#", depth=0)
        except RecursionError:
            raise InvalidInput(f"{name} is nested too deeply, with $ref. Flatten it.") from None
        root |= {"$defs": rewriter.definitions}
        has_sets = any(IS_SET in own for _, own in rewriter.fields)
        return cls(name, root, rewriter.fields, rewriter.is_plain, has_sets)

    @property
    def rule(self) -> str:
        return rule_of(self.root)

    def resolved(self, reference: str) -> Node:
        return self.root["$defs"][reference.rpartition("/")[2]]

    def part(self, node: Node) -> Keywords:
        """``node`` as a schema of its own, with the definitions that it needs."""
        needed: dict[str, Node] = {}
        unread = [node]
        while unread:
            for each in _nodes(unread.pop()):
                number = str(each.get("$ref")).rpartition("/")[2] if isinstance(each, dict) else ""
                if number in self.root["$defs"] and number not in needed:
                    unread.append(needed.setdefault(number, self.root["$defs"][number]))
        return (node if isinstance(node, dict) else {"allOf": [node]}) | {"$defs": needed}


def branches_of(node: Any, root: Keywords) -> list[Keywords]:
    """The alternatives that a schema has through references and unions, each with one type."""
    found: list[Keywords] = []
    unread = [node]
    for _ in range(_MOST_BRANCHES):  # a reference may lead back to itself
        if not unread:
            return found
        each = unread.pop(0)
        own = _without_notes(each) if isinstance(each, dict) else {}
        match own:
            case {"$ref": str(reference), **rest} if not rest:
                try:
                    unread.append(_pointed_at(reference, root))
                except Unenforceable:
                    found.append(own)
            case {"anyOf": list(inner), **rest} | {"oneOf": list(inner), **rest} if not rest:
                unread += inner
            case {"type": list(types), **rest}:
                others = {key: value for key, value in rest.items() if key not in _OF_STRINGS}
                unread += [{"type": t} | (rest if t == "string" else others) for t in types]
            case {"allOf": [only], **rest} if not rest:
                unread.append(only)
            case _ if each is not False:
                found.append(own)
    return [{}]


def is_text(branch: Keywords) -> bool:
    """Whether it takes only strings, and limits no more than their length or lists them."""
    words = listed_values(branch)
    are_strings = isinstance(words, list) and bool(words) and all(isinstance(w, str) for w in words)
    return (
        branch.get("type", "string" if are_strings else None) == "string"
        and (are_strings or not ("const" in branch or "enum" in branch))
        and not ("const" in branch and "enum" in branch)
        and branch.keys().isdisjoint({"pattern", "format", *COMBINERS})
    )


def _without_notes(schema: Keywords) -> Keywords:
    unused = {*_NOTES, "default", "examples", "$defs"}
    return {key: value for key, value in schema.items() if key not in unused}


def rule_of(schema: Keywords) -> str:
    """In llguidance's grammar language."""
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT})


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


class _Rewriter:
    def __init__(self, source: Keywords, name: str) -> None:
        self.source, self._name = source, name
        self.definitions: dict[str, Node] = {}
        self.fields: list[tuple[str, Keywords]] = []
        self.is_plain = True
        self._numbers: dict[tuple[int, tuple[str, ...]], str] = {}
        self._heights: dict[str, int] = {}  # of the definitions that are finished
        self._deepest = self._values_read = 0
        anchored = (node for node in _nodes(source) if isinstance(node, dict))
        self._anchors = {f"#{node['$anchor']}": node for node in anchored if "$anchor" in node}

    def reference(
        self, target: Any, place: str, depth: int, tags: tuple[str, ...] = ()
    ) -> Keywords:
        """A $ref to ``target``, which is rewritten only once. ``tags`` become required in it."""
        if (number := self._numbers.get((id(target), tags))) is None:
            number = self._numbers[id(target), tags] = str(len(self._numbers))
            outer, self._deepest = self._deepest, depth
            node = self._node(target, place, depth)
            if tags and isinstance(node, dict):
                node["required"] = [*node.get("required", ()), *tags]
            self.definitions[number], self._heights[number] = node, self._deepest - depth
            self._deepest = max(self._deepest, outer)
        self.is_plain &= number in self._heights  # or else it is recursive
        self._deepest = max(self._deepest, depth + self._heights.get(number, 0))
        return {"$ref": f"#/$defs/{number}"}

    def _node(self, schema: Any, place: str, depth: int) -> Node:
        try:
            self._deepest = max(self._deepest, depth)
            node = self._rewritten(schema, place, depth) if depth <= MAX_REFERENCE_DEPTH else False
            self.is_plain &= self._deepest <= MAX_SCHEMA_DEPTH
            if self._deepest > MAX_REFERENCE_DEPTH:
                raise Unenforceable(f"is nested over {MAX_REFERENCE_DEPTH} levels deep, with $ref")
        except Unenforceable as error:
            raise InvalidInput(
                f"In {self._name}, {place[-200:]} {error}. Change or remove that."
            ) from None
        return node

    def _rewritten(self, schema: Any, place: str, depth: int) -> Node:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise Unenforceable("must be a schema: an object, true or false")
        if schema.get("not") in ({}, True):
            return False
        literals = self._read([schema.get("const"), schema.get("enum"), list(schema)])
        if any(isinstance(value, int) and abs(value) > 2**53 for value in literals):
            raise Unenforceable("has a const or enum number above 2**53, which would be rounded")
        inside = self._read(schema) if depth and "$id" in schema else ()
        if any(isinstance(node, dict) and "$ref" in node for node in inside):
            raise Unenforceable("has an $id, which gives each $ref in it another meaning")

        names = self._followed(schema.get("propertyNames", True))
        self._read(names)
        schema = with_plain_properties(schema, names)
        own, strings = own_rules(schema), string_rules(schema)
        node = dict(own)
        for key, value in schema.items():
            node |= self._subschemas(key, value, f"{place}/{key}", depth + 1)
        self.is_plain &= _INTERSECTING.isdisjoint(schema) and not (strings and len(own) > 1)
        self.is_plain &= COMBINERS.isdisjoint(node) or len(node) + len(strings) == 1

        own |= {"allOf": strings} if strings else {}
        own |= {"patternProperties": dict.fromkeys(node.get("patternProperties", ()), True)}
        self.fields.append((place, own | ({"oneOf": [{}, {}]} if "oneOf" in node else {})))
        return node | {"allOf": [*node.get("allOf", ()), *strings]} if strings else node

    def _subschemas(self, key: str, value: Any, place: str, depth: int) -> Keywords:
        if key == "$ref":
            return self.reference(self._target(value), value, depth)
        if key == "oneOf" and (tagged := self._tagged_union(value, place, depth)):
            return {key: [{"anyOf": tagged}]}
        if key in _SCHEMA_LISTS and isinstance(value, list):
            listed = list(enumerate(value))
            if key == "anyOf":  # zod writes an optional item as "not anything, or else the item"
                listed = [(at, each) for at, each in listed if not _is_negation(each)] or listed
            return {key: [self._node(each, f"{place}/{at}", depth) for at, each in listed]}
        if key in _ONE_SCHEMA:
            return {key: self._node(value, place, depth)}
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            # propertyNames gives one schema to many names, and that must be rewritten only once.
            shared = len(set(map(id, value.values()))) < len(value)
            rewrite = self.reference if shared else self._node
            return {key: {k: rewrite(each, f"{place}/{k}", depth) for k, each in value.items()}}
        if key in _SCHEMA_LISTS or key in _SCHEMA_MAPS:
            raise Unenforceable(
                f"must have {'a list' if key in _SCHEMA_LISTS else 'an object'} under {key}"
            )
        return {}

    def _tagged_union(self, branches: Any, place: str, depth: int) -> list[Keywords] | None:
        """The branches of a ``oneOf``, if they are objects that their properties tell apart."""
        leaves = self._leaves(branches, place) if isinstance(branches, list) else []
        tags = [_tags(leaf) for leaf, _ in leaves]
        needed: list[dict[str, None]] = [{} for _ in leaves]
        for one, other in combinations(range(len(leaves)), 2):
            self._count(1 + sum(map(len, tags[one].values())))
            shared = (name for name in tags[one] if name in tags[other])
            name = next((n for n in shared if tags[one][n].isdisjoint(tags[other][n])), None)
            if name is None:
                return None
            needed[one][name] = needed[other][name] = None
        pairs = zip(leaves, needed, strict=True)
        return [self.reference(leaf, at, depth, tuple(names)) for (leaf, at), names in pairs]

    def _leaves(self, branches: list[Any], place: str) -> list[tuple[Any, str]]:
        """The branches of a ``oneOf`` with their places. Nested unions are flattened."""
        leaves = []
        for at, branch in enumerate(branches):
            target, own = self._followed(branch), f"{place}/{at}"
            self._read(target)
            match target:
                case {"oneOf": list(inner), **rest} if rest.keys() <= {"discriminator", *_NOTES}:
                    leaves += self._leaves(inner, f"{own}/oneOf")
                case _:
                    leaves.append((target, own if target is branch else branch["$ref"]))
        return leaves

    def _read(self, value: Any) -> list[Any]:
        """Every value within ``value``. They count towards the limit on a schema's size."""
        values = list(_nodes(value))
        self._count(len(values) + sum(len(each) // 16 for each in values if isinstance(each, str)))
        return values

    def _count(self, values: int) -> None:
        self._values_read += values
        if self._values_read > _MOST_VALUES_READ:
            raise Unenforceable("makes the schema too large, once each $ref is followed")

    def _followed(self, schema: Any) -> Any:
        """What a schema that is only a reference refers to."""
        if isinstance(schema, dict) and schema.keys() - _NOTES == {"$ref"}:
            return self._target(schema["$ref"])
        return schema

    def _target(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not reference.startswith("#"):
            raise Unenforceable(
                f"refers to {reference!r:.200}, which is not fetched: put it under $defs"
            )
        if reference in self._anchors:
            return self._anchors[reference]
        return _pointed_at(reference, self.source)


def _pointed_at(reference: str, root: Keywords) -> Any:
    target: Any = root
    with suppress(KeyError, IndexError, TypeError, ValueError):
        first, *steps = unquote(reference).split("/")
        for step in (step.replace("~1", "/").replace("~0", "~") for step in steps):
            target = target[int(step) if isinstance(target, list) else step]
        if first == "#":
            return target
    raise Unenforceable(f"refers to {reference!r:.200}, which is missing")


def _tags(schema: Any) -> dict[str, set[str | int]]:
    """The properties of an object that may have only a few values, with those values."""
    match schema:
        case {"type": "object", "properties": dict(properties)}:
            described = {k: each for k, each in properties.items() if isinstance(each, dict)}
            listed = {k: each.get("enum", [each.get("const")]) for k, each in described.items()}
            return {
                name: set(values)
                for name, values in listed.items()
                if isinstance(values, list) and all(isinstance(v, str | int) for v in values)
            }
    return {}


def _is_negation(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.keys() == {"not"}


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
