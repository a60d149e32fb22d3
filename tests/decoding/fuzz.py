"""Seeded fuzzing of schemas, conversations and tool calls, under a cap on memory and on time.

The suite runs a few seeds. For more: python -m tests.decoding.fuzz TARGET FIRST_SEED COUNT
"""

import faulthandler
import functools
import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from random import Random

import jsonschema
import numpy as np

from pipeline.errors import InvalidInput
from pipeline.store import Store
from pipeline.text.tokenizer import Tokenizer
from tests.decoding.scripted import CHAT, FORMATS, HERMES, TOOLS, Scripted
from tests.support.folders import model_files
from tests.text.conversations import TEMPLATES, conversation

MAX_BYTES, MAX_SECONDS = 2 << 30, 20  # for the process, and for one seed

_NUMBERS = [0, 1, 2, 3, -1, 0.5, 1e-9, 1e-300, 100, 10**9, 2**63 - 1, -(2**63), 1.7e308, 10**400]
_ODD = [None, True, False, "", "a", "é\0", "#", [], {}, [[]], [1, "a"], {"a": 1}, *_NUMBERS]
_TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
_PATTERNS = ["^a+$", "b", "^[a-c]{2}$", "(", "(?=a)", "^(a{999}){999}$", "^(a*)*b$", "\\b", "^$"]
_NAMES = ["a", "b", "c", "$ref", "const", "a/b~"]

_scratch = tempfile.TemporaryDirectory()


@functools.cache
def _model(template):
    folder = Path(__file__).parents[1] / "fixtures" / "exported-2025"
    tokenizer = Tokenizer(model_files(folder), Store(Path(_scratch.name, "cache")))
    return Scripted(tokenizer, template, Path(tempfile.mkdtemp(dir=_scratch.name)))


def _schema(random, depth):
    def inner():
        return _schema(random, depth - 1)

    def some(make):
        return [make() for _ in range(random.randint(1, 3))]

    def one_of(*values):
        return lambda: random.choice(values)

    if depth <= 0 or random.random() < 0.1:
        return random.choice([True, {}, {"type": random.choice(_TYPES)}, {"const": 1}, False])
    small, name = one_of(0, 1, 1, 2, 3, 10**9), one_of(*_NAMES)
    keywords = {
        "type": one_of(*_TYPES, ["string", "null"]),
        "enum": lambda: some(one_of(*_ODD)),
        "$ref": one_of("#", "#/$defs/a", "#/$defs/b", "#/$defs/a~1b~0"),
        "required": lambda: list(set(some(name))),
        "pattern": one_of(*_PATTERNS),
        "format": one_of("date", "uuid", "path", "ipv4"),
        "uniqueItems": one_of(True, True, False),
        "properties": lambda: {name(): inner() for _ in range(2)},
        "patternProperties": lambda: {random.choice(_PATTERNS): inner()},
        "propertyNames": one_of({"type": "string"}, {"enum": ["a", "b"]}, {"maxLength": 2}),
        "not": one_of({}, False),
        **dict.fromkeys(["items", "additionalProperties"], inner),
        **dict.fromkeys(["anyOf", "allOf", "oneOf", "prefixItems"], lambda: some(inner)),
        **dict.fromkeys(["minimum", "exclusiveMinimum", "maximum"], one_of(*_NUMBERS)),
        **dict.fromkeys(["minItems", "maxItems", "minLength", "maxLength", "maxProperties"], small),
    }
    chosen = random.sample(sorted(keywords), random.randint(0, 3)) + ["type"] * random.randint(0, 1)
    return {k: random.choice(_ODD) if random.random() < 0.01 else keywords[k]() for k in chosen}


def _tower(random):
    """One step of a schema, stacked on itself through references."""
    count, width = random.choice([8, 30, 60, 1000]), random.choice([1, 2, 2, 40])
    beside = random.choice([{}, {"type": "object"}, {"minProperties": 1}])
    shape = random.choice(["properties", "anyOf", "allOf", "oneOf", "prefixItems"])

    def step(number):
        below = [{"$ref": f"#/$defs/{number + 1}"} | beside] * width
        names = [f"p{index}" for index in range(width)]
        if shape == "properties":
            return {"properties": dict(zip(names, below, strict=True)), "required": names}
        return {shape: below}

    last = random.choice([{}, {"const": 1}, {"$ref": "#"}, {"anyOf": [{"minimum": 1}, {}]}])
    return {
        "$ref": "#/$defs/0",
        "$defs": {str(n): step(n) for n in range(count)} | {str(count): last},
    }


def schemas(random):
    """It is refused with a reason, or whatever is written under it is valid."""
    schema = _tower(random) if random.random() < 0.05 else _schema(random, 3)
    if not isinstance(schema, dict):
        return False
    schema.setdefault("$defs", {name: _schema(random, 2) for name in _NAMES})
    model, noise = _model(HERMES), np.random.default_rng(random.getrandbits(32))
    spellings = model.tokenizer.token_bytes
    brevity = np.array([2 * (each in b'"]},a1' and len(each) == 1) for each in spellings], "f4")

    def logits(_):
        return noise.standard_normal(len(spellings), "f4") + brevity

    options = {"json_schema": schema}
    if form := random.choice([None, None, "xml", "lfm2"]):  # whose arguments are not JSON
        schema = {"properties": {"a": schema, "b": _schema(random, 1)}, "required": ["a"]}
        schema["$defs"] = schema["properties"]["a"].pop("$defs")
        tool = {"name": "f", "strict": True, "parameters": schema}
        model, options = _model(FORMATS[form]), {"tools": [tool], "tool_choice": {"name": "f"}}
    try:
        reply = model.run(logits, CHAT, **options, max_new_tokens=150)
    except InvalidInput:
        return False
    # The validator cannot follow a reference that leads back to itself.
    with suppress(RecursionError, jsonschema.SchemaError):
        if reply.finished and "0" not in schema["$defs"]:
            jsonschema.validate(json.loads(reply.calls[0][1] if form else reply.text), schema)
            return True
    return False


def conversations(random):
    """No text is lost, and a damaged message gets a clear error."""
    model = _model(random.choice([*FORMATS.values(), *TEMPLATES.values()]))
    messages, words = conversation(random)
    text = model.prompt_text(messages)
    assert [word for word in words if word not in text] == []
    fields = ["role", "content", "tool_calls", "tool_call_id", "function_call", "name", "refusal"]
    calls = [[{"function": {"name": "f", "arguments": odd}, "id": odd}] for odd in _ODD]
    random.choice(messages)[random.choice(fields)] = random.choice([*_ODD, *calls, "\udc00"])
    function = {"name": "f", random.choice(["description", "parameters"]): _schema(random, 2)}
    with suppress(InvalidInput):
        model.prompt_text(messages, tools=random.choice([None, [function]]))
    return True


def tool_calls(random):
    """Calls are whole, and do not depend on how the text is cut into tokens."""
    model = _model(FORMATS[random.choice(sorted(FORMATS.keys() - {"generic"}))])
    form = model.requests._builder.tool_format
    fragments = [
        *("<tool_call>", "</tool_call>", "<tool_", "<think>", "</think>", "\n", " ", "a", "é"),
        *("{", "}", "[", "]", ",", '"', "\\", ":", "[" * 300, "1e999", "NaN", '"\\ud800"'),
        *('{"name": "get_time"', ', "arguments": ', ', "parameters": ', "{}", '"{}"', "null"),
        *("<function=get_time>", "<parameter=a>", "</parameter>", "</function>", "get_time(a="),
        *("<|tool_call_start|>", "[TOOL_CALLS]", ")", "'", "<|channel|>", "<|message|>", "<|end|>"),
        *[form.opener + form.before + form.call.written("get_time", {"a": [1]})] * 5,
    ]
    script = "".join(random.choices(fragments, k=random.randint(1, 9)))
    options = {"tools": TOOLS, "max_new_tokens": 3000}
    whole, bytewise = (model.say(script, bytewise=way, **options) for way in (False, True))
    assert (whole.text, whole.calls) == (bytewise.text, bytewise.calls)
    assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole.calls)
    if "<" not in script and "[T" not in script and "to=" not in script and not whole.calls:
        assert whole.text == script
    return bool(whole.calls)


TARGETS = {target.__name__: target for target in (schemas, conversations, tool_calls)}


def main(target, first, count):
    """Prints each seed before it runs, and at last how many got as far as their final check."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    checked = 0
    for seed in range(int(first), int(first) + int(count)):
        print(target, seed, flush=True)
        faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)
        checked += TARGETS[target](Random(seed))
    print(checked)


if __name__ == "__main__":
    main(*sys.argv[1:])
