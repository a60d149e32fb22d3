"""``extend_context`` against transformers with the same scaling, and against itself."""

import math

import numpy as np
import pytest
import torch

from pipeline import InvalidInput, StaticLLMPipeline
from tests.engine.helpers import SAMPLED, TOLERANCE, cold, load, logprob_error, outcome, random_ids
from tests.engine.invariance import REPETITIVE, check_every_position, repetitive_prompt
from tests.engine.test_unsupported import with_config
from tests.support.reference import reference_model

TRAINED = 48
IDS = random_ids(4 * TRAINED)


def shortened(tiny, family, folder):
    return with_config(tiny(family).ir, folder, max_position_embeddings=TRAINED)


@pytest.fixture(scope="module")
def ir(tiny, tmp_path_factory):
    return shortened(tiny, "qwen2", tmp_path_factory.mktemp("short"))


@pytest.fixture(scope="module")
def extended(ir):
    with load(ir, extend_context=True, max_context=len(IDS)) as llm:
        yield llm


def scaled_logits(checkpoint, ids, stretch, sharpen=True):
    config = reference_model(checkpoint).config
    size = config.hidden_size // config.num_attention_heads
    base = config.rope_parameters["rope_theta"] * stretch ** (size / (size - 2))
    model = reference_model(
        checkpoint, rope_parameters={"rope_type": "default", "rope_theta": base}
    )
    factors = (torch.arange(1, len(ids) + 1).log() / math.log(TRAINED)).clamp(min=1)
    for layer in model.model.layers if sharpen else ():
        layer.self_attn.q_proj.register_forward_hook(lambda *call: call[-1] * factors[:, None])
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


@pytest.mark.parametrize(("length", "stretch"), [(49, 3), (96, 3), (97, 7), (192, 7)])
def test_the_base_grows_at_each_doubling_and_queries_sharpen(tiny, extended, length, stretch):
    def error(*scaling):
        return np.abs(ours - scaled_logits(tiny("qwen2").checkpoint, IDS[:length], *scaling)).max()

    ours = extended.logits(IDS[:length])
    assert error(stretch) < TOLERANCE < error(stretch // 2) / 4
    assert length < 2 * TRAINED or error(stretch, False) > 4 * TOLERANCE


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "qwen3.5"])
def test_nothing_changes_within_the_trained_length(tiny, family, tmp_path):
    ir = shortened(tiny, family, tmp_path)
    plain, llm = (
        StaticLLMPipeline(ir, "CPU", speculate=False, extend_context=on) for on in (False, True)
    )
    assert (plain.max_context, llm.max_context) == (TRAINED, 2 * TRAINED)
    assert np.array_equal(llm.logits(IDS[:TRAINED]), plain.logits(IDS[:TRAINED]))
    assert not np.allclose(llm.logits(IDS[: TRAINED + 1])[:-1], plain.logits(IDS[:TRAINED]))


def test_it_is_exact_across_both_switches_and_a_restore(ir, extended, tmp_path):
    check_every_position(extended, IDS)
    prompt, options = repetitive_prompt(40), SAMPLED | REPETITIVE | {"max_new_tokens": 70}
    reply = cold(extended, prompt, **options)
    extended.save(tmp_path / "chat")
    ids = prompt + reply.token_ids[:-1]
    edges = [(39, TRAINED), (TRAINED, 2 * TRAINED), (2 * TRAINED, len(ids))]
    expected = [row for start, end in edges for row in extended.logits(ids[:end])[start:]]
    assert (logprob_error(extended, reply, expected) < 1e-4, reply.tokens_per_step > 1) == (
        True,
        True,
    )

    following = cold(extended, [*ids, 5], **options)
    extended.reset()
    assert extended.restore(tmp_path / "chat").cache_used
    warm = extended.generate([*ids, 5], **options)
    assert (warm.cached_tokens, outcome(warm)) == (len(ids), outcome(following))


def test_it_comes_on_top_of_longrope(tiny):
    plain, llm = load(tiny("phi3").ir), load(tiny("phi3").ir, extend_context=True, max_context=1100)
    for length in (90, 130):
        assert np.array_equal(llm.logits(IDS[:length]), plain.logits(IDS[:length]))
    assert (
        llm.generate(random_ids(1020), max_new_tokens=9, ignore_eos=True).finish_reason == "length"
    )


def test_the_npu_gets_a_table_for_each_step(ir, extended):
    options = {"properties": {"NPUW_DEVICES": "CPU"}, "speculate": False, "self_check": False}
    llm = StaticLLMPipeline(ir, "NPU", max_context=len(IDS), extend_context=True, **options)
    llm.compile_all()
    assert not llm.npu_failed
    for length in (TRAINED, 2 * TRAINED, len(IDS)):
        assert (
            np.abs(llm.logits(IDS[:length]) - extended.logits(IDS[:length])).max() < 2 * TOLERANCE
        )


def test_what_cannot_be_extended_says_so(tiny, ir):
    for model, options, advice in [
        (ir, {"max_context": TRAINED + 1}, "extend_context allows more"),
        (ir, {"max_context": 8 * TRAINED + 1, "extend_context": True}, "at most 384"),
        (tiny("gpt2").ir, {"extend_context": True}, "uses RoPE"),
    ]:
        with pytest.raises(InvalidInput, match=advice):
            StaticLLMPipeline(model, "CPU", **options)
