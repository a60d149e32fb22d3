"""Each family against transformers, and proof that the comparison notices a broken feature."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import kvcopy
from pipeline.device import block_attention, call_out, kv_cache, recurrent_state
from tests.engine.helpers import (
    FIRST_WINDOW,
    GREEDY,
    SAMPLED,
    TOLERANCE,
    cold,
    load,
    logprob_error,
    logprob_errors,
    outcome,
    random_ids,
    shapes_of,
)
from tests.engine.invariance import (
    REPETITIVE,
    check_alternatives,
    check_every_position,
    repetitive_prompt,
)
from tests.support.recipes import FAMILIES, RECIPES
from tests.support.reference import reference_model

PROMPT = random_ids(FIRST_WINDOW - 41)
NEW_TOKENS = 70
CLEARLY_WRONG = 4 * TOLERANCE
QUICK = ("llama", "qwen3", "gemma3", "phi4-mini", "qwen3.5", "gpt-oss", "bloom", "gpt2")
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}

# Features that live in the exported graph. Each entry takes one out of the reference, by
# overriding its configuration or by resetting the parameters with that name.
WITHOUT = {
    "llama": [{"rope_parameters": PLAIN_ROPE}],
    "llama2": [{"rope_parameters": PLAIN_ROPE}],
    "mistral": [{"sliding_window": 25}],
    "qwen2": ["_proj.bias"],
    "qwen3": ["k_norm"],
    "gemma2": [
        {"sliding_window": 25},
        {"layer_types": ["sliding_attention"] * 4},
        {"final_logit_softcapping": None},
        {"query_pre_attn_scalar": 32},
    ],
    "gemma3": [
        {"sliding_window": 25},
        {"rope_parameters": {"sliding_attention": PLAIN_ROPE, "full_attention": PLAIN_ROPE}},
    ],
    "smollm3": [{"no_rope_layers": [1, 1, 1]}],
    "granite": [{"attention_multiplier": 0.25}, {"logits_scaling": 1.0}],
    "qwen3.5": ["A_log", "conv1d", "k_norm"],
    "granite4": ["A_log", "conv1d.bias", {"num_experts_per_tok": 1}],
    "lfm2": ["conv.conv", {"rope_parameters": PLAIN_ROPE}],
    "gemma4": [{"sliding_window": 25}, "embed_tokens_per_layer"],
    "gpt-oss": ["sinks", "down_proj_bias", {"sliding_window": 25}, {"rope_parameters": PLAIN_ROPE}],
    "bloom": ["query_key_value.bias"],
    "gpt2": ["wpe"],
    "opt": ["embed_positions"],
}


def logits_of(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def errors(llm, reference):
    """Of every position through prefill, and of a reply that decodes across a window's end."""
    reply = cold(llm, PROMPT, max_new_tokens=NEW_TOKENS, **GREEDY)
    ids = PROMPT + reply.token_ids[:-1]
    expected = logits_of(reference, ids)
    prefill = np.abs(llm.logits(ids) - expected).max(axis=1)
    decode = logprob_errors(llm, reply, expected[len(PROMPT) - 1 :])
    # Where two experts nearly tie, the slightest rounding picks the other.
    share = (
        0.95
        if any(".experts." in name or "_moe." in name for name in reference.state_dict())
        else 1
    )
    return np.quantile(prefill, share), np.quantile(decode, share)


def reference_without(checkpoint, feature):
    if isinstance(feature, dict):
        return reference_model(checkpoint, **feature)
    model = reference_model(checkpoint)
    for name, parameter in model.named_parameters():
        if feature in name:
            parameter.data.fill_("norm" in name)
    return model


def lose_the_last_row_of_each_chunk(patch):
    run = kvcopy.Plan.run

    def one_short(plan, *span):
        return run(plan, *span[:2], *(count - (count > 1) for count in span[2:]))

    patch.setattr(kvcopy.Plan, "run", one_short)


def lose_the_rows_at_a_new_window(patch):
    write = kv_cache.LayerCache.write

    def in_the_first_block_only(layer, sources, row, start, count):
        write(layer, sources, row, start, min(count, FIRST_WINDOW - start))

    patch.setattr(kv_cache.LayerCache, "write", in_the_first_block_only)


def ignore_the_sliding_window(patch):
    def without_window(positions, slots, sliding_window, own):
        return kv_cache.visible(positions, slots, 0, own)

    patch.setattr(block_attention, "visible", without_window)


def never_switch_rope(patch):
    run = call_out.CallOutExecutor.run
    patch.setattr(call_out.CallOutExecutor, "run", lambda e, call: run(e, replace(call, length=1)))


def forget_the_state_after_each_call(patch):
    patch.setattr(recurrent_state.RecurrentState, "swap", lambda state: None)


def lose_the_distances(patch):
    run = block_attention._Request.run

    def flat(request, blocks, mask):
        mask.data[mask.data > -1e9] = 0
        run(request, blocks, mask)

    patch.setattr(block_attention._Request, "run", flat)


def faults_for(family):
    features = " ".join(RECIPES[family].features)
    yield lose_the_last_row_of_each_chunk
    yield lose_the_rows_at_a_new_window
    if "sliding window" in features:
        yield ignore_the_sliding_window
    if "recurrent state" in features:
        yield forget_the_state_after_each_call
    if "ALiBi" in features:
        yield lose_the_distances
    if "LongRoPE" in features:
        yield never_switch_rope


@pytest.fixture(
    scope="module",
    params=[
        name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES
    ],
)
def family(request, tiny):
    model = tiny(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(call_out, "_SMALLEST_STAGE", 1)  # several stages, as a real model has
        llm = load(model.ir)
    with llm:
        yield request.param, llm, model.checkpoint


def test_it_matches_transformers(family):
    _, llm, checkpoint = family
    shapes = shapes_of(llm)
    assert shapes.rows[-1] < len(PROMPT)
    assert len(PROMPT) < shapes.windows[0] < len(PROMPT) + NEW_TOKENS - 1
    assert max(errors(llm, reference_model(checkpoint))) < TOLERANCE


def test_it_is_exact_with_drafts_in_a_batch_and_after_a_restore(family, tmp_path):
    _, llm, _ = family
    check_every_position(llm, PROMPT[:70])
    check_alternatives(llm, PROMPT[:30])
    prompts = [repetitive_prompt(60), repetitive_prompt(33)]
    options = SAMPLED | REPETITIVE | {"max_new_tokens": 16}
    replies = [cold(llm, prompt, **options) for prompt in prompts]
    assert replies[0].tokens_per_step > 1
    assert (
        logprob_error(llm, replies[0], llm.logits(prompts[0] + replies[0].token_ids)[59:-1]) < 1e-4
    )
    assert list(map(outcome, llm.generate_many(prompts, **options))) == list(map(outcome, replies))

    longer = prompts[1] + cold(llm, prompts[1], **options).token_ids + [9, 8]
    llm.save(tmp_path / "chat")
    expected = cold(llm, longer, **options)
    llm.reset()
    assert llm.restore(tmp_path / "chat").cache_used
    warm = llm.generate(longer, **options)
    assert (warm.cached_tokens, outcome(warm)) == (len(longer) - 3, outcome(expected))


def test_a_fault_in_the_engine_would_be_noticed(family):
    name, llm, checkpoint = family
    reference = reference_model(checkpoint)
    for fault in faults_for(name):
        with pytest.MonkeyPatch.context() as patch:
            fault(patch)
            assert max(errors(llm, reference)) > CLEARLY_WRONG, fault.__name__


def test_a_feature_lost_from_the_graph_would_be_noticed(family):
    name, llm, checkpoint = family
    features = WITHOUT.get(name, [])
    if "LongRoPE" in RECIPES[name].features:
        rope = reference_model(checkpoint).config.rope_parameters
        features = [{"rope_parameters": rope | {"long_factor": rope["short_factor"]}}]
    assert features
    for feature in features:
        assert max(errors(llm, reference_without(checkpoint, feature))) > CLEARLY_WRONG, feature


def test_a_lost_cap_on_attention_would_be_noticed(tiny, tmp_path):
    model = tiny("gemma2")
    config = shutil.copytree(model.ir, tmp_path / "ir") / "config.json"
    uncapped = json.loads(config.read_bytes()) | {"attn_logit_softcapping": None}
    config.write_text(json.dumps(uncapped), "utf-8")
    expected = logits_of(reference_model(model.checkpoint), PROMPT[:40])
    assert np.abs(load(config.parent).logits(PROMPT[:40]) - expected).max() > CLEARLY_WRONG


@pytest.mark.parametrize("name", [f for f in FAMILIES if "LongRoPE" in RECIPES[f].features])
def test_longrope_follows_the_committed_length(tiny, name, monkeypatch):
    llm, reference = load(tiny(name).ir), reference_model(tiny(name).checkpoint)
    switch = RECIPES[name].tiny["original_max_position_embeddings"]
    for length in (5, switch - 1, switch, switch + 1):
        ids = PROMPT[:length]
        assert np.abs(llm.logits(ids) - logits_of(reference, ids)).max() < TOLERANCE

    def error_across_the_switch():
        prompt = PROMPT[: switch - 6]
        reply = cold(llm, prompt, max_new_tokens=14, **GREEDY)
        ids = prompt + reply.token_ids[:-1]
        short, long = logits_of(reference, ids[:switch]), logits_of(reference, ids)
        return logprob_error(llm, reply, [*short[len(prompt) - 1 :], *long[switch:]])

    assert error_across_the_switch() < TOLERANCE
    # The cache now holds long factors, which a short prompt with the same start must not use.
    short = llm.generate(PROMPT[:20], max_new_tokens=1, **GREEDY)
    assert logprob_error(llm, short, logits_of(reference, PROMPT[:20])[-1:]) < TOLERANCE

    engine = llm._driver._engine
    for part in (engine.caches, engine._admission):
        monkeypatch.setattr(part, "_rope_step", lambda length: 0)  # never recompute
    assert error_across_the_switch() > CLEARLY_WRONG
