import json
import re
import socket
from dataclasses import dataclass
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from pipeline.decoding.options import Options
from pipeline.errors import InvalidInput
from tests.decoding.scripted import CHAT, CLOCK, FORMATS, HERMES, SMOLLM2, TOOLS, WEATHER

ARGUMENTS = r'{"city": "北京 \"}</tool_call>"}'
WEATHER_CALL = f'{{"name": "get_weather", "arguments": {ARGUMENTS}}}'
LLAMA_CALL = WEATHER_CALL.replace("arguments", "parameters")
CLOCK_CALL = '{"name": "get_time", "arguments": {}}'
BOTH = [("get_weather", ARGUMENTS), ("get_time", "{}")]
CITY = json.loads(ARGUMENTS)["city"]
XML_CALL = f"<function=get_weather>\n<parameter=city>\n{CITY}\n</parameter>\n</function>"
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
STRICT = {"name": "get_time", "strict": True}
LOOK_AHEAD = {"name": "set_pin", "parameters": {"properties": {"pin": {"pattern": "^(?!0)"}}}}

each_format = pytest.mark.parametrize("form", FORMATS)
both_ways = pytest.mark.parametrize("bytewise", [False, True])


def tagged(*calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def pythonic(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


@both_ways
@pytest.mark.parametrize(
    ("form", "script", "text", "calls"),
    [
        ("hermes", tagged(WEATHER_CALL, CLOCK_CALL) + "\n", "", BOTH),
        ("hermes", f"I will look.\n{tagged(CLOCK_CALL)} Done", "I will look. Done", BOTH[1:]),
        ("hermes", f"<think>{tagged(WEATHER_CALL)}</think>{tagged(CLOCK_CALL)}", "", BOTH[1:]),
        ("hermes", f"<tool_call>{CLOCK_CALL}\n</tool_", "", BOTH[1:]),
        ("hermes", tagged('{"arguments": "{}", "name": "get_time"}'), "", BOTH[1:]),
        ("hermes", tagged('{"name": "get_time"}'), "", BOTH[1:]),
        ("hermes", tagged("{oops", CLOCK_CALL), tagged("{oops"), BOTH[1:]),
        ("smollm2", f"<tool_call>[{WEATHER_CALL},\n{CLOCK_CALL}]</tool_call>", "", BOTH),
        ("smollm2", f'<tool_call>[{CLOCK_CALL}, {{"name": "g', ', {"name": "g', BOTH[1:]),
        ("smollm2", "<tool_call>[]</tool_call>", "", []),
        ("llama3", LLAMA_CALL, "", BOTH[:1]),
        ("llama3", '\n{"type": "function", "name": "get_time", "parameters": {}}', "", BOTH[1:]),
        ("mistral", f"[TOOL_CALLS] [{WEATHER_CALL}, {CLOCK_CALL}] So", " So", BOTH),
        ("mistral", f'[TOOL_CALLS] [{CLOCK_CALL[:-1]}, "id": "a1b2c3d4e"}}]', "", BOTH[1:]),
        ("granite", f"<|tool_call|>[{WEATHER_CALL}, {CLOCK_CALL}]", "", BOTH),
        ("phi4-mini", f"<|tool_call|>[{WEATHER_CALL},{CLOCK_CALL}]<|/tool_call|>", "", BOTH),
        ("xml", "So.\n\n" + tagged(XML_CALL, "<function=get_time>\n</function>"), "So.", BOTH),
        ("xml", tagged(CLOCK_CALL), "", BOTH[1:]),
        (
            "lfm2",
            pythonic(f"get_weather(city={json.dumps(CITY)}), get_time()") + "Hm",
            "Hm",
            [("get_weather", json.dumps({"city": CITY})), BOTH[1]],
        ),
        ("lfm2", pythonic(f"get_weather( city = {CITY!r}, )"), "", BOTH[:1]),
        (
            "gpt-oss",
            f"{THOUGHT}<|channel|>commentary to=functions.get_weather "
            f"<|constrain|>json<|message|>{ARGUMENTS}",
            "",
            BOTH[:1],
        ),
        ("gpt-oss", " to=functions.get_time<|channel|>commentary json<|message|>{}", "", BOTH[1:]),
    ],
)
def test_calls_are_taken_out_of_the_text(scripted, form, script, text, calls, bytewise):
    reply = scripted(FORMATS[form]).say(script, bytewise=bytewise, tools=TOOLS)
    assert (reply.text, reply.calls) == (text, calls)


@both_ways
@pytest.mark.parametrize(
    ("form", "script"),
    [
        ("hermes", "If a <tool is <b>, then \n"),
        ("hermes", tagged("get_time()")),
        ("hermes", tagged('{"name": "get_date", "arguments": {}}')),
        ("hermes", tagged('{"name": ["get_time"], "arguments": {}}')),
        ("hermes", tagged('{"name": "get_time", "arguments": [1]}')),
        ("hermes", tagged('{"name": "get_time", "arguments": {"a": NaN}}')),
        ("hermes", tagged('{"name": "get_weather", "city": "Paris"}')),
        ("hermes", tagged(WEATHER_CALL[:-1])),
        ("llama3", '{"name": "Ada", "age": 36} is her record'),
        ("llama3", f"You could write {LLAMA_CALL}"),
        ("llama3", "[1, 2]"),
        ("xml", tagged("<function=get_date>\n</function>")),
        ("xml", tagged("<function=get_time>\nnow\n</function>")),
        ("xml", tagged(XML_CALL.replace("</parameter>", ""))),
        ("lfm2", pythonic("get_weather('Paris')")),
        ("lfm2", pythonic("get_weather(city=open('a').read())")),
        ("lfm2", pythonic("get_weather(city='Paris'")),
    ],
)
def test_what_is_not_a_good_call_stays_text(scripted, form, script, bytewise):
    reply = scripted(FORMATS[form]).say(script, bytewise=bytewise, tools=TOOLS)
    assert (reply.text, reply.calls) == (script, [])


def test_a_call_cut_off_anywhere_comes_back_as_text(scripted):
    script = f"Wait.\n<tool_call>\n{CLOCK_CALL}"
    for length in range(1, len(script)):
        reply = scripted().say(script, bytewise=True, tools=TOOLS, max_new_tokens=length)
        assert (reply.text, reply.calls) == (script[:length], [])


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"tool_choice": "required"}, BOTH),
        ({"tool_choice": "required", "parallel_tool_calls": False}, BOTH[:1]),
        ({"parallel_tool_calls": False}, BOTH[:1]),
        ({"tool_choice": {"name": "get_weather"}}, BOTH[:1]),
    ],
)
def test_how_many_calls_a_turn_may_hold(scripted, options, calls):
    reply = scripted().say(tagged(WEATHER_CALL, CLOCK_CALL), tools=TOOLS, **options)
    assert (reply.text, reply.calls, reply.finished) == ("", calls, True)


@each_format
@pytest.mark.parametrize("choice", ["required", {"name": "get_weather"}], ids=str)
def test_any_model_makes_a_valid_call_when_one_is_required(scripted, form, choice):
    model, names = scripted(FORMATS[form]), set()
    spellings = enumerate(model.tokenizer.token_bytes)  # a random model never ends that channel
    no_thought = {token: -100 for token, text in spellings if b"analysis".startswith(text)}
    for noise in range(6):
        reply = model.babble(noise, tools=TOOLS, tool_choice=choice, logit_bias=no_thought)
        assert reply.finished and reply.calls and not reply.text
        for name, arguments in reply.calls:
            schema = WEATHER["function"]["parameters"] if name == "get_weather" else {"const": {}}
            jsonschema.validate(json.loads(arguments), schema)
            names.add(name)
    assert names == ({"get_weather", "get_time"} if choice == "required" else {"get_weather"})


@pytest.mark.parametrize(("form", "opener"), [("hermes", "So <tool_call>"), ("llama3", "{")])
def test_a_strict_tool_is_optional_but_constrained(scripted, form, opener):
    model, tools = scripted(FORMATS[form]), [{"name": "get_time", "strict": True}]
    assert model.say("No need.", tools=tools).text == "No need."
    assert model.say("<think><tool_call>?</think>No.", tools=tools).text == "No."
    assert model.say(opener + "nonsense", tools=tools, parallel_tool_calls=False).calls == BOTH[1:]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_loose_tool_beside_a_strict_one_need_not_be_enforceable(scripted, choice):
    def arguments_of(name):
        script = tagged(f'{{"name": "{name}", "arguments": {{"other": 1}}}}')
        options = {"tool_choice": choice, "parallel_tool_calls": False}
        return scripted().say(script, tools=[STRICT, LOOK_AHEAD, loose], **options).calls[0][1]

    loose = {"name": "get_date", "parameters": {"properties": {}}}
    assert (arguments_of("get_time"), arguments_of("set_pin")) == ("{}", '{"other": 1}')
    assert arguments_of("get_date") == ("{}" if choice == "required" else '{"other": 1}')


def test_a_set_among_the_arguments_has_no_repeats(scripted):
    tool = STRICT | {"parameters": {"properties": {"zones": {"uniqueItems": True}}}}
    script = tagged('{"name": "get_time", "arguments": {"zones": [1, 2, 1]}}')
    assert scripted().say(script, tools=[tool]).calls == [("get_time", '{"zones": [1, 2]}')]


def test_a_template_may_read_what_a_tool_has_left_out(scripted):
    reading = """{% for tool in tools or [] %}{{ tool.function.description + "." }}
    {%- for name, each in tool.function.parameters.properties.items() %}
    {{- name + each.description + each.type | default("") }}{% endfor %}{% endfor %}"""
    optional = {"name": "a", "parameters": {"properties": {"b": {"type": ["string", "null"]}}}}
    text = scripted(reading + HERMES).prompt_text(CHAT, tools=[CLOCK, optional])
    assert '"anyOf": [{"type": "string"}, {"type": "null"}]' in text


@pytest.mark.parametrize(
    ("form", "call"), [("hermes", tagged(WEATHER_CALL)), ("llama3", LLAMA_CALL)]
)
def test_with_a_schema_the_model_either_calls_or_answers_in_json(scripted, form, call):
    model, options = scripted(FORMATS[form]), {"tools": TOOLS, "json_schema": {"type": "object"}}
    assert model.say(call, **options).calls == BOTH[:1]
    answer = '{"name": "<tool_call>[]</tool_call>"}'
    assert model.say(answer, **options).text == answer


@each_format
def test_tools_reach_the_model_unless_the_choice_is_none(scripted, form):
    model = scripted(FORMATS[form])
    assert json.dumps(WEATHER["function"], ensure_ascii=False) in model.prompt_text(
        CHAT, tools=TOOLS
    )
    assert model.prompt_text(CHAT, tools=TOOLS, tool_choice="none") == model.prompt_text(CHAT)
    assert not model.say(tagged(CLOCK_CALL), tools=TOOLS, tool_choice="none").calls


def test_history_is_written_out_for_a_template_that_ignores_tools(scripted):
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in BOTH]
    chat = [
        {"role": "system", "content": "Be brief."},
        *CHAT,
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": "Rain"},
        {"role": "tool", "content": [{"type": "text", "text": "Noon"}]},
    ]
    model = scripted(SMOLLM2)
    text = model.prompt_text(chat, tools=TOOLS)
    assert text.startswith("<|im_start|>system\nBe brief.\n\nYou are an expert in composing")
    history = (
        f"assistant\n<tool_call>[{WEATHER_CALL}, {CLOCK_CALL}]</tool_call><|im_end|>\n"
        "<|im_start|>user\nThe function returned:\nRain\n\n"
        "The function returned:\nNoon\n\nUse this to answer my question in plain text.<|im_end|>"
    )
    assert history in text
    assert history in model.prompt_text(chat)
    assert chat[2]["tool_calls"] is calls


@pytest.mark.parametrize("unknown", ["", "{{ tools or '' }} <call:name>"], ids=["none", "unknown"])
def test_any_other_template_gets_one_format_that_is_always_enforced(scripted, unknown):
    model = scripted(unknown + FORMATS["generic"])
    text = model.prompt_text(CHAT, tools=TOOLS)
    assert text.count("get_weather") == 1 and "<tool_call>" in text and "an expert" not in text
    assert model.say("No need.", tools=TOOLS).text == "No need."
    wrong = tagged('{"name": "get_time", "arguments": {"zone": 1}}')
    assert model.say(wrong, tools=TOOLS, parallel_tool_calls=False).calls == BOTH[1:]


@pytest.mark.parametrize(
    ("form", "history"),
    [
        ("granite", f"<|tool_call|>[{WEATHER_CALL}]<|im_end|>\n<|im_start|>tool\nRain"),
        ("phi4-mini", f"[{WEATHER_CALL}]<|/tool_call|><|im_end|>\n<|im_start|>tool\nRain"),
        ("lfm2", pythonic(f"get_weather(city={ARGUMENTS[9:-1]})") + "<|im_end|>\n<|im_start|>tool"),
        ("generic", tagged(WEATHER_CALL) + "<|im_end|>\n<|im_start|>user\nThe function returned"),
        ("gpt-oss", "assistant<|channel|>Hm.\n"),
    ],
)
def test_earlier_calls_look_as_the_model_writes_them(scripted, form, history):
    call = {"function": {"name": "get_weather", "arguments": ARGUMENTS}}
    asked = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}
    chat = [*CHAT, asked, {"role": "tool", "content": "Rain"}]
    assert history in scripted(FORMATS[form]).prompt_text(chat, tools=TOOLS)


def test_mistrals_ids_have_nine_letters_and_digits(scripted):
    model = scripted(FORMATS["mistral"])
    writer = model.requests.prepare(CHAT, Options(tools=TOOLS)).writer
    for token in model.tokenizer.encode(f"[TOOL_CALLS] [{CLOCK_CALL}, {CLOCK_CALL}]"):
        writer.push(token, None)
    assert len({call.id for call in writer.tool_calls if re.fullmatch(r"[^\W_]{9}", call.id)}) == 2


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "42", "42"),
        ({"type": "string"}, '"a"\n\n</function>', '"a"\n\n</function>'),
        ({"type": "string", "pattern": "^[0-9]+$"}, "42", "42"),
        ({"type": ["string", "null"], "pattern": "^[0-9]+$"}, "42", "42"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "42", 42),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]}, "7", "7"),
        ({"type": "array"}, "['a', {'b': null}]", ["a", {"b": None}]),
    ],
    ids=str,
)
def test_a_bare_value_takes_its_type_from_the_schema(scripted, schema, written, value):
    parameters = {"properties": {"a": schema}, "$defs": {"text": {"type": "string"}}}
    script = tagged(f"<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>")
    reply = scripted(FORMATS["xml"]).say(script, tools=[{"name": "f", "parameters": parameters}])
    assert json.loads(reply.calls[0][1]) == {"a": value}


def test_a_strict_call_in_xml_is_written_as_the_model_would(scripted):
    tools = [WEATHER["function"] | {"strict": True}, {"name": "get_time"}]
    script = tagged(XML_CALL, "<function=get_time>\n<parameter=a>\n1\n</parameter>\n</function>")
    assert scripted(FORMATS["xml"]).say(script, tools=tools).calls == [
        BOTH[0],
        ("get_time", '{"a": 1}'),
    ]
    union = {"name": "f", "strict": True, "parameters": {"anyOf": [{}, {"required": ["a"]}]}}
    with pytest.raises(InvalidInput, match="'f' must be a plain list"):
        scripted(FORMATS["xml"]).prompt_text(CHAT, tools=[union])


@both_ways
@pytest.mark.parametrize(
    "options", [{}, {"tools": [STRICT]}, {"json_schema": {"const": [1]}}], ids=str
)
def test_channels_become_reasoning_and_text(scripted, options, bytewise):
    script = f"{THOUGHT}<|channel|>final<|message|>[1]"
    reply = scripted(FORMATS["gpt-oss"]).say(script, bytewise=bytewise, **options)
    assert (reply.reasoning, reply.text) == ("Hm.", "[1]")


def test_classes_are_schemas_and_functions_are_tools(scripted):
    @dataclass
    class Place:
        city: Literal["Paris", "Rome"]

    class Trip(BaseModel):
        to: Place
        days: int = Field(ge=1, le=7)

    def book(trip: Trip, window_seat: bool = False):
        """Books a trip."""

    Trip.model_validate_json(scripted().babble(0, json_schema=Trip).text, extra="forbid")
    Place(**json.loads(scripted().babble(1, json_schema=Place).text))
    assert '"name": "book", "description": "Books a trip."' in scripted().prompt_text(
        CHAT, tools=[book]
    )
    for form in ("hermes", "xml", "lfm2"):
        reply = scripted(FORMATS[form]).babble(2, tools=[book], tool_choice={"name": "book"})
        TypeAdapter(book).validate_json(reply.calls[0][1])
    with pytest.raises(InvalidInput, match="socket has no JSON schema"):
        Options(json_schema=socket.socket)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": ["get_time"]}, r"tools\[0\]"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\]"),
        ({"tools": [CLOCK, {"name": 'a"b'}]}, r"tools\[1\] needs a name"),
        ({"tools": [CLOCK, CLOCK]}, "Two tools"),
        ({"tools": [CLOCK] * 257}, "256"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}]}, "parameters"),
        ({"tools": TOOLS, "tool_choice": {"name": "get_date"}}, "get_date"),
        ({"tools": [CLOCK, {"name": "a", "strict": True, "parameters": {"if": {}}}]}, "'a'.*if"),
        ({"tools": [STRICT, LOOK_AHEAD | {"strict": True}]}, "'set_pin' at #/properties/pin"),
    ],
)
def test_bad_tools_are_refused(scripted, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        scripted().prompt_text(CHAT, **options)
