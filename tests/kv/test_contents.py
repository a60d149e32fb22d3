import numpy as np
import pytest

from pipeline import StaticLLMPipeline, through_int8
from pipeline.api.contents import contents_of
from pipeline.device.kv_cache import KVCache, LayerCache
from pipeline.graph.spec import CacheTensor
from tests.kv.helpers import (
    SHORT_ROLLBACK,
    STABLE_MODEL,
    cache_of,
    continuation,
    relative_error,
    some_tokens,
)
from tests.support.reference import reference_model


@pytest.mark.parametrize(("family", "kv_heads"), [("gpt2", 4), ("opt", 4), ("llama", 2)])
def test_the_cache_equals_past_key_values(tiny, family, kv_heads):
    import torch

    model, prompt = tiny(family), some_tokens(40)
    for kv, tolerance in (("fp16", 2e-3), ("int8", 3e-2)):
        llm = StaticLLMPipeline(model.ir, "CPU", kv=kv)
        tokens = prompt + continuation(llm, prompt, tokens=4).token_ids[:-1]
        with torch.no_grad():
            output = reference_model(model.checkpoint)(torch.tensor([tokens]), use_cache=True)
        for ours, theirs in zip(llm.kv_cache(), output.past_key_values.layers, strict=True):
            for actual, expected in zip(ours, (theirs.keys, theirs.values), strict=True):
                assert actual.shape == expected.shape == (1, kv_heads, 43, 16)
                assert relative_error(actual, expected.numpy()) < tolerance


@pytest.mark.parametrize("kv", ["fp16", "int8"])
def test_the_arrays_are_read_only_and_stay_as_they_were(kv):
    llm = StaticLLMPipeline(STABLE_MODEL, "CPU", kv=kv, max_context=256)
    assert np.shape(llm.kv_cache()) == (2, 2, 1, 2, 0, 8)
    before = cache_of(llm, some_tokens(256))  # a full block, where a slice needs no copy
    layers = llm.kv_cache()
    assert not any(array.flags.writeable for pair in layers for array in pair)
    cache_of(llm, some_tokens(20, seed=1))
    llm.reset()
    llm.close()
    np.testing.assert_array_equal(layers, before)


def test_through_int8_rounds_as_an_int8_cache_does():
    fp16, int8 = (
        cache_of(StaticLLMPipeline(STABLE_MODEL, "CPU", kv=kv, max_context=128), some_tokens(100))
        for kv in ("fp16", "int8")
    )
    # Only the first layer has the same input in both.
    for exact, held, rotate in zip(fp16[0], int8[0], (True, False), strict=True):
        step = np.abs(held).max(axis=-1, keepdims=True) / 127
        assert (np.abs(through_int8(held, rotate=rotate) - held) / step).max() < 0.001
        # Rounding to fp16 first sends a few values to the neighbouring step.
        assert (np.abs(through_int8(exact, rotate=rotate) - held) / step < 0.1).mean() > 0.8


def test_transposed_values_come_back_in_the_usual_order():
    rows = np.arange(24, dtype=np.float16).reshape(1, 2, 4, 3)
    tensors = [CacheTensor(0, role, 2, 3, "float16", role == "value") for role in ("key", "value")]
    layer = LayerCache(tensors, 0, [rows, rows.swapaxes(2, 3).copy()])
    [(key, value)] = contents_of(KVCache([layer], [5, 6]).snapshot())
    np.testing.assert_array_equal(key, rows[:, :, :2])
    np.testing.assert_array_equal(value, key)


def test_a_sliding_window_layer_gives_its_last_rows(tiny, monkeypatch):
    def layers():
        llm = StaticLLMPipeline(tiny("gemma3").ir, "CPU")
        continuation(llm, some_tokens(600), tokens=1)
        return llm.kv_cache()

    whole = layers()
    monkeypatch.setattr(*SHORT_ROLLBACK)
    for ours, all_rows, count in zip(layers(), whole, [256, 256, 600, 256], strict=True):
        assert np.shape(all_rows)[3] == 600
        np.testing.assert_array_equal(ours, np.array(all_rows)[:, :, :, -count:])
