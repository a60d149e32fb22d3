"""The parts that set our API alone against the server, and against a busy thread beside it."""

import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from llm_bench.bench import Bench
from llm_bench.lineup import PLAIN
from llm_bench.process import Child, EngineFailed, Spec, Worker
from llm_bench.prompts import opening, texts, user
from llm_bench.timing import Request, speeds

_SERVER_OPTIONS = ("model", "device", "cache_dir")
_REPLY_TOKENS = 24
_PAIRS = 4  # a round
_HAS_TEXT = re.compile(r'"(content|text|delta)":"[^"]')
_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/api/chat")


def busy_thread(bench: Bench) -> None:
    """Each time that the engine lets go of the interpreter's lock, it must wait to get it back."""
    spec, new_tokens = bench.plain, min(_REPLY_TOKENS, bench.args.reply_tokens)
    with bench.attempt(PLAIN, "busy thread"), Worker(spec) as worker:
        for index in _pairs(bench):
            prompt, found = bench.prompts.of_length(32, "busy thread", index), {}
            for busy in (False, True) if index % 2 else (True, False):
                request = Request(prompt, new_tokens, ignore_eos=True, busy_thread=busy)
                found[busy] = speeds(worker.generate(request), spec.weight_bytes)
            if index >= 0:
                _record(bench, "busy-thread", "beside a busy thread", found[True], found[False])


@contextmanager
def serving(spec: Spec, *flags: str) -> Iterator[tuple[Child, Any]]:
    """Our server, once it answers, and an HTTP client for it."""
    import httpx

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--{key.replace('_', '-')}={spec.options[key]}" for key in _SERVER_OPTIONS]
    with (
        Child("server", "pipeline.serve", *options, *flags, f"--port={port}") as served,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        is_up = False
        while not is_up:
            if served.process.poll() is not None:
                raise served.failure()
            time.sleep(0.2)
            with suppress(httpx.ConnectError):
                is_up = client.get("/health").is_success
        yield served, client


def server(bench: Bench) -> None:
    """The same chats through the server and the API. Neither drafts, so both do the same work."""
    spec, questions = bench.plain, texts("chat")
    new_tokens = min(_REPLY_TOKENS, bench.args.reply_tokens)
    with (
        bench.attempt("server", "server"),
        Worker(spec) as api,
        serving(spec, "--no-speculate") as (served, client),
    ):
        for index in _pairs(bench):
            for path in _PATHS:
                messages = [
                    opening(f"server {path}", index),
                    user(questions[index % len(questions)]),
                ]
                reply = api.generate(Request(messages, new_tokens, continues=True))
                direct = speeds(reply, spec.weight_bytes)
                through = _streamed(
                    client, path, _body(path, messages, new_tokens, bench), len(reply["token_ids"])
                )
                served.settle()
                if index >= 0:
                    _record(bench, "server", f"through {path}", through, direct)


def _pairs(bench: Bench) -> range:
    """Pair -1 is not recorded: a first reply's loading would fall on one side of the ratio."""
    return range(-1, bench.args.rounds * _PAIRS)


def _record(
    bench: Bench, part: str, case: str, found: dict[str, float], alone: dict[str, float]
) -> None:
    if "token_ms" in found and "token_ms" in alone:
        keys, ratio = ("first_token_ms", "token_ms"), found["token_ms"] / alone["token_ms"]
        bench.record(part, "the API alone", PLAIN, {key: alone[key] for key in keys})
        added = {"token_ratio": ratio, "added_first_ms": found[keys[0]] - alone[keys[0]]}
        bench.record(part, case, PLAIN, {key: found[key] for key in keys} | added)


def _body(path: str, messages: list[Any], new_tokens: int, bench: Bench) -> dict[str, Any]:
    greedy = {"temperature": 0}
    match path:
        case "/api/chat":
            return {"messages": messages, "options": greedy | {"num_predict": new_tokens}}
        case "/v1/responses":
            return greedy | {"input": messages, "max_output_tokens": new_tokens}
        case "/v1/completions":
            return greedy | {"prompt": bench.prompts.encode(messages), "max_tokens": new_tokens}
    return greedy | {"messages": messages, "max_tokens": new_tokens}


def _streamed(client: Any, path: str, body: dict[str, Any], tokens: int) -> dict[str, float]:
    """The reply is the API's, which had so many ``tokens``."""
    began, arrivals = time.perf_counter(), list[float]()
    with client.stream("POST", path, json=body | {"model": "any", "stream": True}) as response:
        if response.is_error:
            raise EngineFailed(f"The server answered {response.status_code}: {response.read()}")
        for line in response.iter_lines():
            if arrivals or _HAS_TEXT.search(line):
                arrivals.append(time.perf_counter())
    if tokens < 2 or not arrivals:
        return {}
    return {
        "first_token_ms": 1000 * (arrivals[0] - began),
        "token_ms": 1000 * (arrivals[-1] - arrivals[0]) / (tokens - 1),
    }
