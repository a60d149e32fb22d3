"""Harmless parameters pass. The rest get an error in OpenAI's shape."""

import json
import re
import subprocess
import sys
from functools import partial

import openai
import pytest

from pipeline.serve.failures import as_failure
from pipeline.serve.guards import MAX_BODY_BYTES
from tests.decoding.scripted import TOOLS
from tests.serve.running import CHAT, running, wait_for

JSON = {"Content-Type": "application/json"}
SECRET = "my-secret-diary"


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "gpt-4o", "user": "me", "n": 1, "store": False, "metadata": {"chat": "1"}},
        {"stop": None, "seed": None, "tools": None, "stream": None, "unheard_of": None},
        {"stop": [], "tools": [], "logit_bias": {}, "tool_choice": "auto", "logprobs": False},
        {"stop": "", "temperature": 0, "top_k": -1, "top_p": 1, "presence_penalty": 0},
        {"stream_options": {"include_usage": True, "include_obfuscation": False}},
        {"response_format": {"type": "text"}, "modalities": ["text"], "prompt_cache_key": "k"},
        {"reasoning_effort": "none", "prediction": {"type": "content", "content": "Hi"}},
        {"verbosity": "low", "prompt_cache_options": {"ttl": "30m"}, "enable_thinking": False},
        {"max_tokens": -1, "max_completion_tokens": 4, "repeat_penalty": 1},
        {"messages": [CHAT[0] | {"name": "me", "tool_calls": [], "images": []}]},
    ],
    ids=str,
)
def test_what_cannot_change_the_answer_is_accepted(server, fields):
    assert server.post(**fields).json()["choices"] == server.post().json()["choices"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 257}, "256"),
        ({"mirostat": 2}, "mirostat"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "logprobs"),
        ({"logit_bias": {"fox": 1}}, "logit_bias"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"stop": 5}, "stop"),
        ({"stop": ["x"] * 65}, "at most 64"),
        ({"messages": None}, "messages is required"),
        ({"messages": []}, "messages"),
        ({"messages": CHAT * 10_001}, "at most 10000"),
        (dict.fromkeys(map(str, range(256))), "At most 256"),
        ({"messages": [{"role": "narrator", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not text"),
        ({"messages": [CHAT[0] | {"images": ["AAAA"]}]}, "images"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "other"),
        ({"tool_choice": {"allowed_tools": {"mode": "auto", "tools": TOOLS}}}, "not among"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (schema_format({"contains": {}}), "contains"),
        (schema_format({"const": "x" * 200_000}), "200,000"),
        ({"chat_template_kwargs": {"messages": []}}, "messages"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, named):
    for stream in (False, True):
        error = error_of(server.post(stream=stream, **fields))
        assert named in error["message"]
        assert error["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    "fields",
    [{"suffix": "end"}, {"best_of": 2}, {"prompt": ["a"] * 200, "n": 2}],
    ids=str,
)
def test_completion_parameters_that_we_lack(server, fields):
    response = server.http.post("/v1/completions", json={"prompt": "a"} | fields)
    assert error_of(response)["param"] in fields


def test_a_prompt_past_the_context(server):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match=r"32768.*32,769") as caught:
            server.complete([5] * 32769, stream=stream)
        assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff\xfe\xfd",
        b"[" * 100_000,
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "\\ud83d": 1}',
        b'{"prompt": "a", "seed": 1%s}' % (b"0" * 5000),
    ],
    ids=lambda body: repr(body[:40]),
)
def test_malformed_bodies(server, body):
    error_of(server.http.post("/v1/completions", content=body, headers=JSON))


def test_a_body_in_a_windows_code_page_is_told_to_use_utf8(server):
    body = '{"prompt": "café"}'.encode("cp1252")
    error = error_of(server.http.post("/v1/completions", content=body, headers=JSON))
    assert error["code"] == "invalid_json" and "UTF-8" in error["message"]


@pytest.mark.parametrize("headers", [{}, {"Content-Type": "application/x-www-form-urlencoded"}])
def test_curl_needs_no_content_type(server, headers):
    post = partial(server.http.post, "/v1/completions", content='{"prompt": "a", "max_tokens": 1}')
    assert post(headers=headers).is_success
    error_of(post(headers=headers | {"Origin": "https://page.test"}), 403)


def test_half_an_emoji_from_a_javascript_client_is_answered(server):
    body = json.dumps({"messages": [{"role": "user", "content": "Hi \ud83d"}], "max_tokens": 1})
    assert server.http.post("/v1/chat/completions", content=body, headers=JSON).status_code == 200


def test_the_body_limit_holds_with_and_without_a_declared_length(server):
    fitting = b'{"prompt": "a", "max_tokens": 1}'.ljust(MAX_BODY_BYTES)
    assert server.http.post("/v1/completions", content=fitting, headers=JSON).status_code == 200
    for content in (fitting + b" ", iter([fitting, b" "])):
        response = server.http.post("/v1/completions", content=content, headers=JSON)
        assert error_of(response, 413)["code"] == "request_too_large"


def test_wrong_paths_and_methods(server):
    assert "/v1/chat/completions" in error_of(server.http.post("/chat/completions"), 404)["message"]
    error_of(server.http.get("/v1/completions"), 405)


def test_prompts_are_never_logged(server):
    lines = server.log.count("\n")
    messages = [{"role": "user", "content": SECRET}]
    assert server.post(messages=messages).is_success
    assert server.post(messages=messages, stream=True).is_success
    assert SECRET in error_of(server.post(tools=TOOLS, tool_choice={"name": SECRET}))["message"]
    server.http.get("/v1/models", params={"prompt": SECRET})
    server.http.get(f"/v1/{SECRET}")
    server.post(**{SECRET: 1})
    server.http.get("/v1/models", headers={"host": SECRET})
    wait_for(lambda: server.log.count("\n") >= lines + 6)
    assert SECRET not in server.log


def test_a_crash_is_logged_without_its_message(caplog):
    try:
        raise KeyError(SECRET)
    except KeyError as error:
        failure = as_failure(error)
    assert (failure.status_code, failure.body()["error"]["type"]) == (500, "server_error")
    assert "KeyError" in caplog.text and "test_refusals.py" in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(model, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # A short context ends the replies of requests that set no limit.
    with running(model, tmp_path, "--max-context=96") as server:
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis as s; s()"]
        command += ["run", f"{server.url}/openapi.json", "--seed=1", "--max-examples=8"]
        command += ["--phases=examples,coverage,fuzzing", "--generation-database=none"]
        command += ["--checks=not_a_server_error,status_code_conformance,content_type_conformance"]
        command += ["--suppress-health-check=all", "--request-timeout=120"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
        assert run.returncode == 0, run.stdout + run.stderr
        for path in ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/api/chat"):
            assert re.search(rf"{path}: \d+ tokens in", server.log)
