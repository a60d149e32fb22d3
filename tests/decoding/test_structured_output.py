import functools
import json

import jsonschema
import pytest

from pipeline.errors import InvalidInput, PipelineError
from tests.decoding.scripted import HERMES

PERSON = {
    "type": "object",
    "properties": {
        "naïve name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 3},
        "code": {"type": ["string", "null"], "pattern": "^[A-Z]{2}-\\d$"},
        "end": {"const": "<|im_end|> </think>"},
    },
    "required": ["naïve name", "age", "tags", "code", "end"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["the lazy dog", "the quick fox", "你好"]}},
}
NUMBER = {"type": "integer", "minimum": 1, "maximum": 5000}


@pytest.mark.parametrize("kind", ["qwen", "mistral"])
@pytest.mark.parametrize("schema", [PERSON, NUMBER], ids=["object", "number"])
@pytest.mark.parametrize(
    "options",
    [{}, {"repetition_penalty": 1.3, "ignore_eos": True}, {"top_p": 0.9}, {"top_k": 40}],
    ids=str,
)
def test_any_model_writes_valid_json_and_the_same_with_drafts(scripted, kind, schema, options):
    babble = functools.partial(scripted(HERMES, kind).babble, json_schema=schema, seed=1, **options)
    for noise in range(5):
        reply = babble(noise)
        assert reply.finished
        jsonschema.validate(json.loads(reply.text), schema)
        assert reply.tokens == babble(noise, drafts=False).tokens
        assert reply.forced > 10 or schema is NUMBER


def test_the_greedy_shortcut_equals_the_full_mask(scripted):
    for noise in range(10):
        masked = scripted().babble(noise, json_schema=PERSON, top_k=1)
        assert scripted().babble(noise, json_schema=PERSON).tokens == masked.tokens


@pytest.mark.parametrize(("opening", "start"), [("", "<think>\n"), ("<think>\n", "")])
@pytest.mark.parametrize("bytewise", [False, True])
def test_a_model_may_think_first(scripted, opening, start, bytewise):
    reply = scripted().say(
        start + 'Not {json}\n</think>\n\n["</think>"]',
        bytewise=bytewise,
        json_schema={"type": "array"},
        template_args={"opening": opening},
    )
    assert (reply.reasoning, reply.text, reply.finished) == ("Not {json}", '["</think>"]', True)


def test_a_model_may_not_think_once_the_template_has_closed_the_block(scripted):
    closed = {"opening": "<think>\n\n</think>\n\n"}
    reply = scripted().say("<think>a</think>1", json_schema={"const": 1}, template_args=closed)
    assert (reply.reasoning, reply.text) == ("", "1")


def test_white_space_cannot_run_on(scripted):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    assert scripted().say("[" + " " * 99, json_schema=schema).text == "[1, 1]"


LARGE, LARGE_DEFINITION = (
    {"$ref": "#/$defs/a"},
    {"$defs": {"a": {"enum": [*map(str, range(9000))]}}},
)


def chain(length, names="a", **beside):
    """Each definition is an object whose properties refer to the next."""
    links = {
        str(n): {"properties": {name: {"$ref": f"#/$defs/{n + 1}"} | beside for name in names}}
        for n in range(length)
    }
    return {"$defs": links | {str(length): {}}}


def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), {})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True, "minItems": 2}, "uniqueItems"),
        ({"propertyNames": {"pattern": "a", "maxLength": 3}}, "propertyNames"),
        ({"items": {"$id": "other", "$ref": "#"}}, "id"),
        ({"properties": {"a": {}, "pin": {"pattern": "^(?!0)"}}}, "properties/pin.*look-around"),
        ({"not": {"type": "string"}, "x-guidance": {"lenient": True}}, "not"),
        ({"if": {"type": "string"}, "then": {"minLength": 1}}, "if"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"type": "text"}, "text"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"items": {"$ref": "other.json"}}, "not fetched"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"const": float("nan")}, "plain JSON"),
        ({"enum": [2**53 + 1]}, "rounded"),
        ({"const": {1}}, "plain JSON"),
        ({"description": "a" * 200_000}, "200,000"),
        (nested(5000), "64 levels"),
        ({"prefixItems": [{"propertyNames": LARGE}] * 2000} | LARGE_DEFINITION, "too large"),
        ({"oneOf": [LARGE] * 4000} | LARGE_DEFINITION, "too large"),
        ({"propertyNames": {"type": "integer"}}, "propertyNames"),
        (chain(1000) | {"$ref": "#/$defs/0"}, "200 levels"),
        (chain(150) | {"anyOf": [{"$ref": f"#/$defs/{n}"} for n in (120, 60, 0)]}, "200 levels"),
        (chain(40, "ab", type="object") | {"$ref": "#/$defs/0"}, "too much memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_at_once(scripted, schema, cause):
    with pytest.raises(InvalidInput, match=rf"json_schema.*\b{cause}\b"):
        scripted().prompt_text("Hello", json_schema=schema)


def test_a_trial_that_cannot_be_made_is_explained_and_not_remembered(scripted, monkeypatch):
    schema = {"type": "string", "pattern": "^tried$"}
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONHOME", "nowhere")
        with pytest.raises(PipelineError, match="Cannot start Python"):
            scripted().prompt_text("Hello", json_schema=schema)
    assert scripted().say("", json_schema=schema).text == '"tried"'
