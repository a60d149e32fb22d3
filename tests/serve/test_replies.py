"""What the ``openai`` client gets equals what the Python API gives."""

import json

import jsonschema
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel, Field

from tests.decoding.scripted import TOOLS, WEATHER
from tests.serve.running import CHAT

NAMED = {"type": "function", "function": {"name": "get_weather"}}


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5, "seed": 1},
        {"temperature": 1.5, "seed": 2, "top_p": 0.5},
        {"temperature": 1.5, "seed": 2, "top_k": 3},
        {"temperature": 1.5, "seed": 2, "min_p": 0.3},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.2},
        {"logit_bias": {70: 100}},
    ],
    ids=str,
)
def test_each_option_reaches_the_model(server, llm, options):
    expected = llm.generate(CHAT, max_new_tokens=30, **options)
    assert expected.text != llm.generate(CHAT, max_new_tokens=30).text
    whole = server.chat(max_tokens=30, extra_body=options)
    assert whole.choices[0].message.content == expected.text
    assert whole.choices[0].finish_reason == expected.finish_reason
    assert whole.usage.completion_tokens == len(expected.token_ids)
    assert text_of(server.chat(max_tokens=30, extra_body=options, stream=True)) == expected.text


def test_replies_fit_the_clients_own_types(server):
    ChatCompletion.model_validate(server.post(logprobs=True, top_logprobs=2).json(), strict=True)
    body = {"prompt": "Hello", "max_tokens": 3, "logprobs": 1}
    Completion.model_validate(server.http.post("/v1/completions", json=body).json(), strict=True)

    response = server.post(stream=True, stream_options={"include_usage": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done = [line[6:] for line in response.text.split("\n\n") if line.startswith("data: ")]
    *chunks, usage = map(ChatCompletionChunk.model_validate_json, events)
    assert done == "[DONE]"
    assert len({chunk.id for chunk in [*chunks, usage]}) == 1
    assert [bool(chunk.choices[0].delta.role) for chunk in chunks[:2]] == [True, False]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert (usage.choices, usage.usage.completion_tokens) == ([], 4)
    assert usage.usage.total_tokens == usage.usage.prompt_tokens + 4


def test_both_spellings_of_the_limit_and_no_hidden_cap(server, llm):
    for name in ("max_tokens", "max_completion_tokens"):
        assert server.chat(**{name: 5}).usage.completion_tokens == 5
    assert server.chat(max_tokens=3, max_completion_tokens=5).usage.completion_tokens == 3

    # A string of this length needs more tokens than any customary default allows.
    long = {"name": "long", "schema": {"const": "~" * 1100}}
    options = {"response_format": {"type": "json_schema", "json_schema": long}}
    for reply in (server.chat(**options), server.complete("Hello", extra_body=options)):
        assert reply.choices[0].finish_reason == "stop"
        assert reply.usage.completion_tokens > 1100


def test_an_end_token_and_a_stop_string_finish_with_stop(server, llm):
    ended = server.chat(logit_bias={"2": 100}).choices[0]
    assert (ended.message.content, ended.finish_reason) == ("", "stop")
    text = llm.generate(CHAT, max_new_tokens=30).text
    stop = text[12:17]
    choice = server.chat(stop=stop).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text[: text.index(stop)], "stop")
    assert text_of(server.chat(stop=["never", stop], stream=True)) == choice.message.content


def test_parts_and_the_developer_role(server, llm):
    parts = [{"type": "text", "text": "Hello,"}, {"type": "text", "text": "世界"}]
    sent = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    meant = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello,\n世界"},
    ]
    reply, expected = server.chat(sent, max_tokens=9), llm.generate(meant, max_new_tokens=9)
    assert reply.choices[0].message.content == expected.text
    assert reply.usage.prompt_tokens == expected.prompt_tokens


def test_chat_logprobs(server, llm):
    expected = llm.generate(CHAT, max_new_tokens=12, logprobs=3).logprobs
    options = {"max_tokens": 12, "logprobs": True, "top_logprobs": 3}
    entries = server.chat(**options).choices[0].logprobs.content
    assert [(bytes(entry.bytes), entry.logprob, len(entry.top_logprobs)) for entry in entries] == [
        (entry.chosen.token_bytes, entry.chosen.logprob, 3) for entry in expected
    ]
    streamed = [chunk.choices[0].logprobs for chunk in server.chat(stream=True, **options)]
    assert [entry for part in streamed if part for entry in part.content] == entries
    assert server.chat(max_tokens=1).choices[0].logprobs is None


def test_completions_take_text_or_ids_alone_or_in_a_list(server, llm):
    text, ids = "The quick brown", llm.encode("The quick brown")
    expected = llm.generate(text, max_new_tokens=20).text
    for prompt in (text, [text], ids, [ids]):
        assert server.complete(prompt, max_tokens=20).choices[0].text == expected
    chunks = server.complete(text, max_tokens=20, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_completion_logprobs_point_into_the_text(server):
    form = {"type": "json_schema", "json_schema": {"schema": {"const": "the é fox runs"}}}
    options = {"logprobs": 2, "extra_body": {"response_format": form}}
    choice = server.complete("Hello", **options).choices[0]
    scores = choice.logprobs
    assert choice.text == '"the é fox runs"'
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert token.startswith("\\x") or choice.text.startswith(token, offset)
    listed = [top[token] for token, top in zip(scores.tokens, scores.top_logprobs, strict=True)]
    assert listed == scores.token_logprobs
    parts = [
        chunk.choices[0].logprobs for chunk in server.complete("Hello", stream=True, **options)
    ]
    assert [at for part in parts if part for at in part.text_offset] == scores.text_offset


def test_echo_gives_the_prompt_with_its_logprobs(server, llm):
    text = "The quick é fox"
    expected = llm.generate(text, max_new_tokens=2, logprobs=1, prompt_logprobs=1)
    numbers = [None, *(e.chosen.logprob for e in expected.prompt_logprobs + expected.logprobs)]
    for prompt in (text, llm.encode(text)):
        choice = server.complete(prompt, echo=True, logprobs=1, max_tokens=2).choices[0]
        assert (choice.text, choice.logprobs.token_logprobs) == (text + expected.text, numbers)
    scores = choice.logprobs
    for token, offset in list(zip(scores.tokens, scores.text_offset, strict=True))[:-2]:
        assert "\\x" in token or text.startswith(token, offset)
    parts = [
        c.choices[0]
        for c in server.complete(text, echo=True, logprobs=1, max_tokens=2, stream=True)
    ]
    assert "".join(part.text for part in parts) == choice.text
    assert [n for part in parts if part.logprobs for n in part.logprobs.token_logprobs] == numbers
    only = server.complete(text, echo=True, max_tokens=0)
    assert (only.choices[0].text, only.usage.completion_tokens) == (text, 0)


def test_what_other_servers_take(server, llm):
    def text(messages=CHAT, **fields):
        return server.chat(messages, max_tokens=9, extra_body=fields).choices[0].message.content

    assert text(repeat_penalty=0.2) == text(repetition_penalty=0.2) != text()
    for level in ("minimal", "low", "medium", "high", "xhigh", "max"):
        assert text(reasoning_effort=level) == text(enable_thinking=True) != text()
    begun = [*CHAT, {"role": "assistant", "content": "The weather"}]
    expected = llm.generate(llm.encode(CHAT) + llm.encode("The weather"), max_new_tokens=9).text
    assert text(begun, continue_final_message=True, add_generation_prompt=False) == expected


def test_thinking_goes_to_reasoning_content(server, llm):
    flag = {"enable_thinking": True}
    expected = llm.generate(CHAT, max_new_tokens=10, template_args=flag)
    options = {"max_tokens": 10, "extra_body": {"chat_template_kwargs": flag}}
    message = server.chat(**options).choices[0].message
    assert expected.reasoning
    assert (message.reasoning_content, message.content) == (expected.reasoning, expected.text)
    deltas = [chunk.choices[0].delta for chunk in server.chat(stream=True, **options)]
    assert "".join(getattr(d, "reasoning_content", "") for d in deltas) == expected.reasoning


def test_structured_output(server):
    class Forecast(BaseModel):
        city: str = Field(max_length=10)
        days: int = Field(ge=1, le=7)

    reply = server.client.chat.completions.parse(model="", messages=CHAT, response_format=Forecast)
    assert isinstance(reply.choices[0].message.parsed, Forecast)
    free = server.chat(response_format={"type": "json_object"}, max_tokens=2)
    assert free.choices[0].message.content.startswith("{")


def test_a_tool_round_trip(server, llm):
    first = server.chat(tools=TOOLS, tool_choice=NAMED)
    choice = first.choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "get_weather"
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])

    def answer_to(result):
        told = {"role": "tool", "tool_call_id": call.id, "content": result}
        sent = [*CHAT, choice.message.model_dump(), told]  # with all of the client's nulls
        return sent, server.chat(sent, tools=TOOLS, max_tokens=12)

    sent, answer = answer_to("Rain")
    expected = llm.generate(sent, tools=TOOLS, max_new_tokens=12)
    assert answer.choices[0].message.content == expected.text
    assert answer.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert answer_to("Sun and wind")[1].choices[0].message.content != expected.text


def test_a_streamed_call_equals_the_unstreamed_one(server):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    (whole,) = server.chat(**options).choices[0].message.tool_calls
    with server.client.chat.completions.stream(model="any", messages=CHAT, **options) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert call.id and (call.type, choice.finish_reason) == ("function", "tool_calls")
    assert call.function.name == whole.function.name
    assert json.loads(call.function.arguments) == json.loads(whole.function.arguments)


def test_the_other_tool_choices(server):
    plain = server.chat(max_tokens=5).choices
    assert server.chat(max_tokens=5, tools=TOOLS, tool_choice="none").choices == plain
    for tool in TOOLS:
        allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool]}}
        reply = server.chat(tools=TOOLS, tool_choice=allowed, parallel_tool_calls=False)
        assert reply.choices[0].message.tool_calls[0].function.name == tool["function"]["name"]
    cut = server.chat(tools=TOOLS, tool_choice=NAMED, max_tokens=3).choices[0]
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)


def test_a_side_request_does_not_cost_the_long_chat_its_cache(server, configured):
    def second_turn(server):
        chat = [{"role": "user", "content": "A long story about the sea. " * 30}]
        first = server.chat(chat, max_tokens=5)
        for topic in ("title", "tags", "summary"):
            server.chat([{"role": "system", "content": f"{topic}, please. " * 5}], max_tokens=5)
        chat += [first.choices[0].message, {"role": "user", "content": "And then?"}]
        second = server.chat(chat, max_tokens=10)
        kept = second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
        return second.choices, kept

    warm, kept = second_turn(server)
    assert kept
    assert second_turn(configured) == (warm, False)  # it has no spare cache


def test_the_model_is_listed_under_its_true_name(server, llm):
    assert next(iter(server.client.models.list())).id == llm.name
    assert server.client.models.retrieve("some/name").id == llm.name
    assert server.chat(max_tokens=1).model == llm.name
