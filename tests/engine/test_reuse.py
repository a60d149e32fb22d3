"""Whatever happened before, a reply equals that of a cold run, and pays only for what is new."""

import threading

import numpy as np
import pytest

from pipeline import Cancelled, PipelineBusy
from pipeline.device import kv_cache
from pipeline.device.call_out import CallOutExecutor
from tests.engine.helpers import (
    CONTEXT,
    FIRST_WINDOW,
    GREEDY,
    cached_arrays,
    cold,
    load,
    outcome,
    random_ids,
)

PROMPT = random_ids(300)
SHORT = GREEDY | {"max_new_tokens": 8}


def checked_reply(llm, plain, prompt):
    reply = llm.generate(prompt, **SHORT)
    assert outcome(reply) == outcome(cold(plain, prompt, **SHORT))
    return reply


@pytest.mark.parametrize("shared_tokens", [0, 1, 129, 298, 299])
def test_rows_are_reused_down_to_the_last_shared_token(llm, calls, plain, shared_tokens):
    edited = PROMPT[:shared_tokens] + [301] * (len(PROMPT) - shared_tokens)
    llm.generate(PROMPT, **SHORT)
    calls.clear()
    assert llm.generate(edited, max_new_tokens=1).cached_tokens == shared_tokens
    assert [token for call in calls for token in call] == edited[shared_tokens:]
    checked_reply(llm, plain, edited)


@pytest.mark.parametrize("length", [1, 2, 150, 300])
def test_a_hit_that_leaves_nothing_computes_the_last_token_again(llm, plain, length):
    llm.generate(PROMPT, **SHORT)
    assert checked_reply(llm, plain, PROMPT[:length]).cached_tokens == length - 1


def test_only_tokens_that_went_through_the_model_count_as_cached(llm, plain):
    whole = cold(plain, PROMPT, max_new_tokens=30, **GREEDY)
    end_token = llm.encode("<|im_end|>")[-1]
    endings = [
        ("length", {"max_new_tokens": 5}),
        ("stop", {"stop": whole.text[10:13]}),
        ("stop", {"logit_bias": {end_token: 100}, "ignore_eos": False}),
    ]
    for reason, options in endings:
        first = cold(llm, PROMPT, **GREEDY | options)
        assert first.finish_reason == reason
        history = PROMPT + first.token_ids
        assert checked_reply(llm, plain, [*history, 7, 8]).cached_tokens == len(history) - 1


def test_a_chat_turn_reuses_the_history_up_to_a_rewritten_turn(llm, plain):
    def chat(answer):
        roles, texts = ("user", "assistant", "user"), ("Hello there", answer, "And then?")
        return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]

    before, after = chat("Paris, and the sea"), chat("Paris, and the fox")
    llm.generate(before, **SHORT)
    pairs = zip(llm.encode(before), llm.encode(after), strict=False)
    first_difference = next(index for index, (old, new) in enumerate(pairs) if old != new)
    assert checked_reply(llm, plain, after).cached_tokens == first_difference


def test_nothing_of_a_long_chat_reaches_the_next(llm, plain):
    llm.generate(random_ids(CONTEXT - 9, seed=1), **SHORT)
    for array in cached_arrays(llm):
        array.fill(np.nan)
    llm.reset()
    assert checked_reply(llm, plain, PROMPT[:9]).cached_tokens == 0


def test_unused_slots_have_no_effect(llm, plain):
    llm.generate([9], max_new_tokens=1)
    for array in cached_arrays(llm):
        array.fill(60_000)
    checked_reply(llm, plain, PROMPT[:20])


def test_an_abandoned_stream_computes_no_more(llm, plain, calls):
    stream = llm.stream(PROMPT, **GREEDY)
    tokens = [token for _ in range(5) for token in next(stream).token_ids]
    made = len(calls)
    stream.close()
    assert (list(stream), len(calls)) == ([], made)
    assert checked_reply(llm, plain, PROMPT + tokens).cached_tokens == len(PROMPT) + 4


@pytest.mark.parametrize("method", ["run", "commit"])
def test_ctrl_c_in_prefill_keeps_the_finished_rows(llm, plain, method):
    original = getattr(CallOutExecutor, method)

    def interrupted(*arguments):
        result = original(*arguments)
        if len(llm._driver._engine.caches.latest.tokens) > 100:
            raise KeyboardInterrupt
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CallOutExecutor, method, interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPT)
    assert 100 < checked_reply(llm, plain, PROMPT).cached_tokens < len(PROMPT) - 1


def test_cancelling_stops_within_one_call(llm, plain, calls):
    cancel = threading.Event()
    with pytest.raises(Cancelled):
        llm.generate(PROMPT, cancel=cancel, on_progress=lambda done, _: done and cancel.set())
    (chunk,) = calls
    assert checked_reply(llm, plain, PROMPT).cached_tokens == len(chunk)


def test_a_progress_callback_cannot_pull_the_cache_from_under_a_prefill(llm, plain):
    with pytest.raises(PipelineBusy, match="callback"):
        llm.generate(PROMPT, on_progress=lambda done, _: done == len(PROMPT) and llm.logits([5]))
    checked_reply(llm, plain, PROMPT)


def test_a_sliding_window_keeps_enough_rows_to_go_back_and_no_more(tiny, monkeypatch):
    whole, prompt = load(tiny("mistral").ir, max_context=1000), random_ids(900)
    whole_bytes = whole.kv_layout().window_bytes[-1]
    whole.reset = lambda: whole._driver._engine.caches.latest.truncate(
        0
    )  # a new cache would be a ring
    monkeypatch.setattr(kv_cache, "ROLLBACK_TOKENS", 50)
    ring = load(tiny("mistral").ir, max_context=1000, spare_cache_mb=1)
    assert ring.kv_layout().window_bytes[-1] * 4 == whole_bytes
    assert np.array_equal(ring.logits(prompt), whole.logits(prompt))
    assert checked_reply(ring, whole, [*prompt[:850], 7]).cached_tokens == 850
    ring.generate(random_ids(40, seed=2), **SHORT)
    assert checked_reply(ring, whole, [*prompt[:850], 8]).cached_tokens == 850
    # The ring has 256 slots and the window 24. A token too far back has lost a row that it needs.
    for length, cached in [(900 - 256 + 23, 900 - 256 + 23), (900 - 256 + 22, 0)]:
        cold(ring, prompt, max_new_tokens=1)
        assert checked_reply(ring, whole, [*prompt[:length], 7]).cached_tokens == cached


def test_a_side_request_does_not_cost_a_chat_its_cache(tiny, plain):
    llm = load(tiny("llama").ir, spare_cache_mb=1)
    long_chat = random_ids(FIRST_WINDOW + 9)
    history = long_chat + llm.generate(long_chat, **SHORT).token_ids
    llm.generate(random_ids(40, seed=2), **SHORT)
    assert checked_reply(llm, plain, [*history, 7]).cached_tokens == len(history) - 1

    others = (1 << 20) // (len(PROMPT) * llm.kv_layout().bytes_per_token) + 2
    for seed in range(others):
        llm.generate(random_ids(len(PROMPT), seed=10 + seed), max_new_tokens=1)
    assert llm.generate(history, max_new_tokens=1).cached_tokens == 0


@pytest.mark.parametrize("cached", [30, CONTEXT])
def test_preparing_leaves_the_cached_rows_as_they_are(tiny, plain, tmp_path, calls, cached):
    prompt = random_ids(cached)
    cold(plain, prompt, max_new_tokens=1)
    plain.save(tmp_path / "chat")
    llm = load(tiny("llama").ir)
    llm.restore(tmp_path / "chat")
    calls.clear()
    llm.prepare()
    assert not calls
    assert np.array_equal(llm.kv_cache(), plain.kv_cache())


def test_preparing_changes_no_reply_and_leaves_nothing_to_load(tiny, plain, monkeypatch):
    llm = load(tiny("llama").ir)
    llm.prepare(PROMPT)
    expected = cold(plain, PROMPT, **SHORT)
    monkeypatch.delattr("pipeline.device.stages.Stage.compile")
    assert outcome(llm.generate(PROMPT, **SHORT)) == outcome(expected)
