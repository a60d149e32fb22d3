"""Finds where one tool call ends, and reads its name and its arguments."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NoReturn

from pipeline.text.schema import branches_of, is_text
from pipeline.text.schema_keywords import Keywords
from pipeline.text.tool_formats import ArgumentList, CallSyntax, as_json
from pipeline.text.tools import NAME

_STRING_OR_PUNCTUATION = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[\[\](){},]""", re.S)
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class CallScanner:
    """Reads each character once, however the call is cut into pieces."""

    def __init__(self, syntax: CallSyntax) -> None:
        self.syntax = syntax
        self.members: list[slice] = []  # the brackets that lie directly within the outermost
        self.ended = False
        self._pieces: list[str] = []
        self._length = 0
        self._tail = ""  # may be the start of a sign
        self._starts: list[int] = []
        self._quote: str | None = None  # that would end the string
        signs = [*syntax.brackets, *(sign for pair in syntax.quotes for sign in pair)]
        self._longest = max(2, *map(len, signs))
        # Unless the call is written in tags, a "<" outside a string begins a marker and ends it.
        others = [] if signs[0].startswith("<") else [r"\\.", "<"]
        self._signs = re.compile("|".join([*map(re.escape, signs), *others]), re.S)

    @property
    def source(self) -> str:
        return "".join(self._pieces)

    @property
    def is_closed(self) -> bool:
        """Whether it has ended with its own bracket."""
        return self.ended and not self._starts

    def scan(self, text: str) -> int:
        """How many characters of ``text`` belong to the call."""
        window, first, done = self._tail + text, self._length - len(self._tail), 0
        for sign in self._signs.finditer(window):
            done = sign.start() if self._is_cut_by(sign[0]) else sign.end()
            self._see(sign[0], first + sign.start(), first + sign.end())
            if self.ended:
                text = text[: max(0, done - len(self._tail))]
                break
        self._tail = window[max(done, len(window) - self._longest + 1) :]
        self._pieces.append(text)
        self._length += len(text)
        return len(text)

    def _is_cut_by(self, sign: str) -> bool:
        return sign == "<" and bool(self._starts) and not self._quote

    def _see(self, sign: str, start: int, end: int) -> None:
        opening, closing = self.syntax.brackets
        if self._quote:
            self._quote = None if sign == self._quote else self._quote
        elif sign == opening:
            self._starts.append(start)
        elif sign == closing and self._starts:
            member = slice(self._starts.pop(), end)
            self.members += [member] if len(self._starts) == 1 else []
            self.ended = not self._starts
        else:
            self.ended = self._is_cut_by(sign)
            self._quote = dict(self.syntax.quotes).get(sign)


def read_call(scanned: CallScanner, functions: Mapping[str, Keywords]) -> tuple[str, str] | None:
    """The name, and the arguments as a JSON object. None unless it calls one of ``functions``."""
    source, syntax = scanned.source, scanned.syntax
    try:
        if source.startswith("{"):
            name, arguments = _from_json(source, scanned.members)
        else:
            head = re.match(f"{re.escape(syntax.before_name)}({NAME})", source)
            if not (head and source.endswith(syntax.end)):
                return None
            name, body = head[1], source[head.end() : len(source) - len(syntax.end)]
            if syntax.arguments is None:
                arguments = body[body.index("{") :]
            else:
                parameters = functions[name].get("parameters", {})
                listed = body.removeprefix(syntax.after_name.strip())
                pairs = _pairs(listed, syntax.arguments, parameters)
                arguments = "{" + ", ".join(f"{as_json(k)}: {v}" for k, v in pairs.items()) + "}"
        arguments.encode()  # refuses a lone surrogate
        is_call = isinstance(_loads(arguments), dict) and name in functions
    except ValueError, KeyError, TypeError, RecursionError:
        return None
    return (name, arguments) if is_call else None


def _from_json(source: str, members: list[slice]) -> tuple[Any, str]:
    call = _loads(source)
    name = call.pop("name", None)
    for unused in ("type", "id"):
        call.pop(unused, None)
    written = call.get("arguments", call.get("parameters", None if call else {}))
    if isinstance(written, str):
        return name, written
    # The model's own text, so that numbers keep their digits.
    texts = (source[member] for member in members)
    return name, next((text for text in texts if _loads(text) == written), json.dumps(written))


def _pairs(body: str, form: ArgumentList, parameters: Keywords) -> dict[str, str]:
    """Each value as JSON."""
    pairs = {}
    *parts, rest = body.split(form.after.strip()) if form.bare_text else _at_commas(body)
    if form.bare_text and rest.strip():
        raise ValueError(rest)
    for part in filter(str.strip, [*parts, rest]):
        key, assign, value = part.lstrip().partition(form.assign.strip())
        if not (assign and key.startswith(form.before)):
            raise ValueError(part)
        key = key.removeprefix(form.before).strip()
        if form.bare_text:
            pairs[key] = _typed(value.removeprefix("\n").removesuffix("\n"), key, parameters)
        else:
            pairs[key] = _as_json_text(value)
    return pairs


def _at_commas(text: str) -> Iterator[str]:
    start = depth = 0
    for sign in _STRING_OR_PUNCTUATION.finditer(text):
        depth += (sign[0] in "[({") - (sign[0] in "])}")
        if sign[0] == "," and not depth:
            yield text[start : sign.start()]
            start = sign.end()
    yield text[start:]


def _typed(text: str, key: str, parameters: Keywords) -> str:
    """Only its schema tells whether a bare 42 is a number or a string."""
    branches = [
        branch
        for whole in branches_of(parameters, parameters)
        if isinstance(properties := whole.get("properties"), dict) and key in properties
        for branch in branches_of(properties[key], parameters)
    ] or [{}]
    others = [branch for branch in branches if branch.get("type") != "null"]
    with suppress(ValueError):
        value = _loads(literal := _as_json_text(text))
        if isinstance(value, str):  # the grammar quotes a string that is not ``is_text``
            is_meant = not all(map(is_text, others))
        else:
            may_be_other = any(b.get("type") != "string" and not is_text(b) for b in others)
            is_meant = may_be_other or (value is None and others != branches)
        if is_meant:
            return literal
    return as_json(text)


def _as_json_text(text: str) -> str:
    """From JSON or Python to JSON."""
    with suppress(ValueError):
        _loads(text)
        return text.strip()
    try:
        with warnings.catch_warnings(action="ignore"):  # of an unknown escape
            tree = _JsonConstants().visit(ast.parse(text.strip(), mode="eval"))
        return json.dumps(ast.literal_eval(tree), ensure_ascii=False, allow_nan=False)
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(text) from error


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


_loads = json.JSONDecoder(parse_constant=_not_json).decode
