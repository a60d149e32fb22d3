"""Prompt lengths, windows, and the end of the context."""

import numpy as np
import pytest

from pipeline import ContextOverflow, InvalidInput, StaticLLMPipeline
from pipeline.device.memory import Memory
from tests.engine.helpers import (
    CONTEXT,
    FIRST_WINDOW,
    GREEDY,
    TOLERANCE,
    cold,
    error_against_transformers,
    load,
    logprob_error,
    outcome,
    random_ids,
    shapes_of,
)
from tests.support.recipes import RECIPES
from tests.support.reference import reference_logits


def test_every_split_into_calls_gives_the_same_logits(llm):
    ids = random_ids(CONTEXT)
    whole = llm.logits(ids)
    edges = [*shapes_of(llm).rows, FIRST_WINDOW]
    lengths = {1, *(n for edge in edges for n in (edge - 1, edge, edge + 1, 2 * edge))}
    for length in sorted(n for n in lengths if 0 < n <= CONTEXT):
        assert np.array_equal(llm.logits(ids[:length]), whole[:length]), length
        reply = cold(llm, ids[:length], max_new_tokens=1, **GREEDY)
        assert logprob_error(llm, reply, whole[length - 1 : length]) < 1e-5, length


@pytest.mark.parametrize("short_by", [1, 0])
def test_a_prompt_that_just_fits_is_answered(llm, tiny, short_by):
    prompt = random_ids(CONTEXT - short_by)
    reply = llm.generate(prompt, **GREEDY)
    assert (len(reply.token_ids), reply.finish_reason) == (short_by + 1, "length")
    assert error_against_transformers(llm, tiny("llama").checkpoint, prompt, reply) < TOLERANCE


@pytest.mark.parametrize("method", ["generate", "stream", "logits"])
def test_a_longer_prompt_is_refused_before_any_inference(llm, calls, method):
    with pytest.raises(ContextOverflow, match=f"{CONTEXT + 1:,} tokens.*{CONTEXT:,}"):
        getattr(llm, method)(random_ids(CONTEXT + 1))
    assert not calls


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_a_reply_runs_into_the_last_learned_position(tiny, family):
    llm = StaticLLMPipeline(tiny(family).ir, "CPU")
    assert llm.max_context in RECIPES[family].tiny.values()
    prompt = random_ids(llm.max_context - 13)
    reply = llm.generate(prompt, **GREEDY)
    assert (len(reply.token_ids), reply.finish_reason) == (14, "length")
    assert error_against_transformers(llm, tiny(family).checkpoint, prompt, reply) < TOLERANCE


def test_a_context_smaller_than_a_call_works(tiny, llm):
    small = load(tiny("llama").ir, max_context=3)
    expected = llm.generate([5], max_new_tokens=3, **GREEDY)
    assert outcome(small.generate([5], **GREEDY)) == outcome(expected)


@pytest.fixture(scope="module")
def roomy(tiny):
    return tiny("llama", max_position_embeddings=2**17)


def test_a_long_prompt_crosses_windows_and_reports_progress(roomy):
    llm = StaticLLMPipeline(roomy.ir, "CPU")
    prompt, progress = random_ids(shapes_of(llm).windows[8] + 5), []
    reply = llm.generate(
        prompt, max_new_tokens=3, on_progress=lambda *step: progress.append(step), **GREEDY
    )
    expected = reference_logits(roomy.checkpoint, prompt + reply.token_ids[:-1])[-3:]
    assert logprob_error(llm, reply, expected) < TOLERANCE
    assert progress == sorted(set(progress))
    assert (progress[0], progress[-1]) == ((0, len(prompt)), (len(prompt), len(prompt)))


def test_the_default_context_follows_memory(roomy, monkeypatch):
    def context_with(megabytes, **options):
        monkeypatch.setattr(Memory, "now", lambda: Memory(megabytes << 20, megabytes << 20))
        return StaticLLMPipeline(roomy.ir, "CPU", **options).max_context

    contexts = [context_with(megabytes) for megabytes in (100, 503, 64_000)]
    assert 0 < contexts[0] < contexts[1] < contexts[2] < 2**17
    with pytest.raises(InvalidInput, match="for the KV cache"):
        context_with(16, max_context=2**17)
