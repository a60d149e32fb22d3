import numpy as np
import pytest

from pipeline import StaticLLMPipeline, through_int8
from tests.kv.helpers import cache_of, continuation, relative_error, some_tokens


@pytest.fixture(scope="module")
def open_model(tiny):
    """Heads of 64, as real models have, since the scales cost the same for any size."""
    model = tiny("llama", weights="int8", head_dim=64).ir
    return lambda kv="int8", **options: StaticLLMPipeline(model, "CPU", kv=kv, **options)


@pytest.fixture(scope="module")
def int8(open_model):
    return open_model()


@pytest.fixture(scope="module")
def fp16(open_model):
    return open_model("fp16")


def test_it_takes_at_most_55_percent_of_the_bytes(int8, fp16, tmp_path):
    sizes = []
    for llm in (int8, fp16):
        cache_of(llm, some_tokens(200))
        llm.save(tmp_path / "cache")
        sizes.append([llm.kv_layout().bytes_per_token, (tmp_path / "cache").stat().st_size])
    assert (np.divide(*sizes) <= 0.55).all()


@pytest.mark.parametrize("rows", [1, 7, 128])
def test_logits_do_not_depend_on_the_rows_or_the_window(open_model, int8, rows):
    tokens = some_tokens(int8.kv_layout().windows[0] + 20)
    small_window = open_model(prefill_rows=rows).logits(tokens[:150])
    np.testing.assert_array_equal(small_window, int8.logits(tokens)[:150])


def test_a_reply_is_the_same_warm_or_cold_and_drafted_or_not(open_model, int8):
    prompt = (some_tokens(12) * 100)[: int8.kv_layout().windows[0] - 20]
    # Few tokens to choose from, so that drafts are both accepted and rejected.
    options = {"max_new_tokens": 40, "temperature": 1, "seed": 1, "logprobs": 3}
    options["logit_bias"] = dict.fromkeys(prompt[:2], 50)
    plain = open_model(speculate=False).generate(prompt, **options)
    int8.reset()
    cold = int8.generate(prompt, **options)
    continuation(int8, [*prompt[:101], 5])
    warm = int8.generate(prompt, **options)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 101)
    assert cold.steps < plain.steps
    assert cold.logprobs == warm.logprobs == plain.logprobs


def test_logits_are_close_to_those_of_fp16(int8, fp16):
    tokens = some_tokens(200)
    ours, exact = (llm.logits(tokens).astype(float) for llm in (int8, fp16))
    ours, exact = (rows - np.logaddexp.reduce(rows, 1, keepdims=True) for rows in (ours, exact))
    assert 0 < (np.exp(exact) * (exact - ours)).sum(axis=1).mean() < 0.01


def test_rotation_tames_an_outlier_channel():
    keys = np.random.default_rng(0).normal(size=(50, 64))
    keys[:, 9] = 30
    rotated, plain = (relative_error(through_int8(keys, rotate=r), keys) for r in (True, False))
    assert rotated < plain / 3
