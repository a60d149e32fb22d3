"""Requests share steps, and each gets the reply that it would get alone."""

import asyncio
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

import numpy as np
import pytest

from pipeline import Cancelled, ContextOverflow, InvalidInput, NumericalError, PipelineError
from pipeline.device.call_out import CallOutExecutor
from pipeline.device.kv_cache import KVCache
from pipeline.device.memory import Memory
from tests.engine.helpers import (
    CONTEXT,
    FIRST_WINDOW,
    GREEDY,
    SAMPLED,
    cold,
    engine_of,
    load,
    outcome,
    random_ids,
    shapes_of,
)
from tests.engine.invariance import REPETITIVE
from tests.engine.test_misuse import POISON, poisoning
from tests.engine.variants import edited

SHORT = SAMPLED | {"max_new_tokens": 12}
PROMPTS = [random_ids(5 + 23 * index, seed=index) for index in range(12)]
SCHEMA = {
    "properties": {"city": {"enum": ["Paris", "the sea"]}, "days": {"type": "boolean"}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "type": "object",
}
STYLES = [
    GREEDY,
    SAMPLED,
    SAMPLED | REPETITIVE,
    SAMPLED | {"repetition_penalty": 1.3, "stop": "e"},
    SAMPLED | {"json_schema": SCHEMA},
    SAMPLED | {"json_schema": SCHEMA, "logprobs": None},
]


def alone(plain, prompts, **options):
    return [outcome(cold(plain, prompt, **options)) for prompt in prompts]


def started(llm, prompt, **options):
    """A stream that the engine knows of, although nothing has read it."""
    stream = llm.stream(prompt, **options)
    stream._started = stream._sequence.waits_for_reader = True
    llm._driver.start(stream._sequence)
    return stream


def with_room_for(monkeypatch, blocks):
    def room(_, graphs):
        return blocks * FIRST_WINDOW * sum(graphs.layer_bytes)

    monkeypatch.setattr(Memory, "for_caches", room)


@pytest.mark.parametrize(
    ("family", "weights", "blocks"),
    [
        ("llama", None, 99),
        ("llama", "int4", 5),
        ("mistral", "int8", 99),
        ("phi4-mini", None, 4),
        ("granite4", None, 99),
    ],
)
@pytest.mark.slow
def test_random_arrivals_and_departures_change_no_reply(tiny, monkeypatch, family, weights, blocks):
    fresh = load(tiny(family, weights).ir, speculate=False)
    with_room_for(monkeypatch, blocks)
    llm, random = load(tiny(family, weights).ir, spare_cache_mb=1), Random(family)
    running, histories, compared = [], [[5]], 0

    def arrive():
        earlier = random.choice(histories)
        length = random.choice([1, 17, 90, FIRST_WINDOW - 4, CONTEXT - 5])
        prompt = random.choice([[], earlier, earlier[:30]]) + random_ids(
            length, random.randrange(3)
        )
        options = random.choice(STYLES) | {"max_new_tokens": random.choice([1, 9, 30])}
        if len(prompt) > CONTEXT:
            with pytest.raises(ContextOverflow):
                llm.stream(prompt, **options)
        else:
            cancel = threading.Event()
            running.append(
                (started(llm, prompt, cancel=cancel, **options), prompt, options, cancel)
            )

    def read(count):
        nonlocal compared
        stream, prompt, options, cancel = request = random.choice(running)
        try:
            if all(next(stream, None) for _ in range(count)):
                return
        except Cancelled:
            assert cancel.is_set()
        running.remove(request)
        if stream.reply:
            assert outcome(stream.reply) == outcome(cold(fresh, prompt, **options))
            histories.append((prompt + stream.reply.token_ids)[:200])
            compared += 1

    actions = {
        arrive: 10,
        lambda: read(random.choice([1, 5, 40])): 10,
        lambda: random.choice(running)[3].set(): 1,
        lambda: running.pop(random.randrange(len(running))): 1,
        lambda: llm.logits(random.choice(histories)[:9]): 0.5,
        llm.reset: 0.3,
    }
    for action in random.choices(list(actions), list(actions.values()), k=130):
        action() if running else arrive()
    while running:
        read(40)
    assert compared > 25


def test_replies_come_in_order_from_few_calls_without_padding(llm, plain, calls):
    progress = []
    replies = llm.generate_many(PROMPTS * 2, on_progress=lambda *n: progress.append(n), **SHORT)
    made = len(calls)
    assert list(map(outcome, replies)) == alone(plain, PROMPTS, **SHORT) * 2
    assert progress == [(done, 24) for done in range(1, 25)]
    assert made < (len(calls) - made) * 2 / 3  # for twice as many prompts
    assert llm.generate_many([]) == []


@pytest.mark.parametrize(
    ("prompts", "error", "cause"),
    [
        ("Hello", InvalidInput, "list of prompts"),
        (["Hello", {"role": "user", "content": "Hello"}], InvalidInput, r"prompts\[1\]"),
        (["Hello", [5] * (CONTEXT + 1)], ContextOverflow, r"prompts\[1\] has"),
    ],
)
def test_a_bad_prompt_is_named_before_any_is_answered(llm, calls, prompts, error, cause):
    with pytest.raises(error, match=cause):
        llm.generate_many(prompts)
    assert not calls


def test_a_shared_beginning_is_computed_once(llm, calls):
    prompts = [random_ids(300) + [token] * 3 for token in range(3, 23)]
    replies = llm.generate_many(prompts, max_new_tokens=1)
    assert sum(map(len, calls)) == 300 + 20 * 3
    assert [reply.cached_tokens for reply in replies] == [0] + [300] * 19


def test_streams_that_are_read_in_turns_or_by_threads_compute_nothing_twice(plain, calls):
    def in_turns(streams):
        while any([next(stream, None) for stream in streams]):  # noqa: C419
            pass

    expected = alone(plain, PROMPTS, **SHORT)
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        for read in (in_turns, lambda streams: list(pool.map(list, streams))):
            plain.reset()
            calls.clear()
            read(streams := [plain.stream(prompt, **SHORT) for prompt in PROMPTS])
            assert [outcome(stream.reply) for stream in streams] == expected
            assert sum(map(len, calls)) == sum(len(prompt) + 11 for prompt in PROMPTS)


def test_a_stream_that_nobody_reads_soon_stops(plain, calls):
    paused = plain.stream([5], **GREEDY)
    next(paused)
    plain.generate([6], max_new_tokens=40, **GREEDY)
    assert 40 < sum(map(len, calls)) < 55


def test_a_long_prompt_delays_neither_a_stream_nor_a_short_request(plain, calls):
    plain.reset()
    stream = plain.stream([5], **GREEDY)
    next(stream)
    long, short = (started(plain, random_ids(n, n), max_new_tokens=1) for n in (CONTEXT, 20))
    for made in range(2, 5):
        next(stream)
        assert len(calls) == made
    assert short.reply and not long.reply


def test_a_short_request_is_not_held_up_by_a_long_one_with_its_beginning(plain, calls):
    plain.reset()
    unrelated, long = (
        started(plain, random_ids(CONTEXT - n, n), max_new_tokens=1) for n in (60, 0)
    )
    assert plain.generate([*random_ids(CONTEXT)[:12], 5], max_new_tokens=1).cached_tokens == 12
    assert (unrelated.reply, long.reply) == (None, None)
    assert len(calls) <= 3  # one of them may have been the oldest prompt's turn


def test_ctrl_c_while_a_request_is_admitted_harms_nothing(llm, plain, monkeypatch, request):
    # A shell starts its background jobs with SIGINT ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    other = llm.stream(PROMPTS[0], **SHORT)
    next(other)
    with monkeypatch.context() as patch:
        patch.setattr(KVCache, "truncate", lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPTS[1])
    list(other)
    assert [outcome(other.reply)] == alone(plain, PROMPTS[:1], **SHORT)
    assert not engine_of(llm).caches._busy


def test_the_cache_on_show_is_that_of_the_reply_that_ended(plain):
    first, second = (
        plain.stream(p, max_new_tokens=n, **GREEDY) for p, n in ([[5], 30], [[6] * 50, 99])
    )
    next(first), next(second), list(first)
    assert plain.kv_layout().tokens == 30


def test_past_the_budget_requests_wait_or_are_set_aside(tiny, plain, monkeypatch):
    prompts = [random_ids(FIRST_WINDOW - 5, seed) for seed in range(5)]
    expected = alone(plain, prompts, **SHORT)
    with_room_for(monkeypatch, 3)
    llm, most, run = load(tiny("llama").ir, spare_cache_mb=99), [], CallOutExecutor.run
    caches = engine_of(llm).caches

    def measured(executor, call):
        kept = sum(state.size for state in caches._kept.states)
        most.append(kept + sum(map(caches._memory, caches._busy + caches._idle)))
        run(executor, call)

    monkeypatch.setattr(CallOutExecutor, "run", measured)
    assert list(map(outcome, llm.generate_many(prompts, **SHORT))) == expected
    assert max(most) == shapes_of(llm).cache_budget


def test_turns_that_leave_out_their_thinking_keep_one_state(tiny):
    llm, chats = load(tiny("llama").ir, spare_cache_mb=99), [random_ids(40, 1), random_ids(40, 2)]
    for turn in range(5):
        for chat in chats:
            reply = llm.generate(chat, max_new_tokens=70, **GREEDY)
            assert reply.cached_tokens >= (len(chat) - 20) * bool(turn)
            chat += [301, *random_ids(19, turn)]
    assert len(engine_of(llm).caches._kept.states) <= 2


def test_only_the_latest_conversations_are_kept_however_much_memory_is_spare(tiny):
    prompts = [random_ids(20, seed=seed) for seed in range(100)]
    with load(tiny("llama").ir, spare_cache_mb=1000) as llm:
        for prompt in prompts:
            llm.generate(prompt, max_new_tokens=1)
        assert len(engine_of(llm).caches._kept.states) == 64
        assert llm.generate(prompts[40], max_new_tokens=1).cached_tokens == 19


def test_one_requests_nan_or_error_touches_no_other(tiny, tmp_path):
    def refuse(done, total):
        raise SystemExit

    llm = load(edited(tiny("llama", "int8").ir, tmp_path, poisoning(np.nan)))
    options = SHORT | {"logit_bias": {POISON: -100}}
    expected = alone(llm, PROMPTS[:3], **options)
    llm.reset()
    good = [started(llm, prompt, **options) for prompt in PROMPTS[:3]]
    bad = {
        NumericalError: started(llm, [5, POISON, 6]),
        SystemExit: started(llm, [7, 8], on_progress=refuse),
    }
    assert [list(stream) and outcome(stream.reply) for stream in good] == expected
    for error, stream in bad.items():
        with pytest.raises(error):
            next(stream)


def test_coroutines_share_steps_and_stop_when_they_are_cancelled(llm, plain, calls):
    async def pieces(prompt):
        async with llm.astream(prompt, **SHORT) as stream:
            assert [t async for piece in stream for t in piece.token_ids] == stream.reply.token_ids
        return stream.reply

    async def main():
        async with llm.astream([5], **GREEDY) as left_early:
            await anext(left_early)
        cancelled = asyncio.create_task(llm.agenerate([6], **GREEDY))
        await asyncio.sleep(0.01)
        cancelled.cancel()
        calls.clear()
        whole = (llm.agenerate(prompt, **SHORT) for prompt in PROMPTS[6:])
        return await asyncio.gather(*map(pieces, PROMPTS[:6]), *whole)

    replies = asyncio.run(main())
    llm.prepare()
    made = len(calls)
    assert not engine_of(llm).caches._busy
    assert list(map(outcome, replies)) == alone(plain, PROMPTS, **SHORT)
    assert made < len(calls) - made


def test_closing_ends_the_replies_that_are_under_way(tiny):
    async def main():
        with load(tiny("llama").ir, max_context=None) as llm:
            stream = llm.astream([5], on_progress=lambda *_: llm.close(), **GREEDY)
            await stream.finish()

    with pytest.raises(PipelineError, match="closed"):
        asyncio.run(main())


def test_finished_requests_leave_one_cache_and_nothing_else(llm):
    def alive():
        gc.collect()
        return [type(each).__name__ for each in gc.get_objects()].count("Sequence")

    async def beside_a_long_one():
        async with llm.astream([5], **GREEDY) as long:
            await anext(long)
            await asyncio.gather(*(llm.agenerate(each, max_new_tokens=1) for each in PROMPTS))
            await anext(long)
            return alive()

    before = alive()
    llm.generate_many(PROMPTS * 3, max_new_tokens=3)
    assert asyncio.run(beside_a_long_one()) < before + 4
    llm.prepare()
    assert alive() <= before + 1
    assert (engine_of(llm).caches._busy, len(engine_of(llm).caches._idle)) == ([], 1)


def test_cancelled_requests_leave_one_cache(plain):
    cancel = threading.Event()
    streams = [plain.stream(prompt, cancel=cancel, **GREEDY) for prompt in PROMPTS[:4]]
    for stream in streams:
        next(stream)
    caches = engine_of(plain).caches
    assert len(caches._busy) == 4
    cancel.set()
    for stream in streams:
        with suppress(Cancelled):
            list(stream)
    assert (caches._busy, len(caches._idle)) == ([], 1)
