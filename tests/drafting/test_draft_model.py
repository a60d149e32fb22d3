"""A smaller model drafts for a larger one."""

import json
import shutil

import numpy as np
import pytest

from pipeline import InvalidInput, ModelUnavailable, StaticLLMPipeline
from pipeline.drafting import choice, model
from pipeline.errors import NumericalError
from tests.engine.helpers import (
    CONTEXT,
    GREEDY,
    SAMPLED,
    cold,
    engine_of,
    load,
    outcome,
    random_ids,
)
from tests.support.recipes import RECIPES

STYLES = {"greedy": GREEDY, "seeded": SAMPLED}


@pytest.fixture(scope="module")
def plain(tiny):
    with load(tiny("llama").ir, speculate=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def self_drafting(tiny):
    with load(tiny("llama").ir, draft=tiny("llama").ir) as llm:
        engine_of(llm).sources.predictor.cost = 0.05  # as if it were far smaller
        yield llm


@pytest.mark.parametrize("style", STYLES)
def test_a_perfect_draft_model_is_followed_to_the_end_of_the_context(self_drafting, plain, style):
    prompt = random_ids(CONTEXT - 90)
    drafted, expected = (cold(llm, prompt, **STYLES[style]) for llm in (self_drafting, plain))
    assert outcome(drafted) == outcome(expected)
    assert drafted.tokens_per_step > 2


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_a_bad_draft_model_changes_no_reply_alone_or_in_a_batch(tiny, plain, family, style):
    prompts, options = [random_ids(n, seed=n) for n in (1, 30, 200)], {"max_new_tokens": 40}
    expected = [outcome(cold(plain, prompt, **options | STYLES[style])) for prompt in prompts]
    with load(tiny("llama").ir, draft=tiny(family).ir) as llm:
        sources = engine_of(llm).sources
        sources.predictor.cost = 0.01
        assert outcome(llm.generate(prompts[2], **options | STYLES[style])) == expected[2]
        assert list(map(outcome, llm.generate_many(prompts, **options | STYLES[style]))) == expected
        assert sources.timings


def test_a_later_turn_is_not_read_again_and_a_long_text_only_at_its_end(tiny, monkeypatch):
    monkeypatch.setattr(model, "_CONTEXT", 256)
    read, run = [], model._Chain._run
    monkeypatch.setattr(model._Chain, "_run", lambda c, ids: read.append(len(ids)) or run(c, ids))
    with load(tiny("llama").ir, draft=tiny("qwen2").ir) as llm:
        engine_of(llm).sources.predictor.cost = 0.01
        prompt = random_ids(400)
        reply = llm.generate(prompt, max_new_tokens=8, **GREEDY)
        assert read[0] == 64
        read.clear()
        llm.generate(prompt + reply.token_ids + random_ids(20, 1), max_new_tokens=8, **GREEDY)
        assert 20 <= read[0] <= 30
        read.clear()
        llm.generate(random_ids(30, 2), max_new_tokens=8, **GREEDY)
        assert read[0] == 31


def test_a_draft_model_is_loaded_only_once_its_guesses_would_pay(tiny):
    with load(tiny("llama").ir, draft=tiny("llama").ir) as llm:
        predictor = engine_of(llm).sources.predictor
        llm.prepare()
        llm.generate(random_ids(9), max_new_tokens=30, **GREEDY)
        assert not predictor._is_loaded
        predictor.cost = 0.05
        llm.prepare()
        assert predictor._is_loaded


def test_a_draft_model_that_fails_costs_no_reply(self_drafting, plain, monkeypatch):
    def fail(*arguments):
        raise NumericalError

    monkeypatch.setattr(model._Chain, "next", fail)
    replies = (
        cold(llm, random_ids(9), max_new_tokens=30, **SAMPLED) for llm in (self_drafting, plain)
    )
    assert outcome(next(replies)) == outcome(next(replies))


def test_another_vocabulary_is_refused(tiny, smollm, tmp_path):
    with pytest.raises(InvalidInput, match=r"cannot draft for tiny-llama: it has 49,152 tokens"):
        load(tiny("llama").ir, draft=smollm.ir)

    swapped = shutil.copytree(tiny("llama").ir, tmp_path / "swapped")
    for file in swapped.glob("openvino_*tokenizer.*"):
        file.unlink()
    content = json.loads((swapped / "tokenizer.json").read_bytes())
    ids = content["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(content), "utf-8")
    with pytest.raises(InvalidInput, match=r"its token \d+ is 'b', not 'a'"):
        load(tiny("llama").ir, draft=swapped)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"draft": True}, InvalidInput, "draft must be"),
        ({"draft": ""}, InvalidInput, "draft must be"),
        ({"draft": np.zeros(2)}, InvalidInput, "draft must be"),
        ({"draft": "./missing"}, ModelUnavailable, "no folder"),
        ({"draft": "./any", "speculate": False}, InvalidInput, "without speculation"),
        ({"draft": "./any", "prefill_rows": 32}, InvalidInput, "no graph for drafts"),
    ],
)
def test_bad_arguments(tiny, options, error, message):
    with pytest.raises(error, match=message):
        load(tiny("llama").ir, **options)


@pytest.mark.usefixtures("exports")
def test_a_sibling_is_used_once_it_is_exported_and_only_if_it_is_cheap(tiny, tmp_path, monkeypatch):
    sibling = str(tiny("qwen2").checkpoint.resolve())
    monkeypatch.setattr(choice, "SIBLINGS", {"tiny-llama": sibling})
    monkeypatch.setattr(choice, "_DEAREST", 2)

    def opened(**options):
        with StaticLLMPipeline(tiny("llama").ir, "CPU", cache_dir=tmp_path, **options) as llm:
            return llm.draft, llm.suggested_draft

    assert opened() == (None, sibling)
    assert opened(draft=False) == opened(speculate=False) == (None, None)
    assert opened(draft=sibling)[0] == "the draft model checkpoint"
    assert opened() == (f"the draft model {sibling}", None)
    monkeypatch.setattr(choice, "_DEAREST", 0.1)
    assert opened() == (None, None)


def test_the_siblings_are_those_of_the_recipes():
    named = {large: small for each in RECIPES.values() for large, small in each.siblings.items()}
    assert named == choice.SIBLINGS
    for recipe in RECIPES.values():
        assert {*recipe.siblings, *recipe.siblings.values()} <= set(recipe.hub_ids)
