"""The queue, disconnects and keep-alive comments."""

import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import islice, takewhile

import openai
import pytest

from tests.serve.running import CHAT, ENDLESS, wait_for


@contextmanager
def unread_request(server, body):
    """Sends a request, and disconnects at the end of the block."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        headers = dict(server.http.headers) | {"Content-Type": "application/json"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        yield


def test_a_disconnect_cancels_only_its_own_request(server, llm):
    with server.busy():
        other = server.chat(max_tokens=20, stream=True)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in other)
    assert text == llm.generate(CHAT, max_new_tokens=20).text


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_is_noticed(server, stream):
    before = server.log.count("499 disconnected")
    with unread_request(server, ENDLESS | {"stream": stream}):
        server.wait_for_requests(1)
    wait_for(lambda: server.log.count("499 disconnected") > before)
    assert server.chat(max_tokens=1).choices


def test_a_full_queue_gives_429_until_someone_leaves(configured):
    with configured.busy() as running:
        with unread_request(configured, ENDLESS), unread_request(configured, ENDLESS):
            configured.wait_for_requests(3)
            for stream in (False, True):
                with pytest.raises(openai.RateLimitError) as caught:
                    configured.chat(stream=stream)
                assert caught.value.response.headers["retry-after"] == "1"
        configured.wait_for_requests(1)
        assert configured.post(temperature=-1).status_code == 400
        assert configured.chat(max_tokens=2).choices[0].finish_reason == "length"
        assert next(line for line in running if line.startswith("data:"))


def test_choices_and_lists_of_prompts(server, llm):
    prompts, options = ["The fox", "What is the capital of France?"], {"temperature": 1}
    replies = [
        llm.generate(prompt, max_new_tokens=9, seed=seed, **options)
        for prompt in prompts
        for seed in (5, 6)
    ]
    whole = server.complete(prompts, n=2, seed=5, max_tokens=9, **options)
    assert [(c.index, c.text) for c in whole.choices] == list(enumerate(r.text for r in replies))
    assert whole.usage.prompt_tokens == replies[0].prompt_tokens + replies[2].prompt_tokens
    assert whole.usage.completion_tokens == sum(len(reply.token_ids) for reply in replies)

    chunks = [
        chunk.choices[0] for chunk in server.chat(n=3, seed=5, max_tokens=9, stream=True, **options)
    ]
    for index in range(3):
        own = [chunk for chunk in chunks if chunk.index == index]
        text = "".join(chunk.delta.content or "" for chunk in own)
        assert text == llm.generate(CHAT, max_new_tokens=9, seed=5 + index, **options).text
        assert (own[0].delta.role, bool(own[-1].finish_reason)) == ("assistant", True)


def test_a_long_prefill_is_kept_alive(configured):
    configured.wait_for_requests(0)
    body = {"messages": [{"role": "user", "content": "~" * 3000}], "max_tokens": 1}
    with configured.streaming(body) as response:
        lines = list(filter(None, response.iter_lines()))
    assert list(takewhile(": keep-alive".__eq__, lines[1:]))  # the first names the role
    assert lines[-1] == "data: [DONE]"


@pytest.mark.slow
def test_200_requests_from_16_clients_with_random_disconnects(server, llm):
    def case(number):
        rng = random.Random(number)
        story = f"Story {rng.randrange(5)}: the fox jumps over the dog. " * rng.randint(1, 8)
        messages = [{"role": "user", "content": f"{story}Question {number}?"}]
        options = {"temperature": rng.choice([0, 1]), "seed": number}
        way = rng.choice(["whole", "whole", "stream", "stream", "leave early", "leave unread"])
        return messages, options, rng.randint(1, 30), way

    def send(number):
        messages, options, limit, way = case(number)
        if way == "whole":
            return server.chat(messages, max_tokens=limit, **options).choices[0].message.content
        if way == "stream":
            chunks = server.chat(messages, max_tokens=limit, stream=True, **options)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        body = ENDLESS | options | {"messages": messages}
        if way == "leave early":
            with server.streaming(body) as response:
                next(islice(response.iter_lines(), limit, None))
        else:
            with unread_request(server, body | {"stream": limit % 2 == 0}):
                server.http.get("/health")
        return None

    with ThreadPoolExecutor(16) as clients:
        replies = list(clients.map(send, range(200)))
    server.wait_for_requests(0)

    completed = {number: text for number, text in enumerate(replies) if text is not None}
    assert 100 < len(completed) < 170
    for number, text in completed.items():
        messages, options, limit, _ = case(number)
        llm.reset()
        assert text == llm.generate(messages, max_new_tokens=limit, **options).text
