"""Ollama's API, through its own client."""

import json

import ollama
import pytest

from tests.serve.running import CHAT, PATIENCE
from tests.serve.test_responses import QUESTION, get_weather

SHORT = {"num_predict": 12}


def client_of(server):
    return ollama.Client(server.url, timeout=PATIENCE, trust_env=False)


def test_chat_and_generate_give_what_the_api_gives(server, llm):
    client, sampling = client_of(server), {"temperature": 1.5, "seed": 1, "top_k": 9}
    expected = llm.generate(CHAT, max_new_tokens=12, repetition_penalty=0.5, **sampling)
    options = SHORT | sampling | {"repeat_penalty": 0.5, "num_ctx": 2048, "mirostat": 0}
    whole = client.chat("any", CHAT, options=options)
    assert (whole.message.content, whole.done_reason) == (expected.text, "length")
    assert (whole.prompt_eval_count, whole.eval_count) == (expected.prompt_tokens, 12)
    assert 0 < whole.eval_duration < whole.total_duration
    *parts, last = client.chat("any", CHAT, options=options, stream=True)
    assert "".join(part.message.content for part in parts) == expected.text
    assert last.done and not any(part.done for part in parts)
    assert client.generate("any", QUESTION, options=options).response == expected.text
    raw = client.generate("any", QUESTION, raw=True, options=SHORT, stream=True)
    assert "".join(p.response for p in raw) == llm.generate(QUESTION, max_new_tokens=12).text


def test_format_think_and_logprobs(server, llm):
    client = client_of(server)
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    assert len(json.loads(client.chat("any", CHAT, format=schema).message.content)) == 2
    assert client.generate("any", "Hi", format="json", options=SHORT).response.startswith("{")
    expected = llm.generate(CHAT, max_new_tokens=12, template_args={"enable_thinking": True})
    for think in (True, "high"):
        assert (
            client.chat("any", CHAT, think=think, options=SHORT).message.thinking
            == expected.reasoning
        )
    scores = client.chat("any", CHAT, logprobs=True, top_logprobs=2, options=SHORT).logprobs
    assert [len(each.top_logprobs) for each in scores] == [2] * 12


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop(acting, stream):
    def messages_for(chat):
        answer = client_of(acting).chat("any", chat, tools=[get_weather], stream=stream)
        return [part.message for part in answer] if stream else [answer.message]

    (asked,) = (message for message in messages_for(CHAT) if message.tool_calls)
    function = asked.tool_calls[0].function
    told = {
        "role": "tool",
        "tool_name": function.name,
        "content": get_weather(**function.arguments),
    }
    assert "".join(m.content for m in messages_for([*CHAT, asked, told])) == "It is rain in Paris."


def test_the_model_is_described(server, llm):
    client = client_of(server)
    assert client.list().models[0].model == llm.name
    assert [(each.model, each.context_length) for each in client.ps().models] == [(llm.name, 32768)]
    shown = client.show(llm.name)
    assert shown.modelinfo["llama.context_length"] == 32768 and "tools" in shown.capabilities
    assert server.http.get("/api/version").json()["version"] and server.http.head("/").is_success
    assert client.generate("any").done_reason == "load"


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_is_its_message_alone(server, stream):
    with pytest.raises(
        ollama.ResponseError, match=r"^options\.mirostat is not supported"
    ) as caught:
        list(client_of(server).chat("any", CHAT, options={"mirostat": 2}, stream=stream))
    assert caught.value.status_code == 400
    with pytest.raises(ollama.ResponseError, match="images"):
        client_of(server).generate("any", "Hi", images=[b"picture"])


def test_a_stream_that_waits_stays_readable(configured):
    body = {"prompt": "The sea. " * 600, "options": {"num_predict": 1}}
    lines = [
        json.loads(line) for line in configured.http.post("/api/generate", json=body).iter_lines()
    ]
    assert len(lines) > 2 and lines[-1]["done"]
