"""The parts that measure what Python adds: around the compiled models, and in the server."""

import json
import socket
import statistics
import time
from contextlib import suppress
from typing import Any

import numpy as np

from llm_bench.bench import Bench
from llm_bench.lineup import OURS
from llm_bench.process import Child, EngineFailed, Worker
from llm_bench.prompts import opening, texts, user
from llm_bench.timing import SAMPLED, Request, decode_steps, speeds, tokens_of
from pipeline.decoding.options import Options
from pipeline.decoding.sampling import Sampler

LARGE_VOCABULARY = 150_000
LARGE = f"{LARGE_VOCABULARY:,} words (estimate)"
_SERVER_OPTIONS = ("model", "device", "cache_dir")
_SERVER_TOKENS = 24
_SERVER_PAIRS = 4  # a round


def host(bench: Bench) -> None:
    """The share of a decode step that is spent outside the compiled models.

    The estimate for a large vocabulary adds what the sampler takes longer on synthetic logits of
    that size. It keeps the model's time as it is, though a larger head would lengthen it.
    """
    questions = texts("chat")
    for index in range(bench.args.rounds):
        prompt = bench.prompts.encode([opening("host"), user(questions[index % len(questions)])])
        for sampling, seed in (("greedy", None), ("sampled", index)):
            with bench.attempt(OURS, "host"):
                request = Request(prompt, bench.args.turn_tokens, seed, ignore_eos=True)
                steps = decode_steps(bench.worker(bench.ours).generate(request))
                inside = sum(step["model_seconds"] for step in steps)
                outside = sum(step["seconds"] for step in steps) - inside
                own = _pick_seconds(bench.prompts.tokenizer.size, seed)
                extra = max(_pick_seconds(LARGE_VOCABULARY, seed) - own, 0) * len(tokens_of(steps))
                cases = {sampling: outside, f"{sampling}, {LARGE}": outside + extra}
                for case, seconds in cases.items() if steps else ():
                    figures = {
                        "host_percent": 100 * seconds / (seconds + inside),
                        "host_ms": 1000 * seconds / len(steps),
                    }
                    bench.record("host", case, OURS, figures)


def _pick_seconds(vocabulary: int, seed: int | None) -> float:
    options = Options(temperature=0) if seed is None else Options(**SAMPLED, seed=seed)
    sampler = Sampler(options, {}, [], vocabulary, ())
    random, seconds = np.random.default_rng(0), []
    for _ in range(30):
        logits = random.gumbel(0, 1.5, vocabulary).astype(np.float32)  # a long upper tail
        began = time.perf_counter()
        sampler.pick(logits)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def server(bench: Bench) -> None:
    """The same chats through the server and the API. Neither drafts, so both do the same work."""
    import httpx

    spec, questions = bench.plain, texts("chat")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"--{key.replace('_', '-')}={spec.options[key]}" for key in _SERVER_OPTIONS]
    new_tokens = min(_SERVER_TOKENS, bench.args.reply_tokens)
    with (
        bench.attempt("server", "server"),
        Worker(spec) as api,
        Child("server", "pipeline.serve", *flags, "--no-speculate", f"--port={port}") as served,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        name = None
        while name is None:
            if served.process.poll() is not None:
                raise served.failure()
            time.sleep(0.2)
            with suppress(httpx.ConnectError):
                name = client.get("/v1/models").json()["data"][0]["id"]
        for index in range(-1, bench.args.rounds * _SERVER_PAIRS):  # the first pair warms up
            messages = [opening("server", index), user(questions[index % len(questions)])]
            steps = api.generate(Request(messages, new_tokens, continues=True))
            direct = speeds(steps, spec.weight_bytes, 2)
            body = {"model": name, "messages": messages, "max_tokens": new_tokens}
            through = _streamed(client, body)
            served.settle()
            if index >= 0 and "token_ms" in direct and through:
                added = {
                    "added_first_token_ms": through["first_token_ms"] - direct["first_token_ms"],
                    "added_token_percent": 100 * (through["token_ms"] / direct["token_ms"] - 1),
                }
                bench.record("server", "streamed", "api", {key: direct[key] for key in through})
                bench.record("server", "streamed", "server", through | added)


def _streamed(client: Any, body: dict[str, Any]) -> dict[str, float]:
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    began, arrivals, tokens = time.perf_counter(), [], 0
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        if response.is_error:
            raise EngineFailed(f"The server answered {response.status_code}: {response.read()}")
        for line in response.iter_lines():
            if line.startswith("data: {"):
                now, chunk = time.perf_counter(), json.loads(line.removeprefix("data: "))
                for choice in chunk["choices"]:
                    if choice["delta"].get("content") or choice.get("finish_reason"):
                        arrivals.append(now)
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    if tokens < 2:
        return {}
    return {
        "first_token_ms": 1000 * (arrivals[0] - began),
        "token_ms": 1000 * (arrivals[-1] - arrivals[0]) / (tokens - 1),
    }
