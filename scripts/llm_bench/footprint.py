"""The parts that need fresh processes: start-up, memory, and the longest gap in a reply."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from llm_bench.bench import Bench
from llm_bench.lineup import DRAFTING, GENAI, GENAI_CACHED, OURS, PLAIN, STATIC
from llm_bench.process import Spec, Worker
from llm_bench.prompts import opening, texts, user
from llm_bench.timing import Request
from pipeline.chat.conversation import Conversation

_USER_TOKENS = 300  # a turn, in the memory part
_SHORT_REPLY = 8
_MEMORY_READINGS = 5


def startup(bench: Bench) -> None:
    """From starting Python to the first token. The first run is with the IR alone on disk."""
    request = bench.first_request
    with _empty_folder(bench) as folder:
        specs = [
            _fresh(spec, folder, len(request.prompt) + request.new_tokens)
            for spec in bench.interleaved(without=(*DRAFTING, STATIC))
        ]
        if genai := bench.specs.get(GENAI):  # its cache can help or hurt, so it runs both ways
            cached = genai.with_options(CACHE_DIR=str(folder / GENAI_CACHED))
            specs.append(replace(cached, name=GENAI_CACHED))
        for case in ["first run", *["later runs"] * bench.args.rounds]:
            for spec in specs:
                with bench.attempt(spec.name, "start-up"), Worker(spec) as worker:
                    worker.call("generate", request)
                    seconds = time.perf_counter() - worker.started
                    bench.record("startup", case, spec.name, {"start_seconds": seconds})
                    worker.settle()  # it may still be writing its cache


def memory(bench: Bench) -> None:
    length = bench.args.memory_tokens
    for engine in bench.interleaved(without=(*DRAFTING, STATIC)):
        with bench.attempt(engine.name, "memory"), _empty_folder(bench) as folder:
            spec = _fresh(engine, folder, length)
            figures = _chat(bench, spec, length)
            if spec.module == "ours":  # that chat filled the disk cache
                figures = _chat(bench, spec, length) | {"first_run_peak_mb": figures["peak_mb"]}
            bench.record("memory", f"chat of {length} tokens", spec.name, figures)


def gap(bench: Bench) -> None:
    """The longest wait between two tokens, in the first reply that a user ever gets."""
    length = bench.args.gap_tokens
    request = replace(bench.first_request, new_tokens=length)
    with (
        bench.attempt(PLAIN, "gap"),
        _empty_folder(bench) as folder,
        Worker(bench.plain.with_options(cache_dir=str(folder))) as worker,
    ):
        seconds = worker.call("generate", request)["seconds"]
        # The model's context may end the reply early.
        bench.record("gap", f"reply of {len(seconds)} tokens", PLAIN, gap_figures(seconds))


def gap_figures(seconds: list[float]) -> dict[str, float]:
    gaps = seconds[1:]
    longest, median = max(gaps), statistics.median(gaps)
    return {
        "longest_gap_ms": 1000 * longest,
        "median_gap_ms": 1000 * median,
        "longest_after_token": gaps.index(longest) + 1,
        "gap_ratio": longest / median,
    }


def long_chat(bench: Bench) -> None:
    """Resident memory as a chat goes on, and drops its oldest turns as the chat command does."""
    args, prompts = bench.args, bench.prompts
    questions = islice(cycle(texts("turns") + texts("chat")), args.long_turns)
    chat = Conversation((opening("long chat"),))
    spec = bench.ours.with_options(max_context=args.long_context)
    with bench.attempt(OURS, "long chat"), Worker(spec) as worker:
        for turn, question in enumerate(questions, 1):
            chat = chat.with_texts(f"({turn}) {question}").fitted(
                lambda chat: len(prompts.encode(chat.messages)), args.long_context, _SHORT_REPLY
            )
            request = Request(prompts.encode(chat.messages), _SHORT_REPLY, continues=True)
            chat = chat.with_messages(prompts.answer(worker.call("generate", request)["token_ids"]))
            if (args.long_turns - turn) % max(args.long_turns // _MEMORY_READINGS, 1) == 0:
                bench.record("long-chat", f"turn {turn}", OURS, worker.call("memory"))


@contextmanager
def _empty_folder(bench: Bench) -> Iterator[Path]:
    """Removed at once, because a disk cache can be as large as the model."""
    with TemporaryDirectory(dir=bench.scratch) as folder:
        yield Path(folder)


def _fresh(spec: Spec, folder: Path, context: int) -> Spec:
    if spec.module == "ours":
        return spec.with_options(cache_dir=str(folder / spec.name.replace(":", "-")))
    if spec.module == "llama":  # it allocates its whole context at once
        return spec.with_options(context=context)
    return spec


def _chat(bench: Bench, spec: Spec, length: int) -> dict[str, float]:
    """A new process's memory after a chat of ``length`` tokens. The last turn is cut to fit."""
    prompts, chat = bench.prompts, [opening("memory")]
    new_tokens = min(bench.args.turn_tokens, length // 2)
    prompt: list[int] = []
    with Worker(spec) as worker:
        while len(prompt) < length - new_tokens:
            chat.append(user(prompts.text_of(prompts.of_length(_USER_TOKENS, len(chat)))))
            prompt = prompts.encode(chat)[: length - new_tokens]
            reply = worker.generate(Request(prompt, new_tokens, ignore_eos=True, continues=True))
            chat.append(prompts.answer(reply["token_ids"]))
        return worker.call("memory") | {"chat_tokens": len(prompt) + len(reply["token_ids"])}
