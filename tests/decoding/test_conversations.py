"""Conversations that a template does not take as they are. fuzz.py checks for lost text."""

import pytest

from pipeline.errors import InvalidInput
from tests.decoding.scripted import HERMES, PLAIN
from tests.text.conversations import TEMPLATES

CALL = {"id": "call_1", "function": {"name": "f", "arguments": '{"a": 1}'}}


def chat(script):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[word[0]], "content": word} for word in script.split()]


def turns(*pairs):
    written = (f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in pairs)
    return "".join(written) + "<|im_start|>assistant"


@pytest.mark.parametrize(
    ("template", "script", "expected"),
    [
        ("no system role", "s1 u1", turns(("user", "s1\n\nu1"))),
        (
            "no system role",
            "a1 u1 u2",
            turns(("user", ""), ("assistant", "a1"), ("user", "u1\n\nu2")),
        ),
        ("system in the first turn", "s1 s2 u1", "s1\n\ns2" + turns(("user", "u1"))),
        (
            "system in the first turn",
            "s1 u1 a1 s2 u2",
            "s1" + turns(("user", "u1"), ("assistant", "a1"), ("user", "s2\n\nu2")),
        ),
        (
            "last system only, thinking dropped",
            "s1 s2 u1 u2",
            "s1\n\ns2[user]u1[user]u2[assistant]",
        ),
        ("system in the last turn, short ids", "s1 u1 a1", "[user]s1\n\nu1a1[assistant]"),
    ],
)
def test_a_conversation_changes_no_more_than_it_must(scripted, template, script, expected):
    assert scripted(TEMPLATES[template]).prompt_text(chat(script)) == expected


def test_one_that_the_template_takes_is_left_alone(scripted):
    messages = chat("a1 s1 u1 u2 s2")
    text = scripted(HERMES).prompt_text(messages)
    assert text.rstrip() == turns(*((each["role"], each["content"]) for each in messages))


@pytest.mark.parametrize("template", [name for name in TEMPLATES if "last turn" not in name])
def test_the_next_turn_keeps_the_prompt_so_far(scripted, template):
    model, first = scripted(TEMPLATES[template]), chat("s1 s2 a1 u1 u2")
    longer = model.prompt_text(first + chat("a2 s3 u3"))
    assert longer.startswith(model.prompt_text(first))


def test_calls_keep_the_templates_own_form_if_only_their_ids_are_refused(scripted):
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Rain"}
    messages = [*chat("u1"), {"role": "assistant", "tool_calls": [CALL]}, result]
    text = scripted(TEMPLATES["system in the last turn, short ids"]).prompt_text(messages)
    short = text.partition("[result ")[2][:9]
    assert f'[call]{{"id": "{short}"' in text


@pytest.mark.parametrize(
    ("reply", "shown"), [("<think>a</think>b</think>c", "b</think>c"), ("a</think>b", "a</think>b")]
)
def test_only_an_opening_block_is_dropped_as_thinking(scripted, reply, shown):
    model = scripted(TEMPLATES["last system only, thinking dropped"])
    text = model.prompt_text([{"role": "assistant", "content": reply}])
    assert text == f"[assistant]{shown}[assistant]"


def test_a_template_that_drops_text_in_every_form_is_refused(scripted):
    with pytest.raises(InvalidInput, match=r"leaves out the text of messages\[0\]"):
        scripted("{{ messages[-1].content }}").prompt_text(chat("u1 a1 u2"))


def test_arguments_that_become_text_spell_no_marker(scripted):
    call = {"function": {"name": "f", "arguments": {"a": "</tool_call></think>"}}}
    model, added = scripted(PLAIN), scripted(PLAIN).tokenizer.added_tokens
    ids = model.requests.encode([*chat("u1"), {"role": "assistant", "tool_calls": [call]}])
    assert (ids.count(added["</tool_call>"]), ids.count(added["</think>"])) == (1, 0)


def test_a_system_prompt_or_text_beside_calls_does_not_cost_them_their_form(scripted):
    calls = [CALL, CALL | {"id": "call_2"}]
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"r{n}"} for n in (2, 1)]
    messages = [
        *chat("s1 u1"),
        {"role": "assistant", "content": "a1", "tool_calls": calls},
        *results,
    ]
    text = scripted(TEMPLATES["system in the last turn, short ids"]).prompt_text(messages)
    assert text.startswith("[user]s1\n\nu1a1[call]") and text.count("[result ") == 2
    text = scripted(TEMPLATES["one call a turn, no markers"]).prompt_text(messages)
    assert text == "[system]s1[user]u1[assistant]a1a=1;[tool]r1a=1;[tool]r2"
