"""The parts with several requests at once, through our API, our server and each peer's batching."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random
from typing import Any

from llm_bench.bench import Bench
from llm_bench.lineup import DRAFTING, OURS, SERVER, STATIC, for_batches, is_ours
from llm_bench.overhead import serving
from llm_bench.process import Child, Worker
from llm_bench.prompts import opening, texts, user
from llm_bench.timing import Batch, Request

_PROMPT_TOKENS, _REPLY_TOKENS = (20, 500), (32, 256)
_SYSTEM_TOKENS = 400
_CLIENTS = 16
_LABELS = ["science", "history", "code", "writing", "travel", "other"]
_SCHEMA = {
    "type": "object",
    "properties": {"label": {"enum": _LABELS}},
    "required": ["label"],
    "additionalProperties": False,
}
_LONG_REPLIES, _SHORT_PROMPT = 3, 20


def batches(bench: Bench) -> None:
    """Unequal requests that all arrive together. The time is until the last has ended."""
    args, cases = bench.args, []
    for size in args.batch_sizes:
        for index in range(args.rounds):
            random = Random(f"{size} {index}")
            lengths = [random.randint(*_PROMPT_TOKENS) for _ in range(size)]
            prompts = [bench.prompts.of_length(n, size, index, at) for at, n in enumerate(lengths)]
            limits = [min(random.randint(*_REPLY_TOKENS), args.batch_tokens) for _ in prompts]
            cases.append((f"{size} at once", Batch(prompts, limits, at_once=size)))
    _compare(bench, "batches", cases)


def classify(bench: Bench) -> None:
    """Short questions under one long system prompt, each answered with a label in JSON."""
    prompts, cases = bench.prompts, []
    questions = texts("chat") + texts("follow_up") + texts("turns")
    # llama.cpp gets no schema, whose cost it is spared, and writes as many tokens as a label takes.
    limit = len(prompts.tokenizer.encode('{"label": "code"}', add_special_tokens=False))
    for index in range(bench.args.long_rounds):
        system = opening("classify", index)
        system["content"] += prompts.text_of(prompts.of_length(_SYSTEM_TOKENS, "classify", index))
        asked = (f"{n}. {questions[n % len(questions)]}" for n in range(bench.args.classifications))
        listed = [prompts.encode([system, user(question)]) for question in asked]
        batch = Batch(listed, [limit] * len(listed), _CLIENTS, _SCHEMA)
        cases.append((f"{len(listed)} with a schema", batch))
    _compare(bench, "classify", cases)


def short_beside_long(bench: Bench) -> None:
    case = f"beside {_LONG_REPLIES} long replies"
    with bench.attempt(OURS, case), Worker(bench.ours) as worker:
        for index in range(-1, 4 * bench.args.rounds):  # the first loads the model
            found = {}
            for others in (0, _LONG_REPLIES):
                prompt = bench.prompts.of_length(_SHORT_PROMPT, "short", index, others)
                reply = worker.generate(Request(prompt, 1, other_replies=others))
                found[others] = 1000 * reply["seconds"][0]
            if index >= 0:
                figures = {"first_token_ms": found[_LONG_REPLIES], "alone_ms": found[0]}
                ratio = found[_LONG_REPLIES] / found[0]
                bench.record("short-beside-long", case, OURS, figures | {"wait_ratio": ratio})


def _compare(bench: Bench, part: str, cases: list[tuple[str, Batch]]) -> None:
    most = max(batch.at_once for _, batch in cases)
    warm_up = Batch([bench.prompts.of_length(300, part, n) for n in range(most)], [4] * most, most)
    with ExitStack() as stack:
        engines: dict[str, Any] = {}
        for spec in bench.interleaved(without=(STATIC, *DRAFTING)):
            engines[spec.name] = stack.enter_context(Worker(for_batches(spec, most)))
        if any(map(is_ours, engines)):
            with bench.attempt(SERVER, part):
                engines[SERVER] = _Clients(*stack.enter_context(serving(bench.ours)))
        for turn, (case, batch) in enumerate([("", warm_up), *cases]):
            names = list(engines)
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                with bench.attempt(name, f"{part}, {case}"):
                    seconds, tokens = engines[name].generate_many(batch)
                    if case:
                        figures = {"seconds": seconds, "token_ms": 1000 * seconds / tokens}
                        bench.record(
                            part, case, name, figures | {"tokens_per_second": tokens / seconds}
                        )


class _Clients:
    def __init__(self, server: Child, client: Any) -> None:
        self._server, self._client = server, client

    def generate_many(self, batch: Batch) -> tuple[float, int]:
        def ask(prompt: list[int], limit: int) -> int:
            body: dict[str, Any] = {"prompt": prompt, "temperature": 0}
            if batch.schema:
                wanted = {"type": "json_schema", "json_schema": {"schema": batch.schema}}
                body |= {"response_format": wanted}
            else:
                body |= {"max_tokens": limit, "ignore_eos": True}
            response = self._client.post("/v1/completions", json=body).raise_for_status()
            return response.json()["usage"]["completion_tokens"]

        began = time.perf_counter()
        with ThreadPoolExecutor(batch.at_once) as pool:
            tokens = sum(pool.map(ask, batch.prompts, batch.new_tokens))
        seconds = time.perf_counter() - began
        self._server.settle()
        return seconds, tokens
