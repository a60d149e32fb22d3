"""Against transformers on real weights, older tools' exports and models with no recipe."""

from pathlib import Path

import numpy as np
import pytest

from pipeline import StaticLLMPipeline
from tests.engine.helpers import GREEDY, TOLERANCE, cold, load, logprob_error, outcome, random_ids
from tests.engine.variants import unlisted
from tests.support.recipes import RECIPES
from tests.support.reference import reference_logits

FIXTURES = Path(__file__).parents[1] / "fixtures"


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)


@pytest.mark.slow
def test_smollm_matches_transformers_and_is_the_same_warm_or_cold(smollm):
    llm = StaticLLMPipeline(smollm.ir, "CPU")
    chat = [{"role": "user", "content": "What is the capital of France? Say why it matters."}]
    reply = llm.generate(chat, max_new_tokens=20, **GREEDY)
    assert "Paris" in reply.text

    prompt = llm.encode(chat)
    ids = prompt + reply.token_ids[:-1]
    ours = llm.logits(ids)
    expected = log_softmax(reference_logits(smollm.checkpoint, ids))
    divergence = (np.exp(expected) * (expected - log_softmax(ours))).sum(axis=1)
    assert divergence.mean() < 0.03  # int8 weights account for it
    assert (ours.argmax(axis=1) == expected.argmax(axis=1)).mean() > 0.85
    assert logprob_error(llm, reply, ours[len(prompt) - 1 :]) < 1e-4

    again = llm.generate(chat, max_new_tokens=20, **GREEDY)
    assert (again.cached_tokens, outcome(again)) == (len(prompt) - 1, outcome(reply))


@pytest.mark.parametrize("year", [2024, 2025])
def test_an_older_export_matches_transformers(year):
    folder = FIXTURES / f"exported-{year}"
    with np.load(folder / "reference.npz") as reference:
        ids, expected = reference["token_ids"].tolist(), reference["logits"]
    llm = load(folder)
    assert np.abs(llm.logits(ids) - expected).max() < TOLERANCE
    reply = cold(llm, ids[:50], max_new_tokens=8, **GREEDY)
    assert logprob_error(llm, reply, llm.logits(ids[:50] + reply.token_ids)[49:-1]) < 1e-4


def test_a_family_with_no_recipe_runs_if_it_is_understood():
    model = unlisted("starcoder2", **RECIPES["mistral"].tiny)
    ids = random_ids(70)
    error = np.abs(load(model.ir).logits(ids) - reference_logits(model.checkpoint, ids))
    assert error.max() < TOLERANCE


def test_dynamic_rope_is_exact_because_the_context_ends_before_it_acts(tiny):
    dynamic = {"rope_type": "dynamic", "factor": 4.0}
    model = tiny("llama2", rope_scaling=dynamic, max_position_embeddings=96)
    llm, ids = StaticLLMPipeline(model.ir, "CPU"), random_ids(96)
    assert llm.max_context == 96
    assert np.abs(llm.logits(ids) - reference_logits(model.checkpoint, ids)).max() < TOLERANCE
