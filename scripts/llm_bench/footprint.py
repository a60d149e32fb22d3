"""The parts that need fresh processes: start-up, memory, and the pause at a new window."""

import statistics
import time
from dataclasses import replace
from itertools import cycle, islice

from llm_bench.bench import Bench
from llm_bench.lineup import DECODE_VARIANTS, GENAI, GENAI_CACHED, OURS, STATIC
from llm_bench.process import Spec, Worker
from llm_bench.prompts import opening, texts, user
from llm_bench.timing import Request, tokens_of
from pipeline.chat.conversation import Conversation

CHAT_TOKENS = 500
MEMORY_CASE = f"chat of up to {CHAT_TOKENS} tokens"
_EDGE = 40  # tokens before a window's end at which the reply starts, and after it at which it ends
_SHORT_REPLY = 8
_MEMORY_READINGS = 5


def startup(bench: Bench) -> None:
    """From starting Python to the first token. Cold is with the IR alone on disk."""
    specs = bench.interleaved(without=(*DECODE_VARIANTS, STATIC))
    specs = [_with_own_cache(bench, spec) if spec.module == "ours" else spec for spec in specs]
    if genai := bench.specs.get(GENAI):
        cached = genai.with_options(CACHE_DIR=str(bench.scratch / "genai"))
        specs.append(replace(cached, name=GENAI_CACHED))
    request = Request(bench.prompts.of_length(32, "start-up"), 1, ignore_eos=True)
    for case in ["cold", *["warm"] * bench.args.rounds]:
        for spec in specs:
            with bench.attempt(spec.name, "start-up"), Worker(spec) as worker:
                worker.call("reply", request)
                seconds = time.perf_counter() - worker.started
                bench.record("startup", case, spec.name, {"start_seconds": seconds})
                worker.settle()  # it may still be writing its cache


def memory(bench: Bench) -> None:
    for spec in bench.interleaved(without=(*DECODE_VARIANTS, STATIC)):
        if spec.module == "llama":  # it allocates its whole context at once
            spec = spec.with_options(context=CHAT_TOKENS)
        with bench.attempt(spec.name, "memory"):
            figures, compiled = _short_chat(bench, spec)
            if compiled:  # the disk cache was not warm
                figures, _ = _short_chat(bench, spec)
            bench.record("memory", MEMORY_CASE, spec.name, figures)


def window(bench: Bench) -> None:
    """How long a reply stalls, in all, as it outgrows a window."""
    prompt = bench.prompts.of_length(bench.args.window - _EDGE, "window")
    for case in ("compiled for the first time", "loaded from disk"):
        with bench.attempt(OURS, "window"), Worker(_with_own_cache(bench, bench.ours)) as worker:
            steps = worker.generate(Request(prompt, 2 * _EDGE, ignore_eos=True, continues=True))[1:]
            usual = statistics.median(step["seconds"] for step in steps)
            longest = max(steps, key=lambda step: step["seconds"])
            stalls = [step for step in steps if step["load_seconds"]] or [longest]
            pause = sum(step["seconds"] - usual for step in stalls)
            bench.record("window", case, OURS, {"pause_seconds": pause, "pauses": len(stalls)})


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
            chat = chat.with_messages(prompts.answer(tokens_of(worker.call("generate", request))))
            if (args.long_turns - turn) % max(args.long_turns // _MEMORY_READINGS, 1) == 0:
                bench.record("long-chat", f"turn {turn}", OURS, worker.call("memory"))


def _with_own_cache(bench: Bench, spec: Spec) -> Spec:
    return spec.with_options(cache_dir=str(bench.scratch / spec.name.replace(":", "-")))


def _short_chat(bench: Bench, spec: Spec) -> tuple[dict[str, float], bool]:
    """The process's memory after it, and whether the engine had to compile anything."""
    chat, length = [opening("memory")], 0
    with Worker(spec) as worker:
        for question in cycle(texts("turns")):
            chat.append(user(question))
            prompt = bench.prompts.encode(chat)
            if (room := min(CHAT_TOKENS - len(prompt), bench.args.turn_tokens)) < 1:
                break
            reply = tokens_of(worker.generate(Request(prompt, room, continues=True)))
            chat.append(bench.prompts.answer(reply))
            length = len(prompt) + len(reply)
        compiled = spec.module == "ours" and worker.call("has_compiled")
        return worker.call("memory") | {"chat_tokens": length}, compiled
