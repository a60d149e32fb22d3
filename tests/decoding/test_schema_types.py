"""Schemas as pydantic, zod and MCP servers write them."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from pipeline.errors import InvalidInput
from pipeline.text.schema_keywords import string_rules


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"
    colours: set[Colour]


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    colours: list[Colour]
    below: Tree


class Tabby(BaseModel):
    kind: Literal["cat"] = "cat"
    fur: Literal["short"] = "short"


class Persian(BaseModel):
    kind: Literal["cat"] = "cat"
    fur: Literal["long"] = "long"


Cat = Annotated[Tabby | Persian, Field(discriminator="fur")]
Pet = Annotated[Cat | Leaf, Field(discriminator="kind")]
Tree = Annotated[Leaf | Branch, Field(discriminator="kind")]
TREE = (
    '{"kind": "branch", "colours": ["red", "red"], "below": {"kind": "leaf", "colours": ["red"]}}'
)
UUID4 = "12345678-1234-4234-8234-123456789abc"
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
EMAIL = r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+$"


def check(model, schema, good, bad):
    def written(text):
        return model.say(text, json_schema=schema, max_new_tokens=len(text) + 1).text

    assert written(good) == good
    assert written(bad) != bad


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (pathlib.Path, '"/a b"', "1"),
        (bytes, '"a"', "1"),
        (decimal.Decimal, "1.50", "true"),
        (datetime.date, '"2024-02-29"', '"2023-02-29"'),
        (datetime.datetime, '"2000-02-29T23:59:59.5+01:00"', '"2000-01-01T23:59:60Z"'),
        (datetime.timedelta, '"P1DT2H"', '"1"'),
        (pydantic.UUID4, f'"{UUID4}"', f'"{UUID4.replace("-4", "-1")}"'),
        (pydantic.IPvAnyAddress, '"::1"', '"1.2.3"'),
        (pydantic.conint(ge=-(2**63), le=2**63 - 1), "1800000000000000001", str(2**63)),
        (pydantic.confloat(ge=-1.7e308, le=1.7e308), "-0.25", "1e999"),
        (pydantic.confloat(ge=5e-324), "0.001", "0"),
        (pydantic.constr(max_length=2**53), '"a"', "1"),
        (dict[Colour, int], '{"green": 1}', '{"blue": 1}'),
        (dict[uuid.UUID, int], f'{{"{UUID4}": 1}}', '{"a": 1}'),
        (dict[ipaddress.IPv4Address, int], '{"10.0.0.255": 1}', '{"10.0.0.256": 1}'),
        (dict[pydantic.AnyUrl, int], '{"https://example.com/a": 1}', '{"a": 1}'),
        (set[str] | list[int], "[1, 1]", '["a", "a"]'),
        (set[int] | list[int], "[1, 1]", "1"),
        (set[int] | tuple[str, str], '["a", "a"]', "[1, 1]"),
        (Pet, '{"kind": "cat", "fur": "long"}', '{"kind": "cat"}'),
        (set[str], '["a", "b"]', '["a", "a"]'),
        (Tree, TREE, TREE.replace('["red"]', '["red", "red"]')),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_pydantic(scripted, annotation, good, bad):
    adapter = pydantic.TypeAdapter(annotation)
    adapter.validate_json(good)
    check(scripted(), adapter.json_schema(), good, bad)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object", "propertyNames": {"type": "string"}}, '{"a": 1}', "1"),
        ({"type": "object", "propertyNames": {"minLength": 1}}, '{"a": 1}', '{"": 1}'),
        ({"propertyNames": {"enum": ["a"]}, "required": ["a"]}, '{"a": 1}', '{"a": 1, "b": 1}'),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, '"a"', "1"),
        ({"anyOf": [{"not": {"type": "array"}}, {"type": "string"}]}, '"a"', "[]"),
        ({"properties": {"a": {"not": {}}}}, "{}", '{"a": 1}'),
        ({"properties": {"a": {}}, "unevaluatedProperties": False}, '{"a": 1}', '{"b": 1}'),
        ({"type": "string", "format": "email", "pattern": EMAIL}, '"a.b@c"', '"a..b@c"'),
        ({"type": "string", "pattern": DECIMAL}, '"-1.25"', '"-."'),
        ({"type": "string", "pattern": r"^(?=.{1,253}\.?$)a+$"}, '"a"', f'"{"a" * 254}"'),
        ({"type": "string", "format": "cuid", "pattern": "^c"}, '"cd"', '"d"'),
        ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, "1", "0"),
        ({"items": [{"type": "null"}], "additionalItems": False}, "[null]", "[null, 1]"),
        ({"type": "array", "items": {"$ref": "#"}}, "[[[]], []]", "[[1]]"),
        ({"$ref": "#a", "$defs": {"b": {"$anchor": "a", "const": 1}}}, "1", "2"),
        ({"const": 1, "examples": [{"$ref": "elsewhere", "minProperties": 2}]}, "1", "2"),
    ],
    ids=lambda value: json.dumps(value)[:40] if isinstance(value, dict) else "",
)
def test_zod_and_others(scripted, schema, good, bad):
    check(scripted(), schema, good, bad)


def test_repeats_in_a_set_are_dropped_and_numbers_keep_their_digits(scripted):
    script = '[1.50, true, 1, 1.0, {"a": "é"}, {"a": "é"}, 12345678901234567890123]'
    reply = scripted().say(script, json_schema={"uniqueItems": True})
    assert reply.text == '[1.50, true, 1.0, {"a": "é"}, 12345678901234567890123]'


def test_a_set_that_would_become_too_short_is_an_error(scripted):
    with pytest.raises(InvalidInput, match="uniqueItems"):
        scripted().say("[1, 1]", json_schema={"uniqueItems": True, "allOf": [{"minItems": 2}]})


def test_a_date_is_one_of_the_calendar():
    [rule] = string_rules({"format": "date"})
    for year in (0, 1, 4, 400, 1900, 1996, 2000, 2023, 2024, 2100, 9999):
        for text in (f"{year:04}-{month:02}-{day:02}" for month in range(14) for day in range(33)):
            try:
                exists = bool(datetime.date.fromisoformat(text))
            except ValueError:
                exists = False
            assert bool(re.search(rule["pattern"], text)) == exists, text
