"""Speculation changes the number of steps, and nothing else."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from pipeline import StaticLLMPipeline
from pipeline.device.call_out import CallOutExecutor
from pipeline.drafting.drafter import Draft
from pipeline.engine.sequence import Sequence
from tests.engine.helpers import (
    CONTEXT,
    FIRST_WINDOW,
    GREEDY,
    SAMPLED,
    cold,
    load,
    outcome,
    random_ids,
    shapes_of,
)
from tests.engine.invariance import REPETITIVE, WORDS, check_alternatives, repetitive_prompt

PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.02}
STYLES = {
    "greedy": GREEDY,
    "seeded": SAMPLED,
    "greedy with penalties": GREEDY | PENALTIES,
    "seeded with penalties": SAMPLED | PENALTIES,
}


def same_reply(llm, plain, prompt, **options):
    drafted, expected = (cold(each, prompt, **REPETITIVE | options) for each in (llm, plain))
    assert outcome(drafted) == outcome(expected)
    assert expected.steps == len(expected.token_ids) - 1
    return drafted


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.slow
def test_a_reply_across_a_window_and_up_to_the_last_slot(llm, plain, style):
    for start in range(FIRST_WINDOW - 44, FIRST_WINDOW - 40):  # drafts meet each end differently
        reply = same_reply(llm, plain, repetitive_prompt(start), **STYLES[style])
        assert (start + len(reply.token_ids), reply.finish_reason) == (CONTEXT + 1, "length")
        assert reply.tokens_per_step > 1


def test_drafts_that_are_mostly_wrong_leave_no_trace(llm, plain):
    same_reply(llm, plain, random_ids(40) * 3, max_new_tokens=80, **SAMPLED, logit_bias=None)


def test_a_limit_or_stop_string_inside_a_draft(llm, plain):
    prompt = repetitive_prompt(40)
    whole = same_reply(llm, plain, prompt, max_new_tokens=40, **GREEDY)
    assert whole.tokens_per_step > 1
    for count in range(20, 32):
        for ending in ({"max_new_tokens": count}, {"stop": whole.text[2:count]}):
            reply = same_reply(llm, plain, prompt, **GREEDY | ending)
            assert len(reply.token_ids) <= count
            history = prompt + reply.token_ids
            assert llm.generate([*history, 7], max_new_tokens=1).cached_tokens == len(history) - 1


def test_streamed_pieces_are_the_same(llm, plain):
    options = SAMPLED | REPETITIVE | {"max_new_tokens": 40}
    assert list(llm.stream(repetitive_prompt(40), **options)) == list(
        plain.stream(repetitive_prompt(40), **options)
    )


@pytest.mark.parametrize("family", ["phi3", "mistral"])
def test_drafts_at_a_rope_switch_and_in_a_sliding_window(tiny, family):
    llm, plain = (load(tiny(family).ir, speculate=choice) for choice in (True, False))
    for start in range(70, 74):
        reply = same_reply(llm, plain, repetitive_prompt(start), max_new_tokens=45, **GREEDY)
        assert reply.tokens_per_step > 1


@pytest.mark.parametrize(("family", "kv"), [("mistral", "fp16"), ("gemma2", "int8")])
def test_alternatives_in_a_sliding_window_across_two_blocks(tiny, family, kv):
    check_alternatives(load(tiny(family).ir, kv=kv), random_ids(FIRST_WINDOW + 20))


@pytest.mark.parametrize("style", [GREEDY, SAMPLED], ids=["greedy", "seeded"])
def test_a_reply_goes_on_from_alternatives_that_are_right(llm, plain, monkeypatch, style):
    prompts = [random_ids(FIRST_WINDOW - 30), random_ids(9)]
    options = style | {"max_new_tokens": 50}
    expected = [cold(plain, prompt, **options) for prompt in prompts]

    def drafts(sequence, room, pays):
        """The chain is right for some links, and then an alternative is."""
        index = int(len(sequence.token_ids) < len(prompts[0]))
        done = len(sequence.token_ids) - len(prompts[index])
        right = expected[index].token_ids[done:][: 1 + done % 3 % 2]
        chain = [Draft(token, 0.9, depth) for depth, token in enumerate(right)]
        wrong = replace(chain[-1], token=right[-1] + 1)
        return [*chain[:-1], wrong, replace(chain[-1], is_alternative=True)][:room]

    monkeypatch.setattr(Sequence, "drafts", drafts)
    alone = [cold(llm, prompt, **options) for prompt in prompts]
    assert all(reply.tokens_per_step > 1.8 for reply in alone)
    for replies in alone, llm.generate_many(prompts, **options):
        assert list(map(outcome, replies)) == list(map(outcome, expected))


@pytest.mark.parametrize(("slowdown", "keeps_drafting"), [(1.2, True), (40, False)])
def test_by_default_the_clock_decides_whether_drafts_pay(
    tiny, plain, monkeypatch, slowdown, keeps_drafting
):
    llm = StaticLLMPipeline(tiny("llama").ir, "CPU", max_context=CONTEXT)
    clock, counts, run = SimpleNamespace(now=0), [], CallOutExecutor.run

    def timed(executor, call):
        counts.append(len(call.parts[0].token_ids))
        clock.now += 1 if call.rows == executor.shapes.decode_rows else slowdown
        run(executor, call)
        executor.attention_seconds = [0]

    # Random tokens are seldom drafted, so that narrow calls are timed too.
    varied = SAMPLED | {"max_new_tokens": 30, "temperature": 5}
    repetitive = GREEDY | {"max_new_tokens": 60, "logit_bias": {WORDS[0]: 100}}
    requests = [(random_ids(9), varied), (repetitive_prompt(40), repetitive)]
    expected = [outcome(cold(plain, prompt, **options)) for prompt, options in requests]
    monkeypatch.setattr(CallOutExecutor, "run", timed)
    monkeypatch.setattr(
        "pipeline.engine.loop.time", SimpleNamespace(perf_counter=lambda: clock.now)
    )
    assert [outcome(cold(llm, prompt, **options)) for prompt, options in requests] == expected
    widest = max(counts[-4:])
    assert (widest > shapes_of(llm).decode_rows) == keeps_drafting
