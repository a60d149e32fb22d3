"""The Responses API, through OpenAI's own client and the agent libraries that use it."""

import asyncio
import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, Field, TypeAdapter

from pipeline.serve.failures import Failure
from pipeline.serve.protocols import response_items
from tests.decoding.scripted import WEATHER
from tests.serve.running import CHAT

QUESTION = CHAT[0]["content"]
TOOLS = [{"type": "function", **WEATHER["function"]}]


def create(server, **fields):
    return server.client.responses.create(**{"model": "any", "input": QUESTION} | fields)


def get_weather(city: str) -> str:
    """The weather in a city."""
    return f"rain in {city}"


@pytest.fixture
def as_openai(acting, monkeypatch):
    """All that a user sets. Traces would go to OpenAI itself."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{acting.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_a_response_is_the_chats_reply(server, llm):
    options = {"temperature": 1.5, "top_p": 0.9}
    chat = [{"role": "system", "content": "Be brief."}, *CHAT]
    expected = llm.generate(chat, max_new_tokens=20, seed=1, logprobs=2, **options)
    options |= {"instructions": "Be brief.", "max_output_tokens": 20, "extra_body": {"seed": 1}}
    parts = [{"role": "user", "content": [{"type": "input_text", "text": QUESTION}]}]
    whole = create(server, input=parts, top_logprobs=2, **options)
    assert (whole.output_text, whole.status) == (expected.text, "incomplete")
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (expected.prompt_tokens, 20)
    assert whole.output[0].content[0].logprobs[0].logprob == expected.logprobs[0].chosen.logprob
    events = create(server, stream=True, **options)
    assert "".join(e.delta for e in events if e.type.endswith("text.delta")) == expected.text


def test_every_event_fits_the_published_types_and_their_order(acting):
    body = {"input": QUESTION, "tools": TOOLS}
    whole = Response.model_validate_json(acting.http.post("/v1/responses", json=body).content)
    assert [item.type for item in whole.output] == ["reasoning", "function_call"]
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens
    blocks = acting.http.post("/v1/responses", json=body | {"stream": True}).text.split("\n\n")
    named = [block.split("\ndata: ") for block in blocks if block.startswith("event: ")]
    events = [TypeAdapter(ResponseStreamEvent).validate_json(data) for _, data in named]
    assert [f"event: {event.type}" for event in events] == [name for name, _ in named]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [e.type.removeprefix("response.") for e in events if "_text.delta" not in e.type] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("reasoning_text.done", "content_part.done", "output_item.done", "output_item.added"),
        *("function_call_arguments.delta", "function_call_arguments.done", "output_item.done"),
        "completed",
    ]


def test_a_tool_loop_by_id_by_items_and_by_references(acting):
    with acting.client.responses.stream(model="any", input=QUESTION, tools=TOOLS) as stream:
        first = stream.get_final_response()
    thought, call = first.output
    assert thought.content[0].text == "I must look."
    output = get_weather(**json.loads(call.arguments))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    answers = [
        create(acting, tools=TOOLS, input=[result], previous_response_id=first.id),
        create(acting, tools=TOOLS, input=[*CHAT, *first.output, result]),
        create(acting, tools=TOOLS, input=[*CHAT, *references, result]),
    ]
    assert {answer.output_text for answer in answers} == {"It is rain in Paris."}
    assert len({answer.usage.input_tokens for answer in answers}) == 1
    assert answers[0].usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_a_schema(server):
    class Forecast(BaseModel):
        days: int = Field(ge=1, le=7)

    parsed = server.client.responses.parse(model="any", input=QUESTION, text_format=Forecast)
    assert isinstance(parsed.output_parsed, Forecast)


def test_only_stored_responses_are_known(server):
    kept, unkept = (create(server, max_output_tokens=2, store=store) for store in (True, False))
    assert server.client.responses.retrieve(kept.id) == kept
    server.client.responses.delete(kept.id)
    for response in (kept, unkept):
        with pytest.raises(openai.BadRequestError, match="not kept") as caught:
            create(server, previous_response_id=response.id)
        assert caught.value.code == "previous_response_not_found"


@pytest.mark.parametrize(("limit", "value"), [("MAX_RESPONSES", 3), ("MAX_CHARACTERS", 3500)])
def test_the_store_is_bounded_and_keeps_what_is_in_use(monkeypatch, limit, value):
    monkeypatch.setattr(response_items, limit, value)
    store = response_items.ResponseStore()
    for number in range(10):
        store.keep({"id": str(number), "output": []}, None, [{"content": "a" * 1000}])
        store.get("0")
    assert store.get("8") and store.get("9")
    with pytest.raises(Failure):
        store.get("7")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"type": "computer_call"}]}, "computer_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "Images"),
        ({"input": []}, "empty"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        create(server, **fields)


def test_pydantic_ai_completes_a_tool_loop(as_openai):
    from pydantic_ai import Agent

    async def run():
        async with Agent("openai:local", tools=[get_weather]) as agent:
            whole = await agent.run(QUESTION)
            async with agent.run_stream(QUESTION) as stream:
                return whole.output, await stream.get_output()

    assert asyncio.run(run()) == ("It is rain in Paris.",) * 2


def test_the_agents_sdk_completes_a_tool_loop(as_openai):
    from agents import Agent, Runner, function_tool

    async def run():
        agent = Agent(name="Forecaster", tools=[function_tool(get_weather)])
        whole, streamed = await Runner.run(agent, QUESTION), Runner.run_streamed(agent, QUESTION)
        async for _ in streamed.stream_events():
            pass
        return whole.final_output, streamed.final_output

    assert asyncio.run(run()) == ("It is rain in Paris.",) * 2
