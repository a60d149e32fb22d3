"""The whole NPU profile through the real plugin, against transformers."""

import re
import shutil

import numpy as np
import openvino as ov
import pytest

from pipeline.config import Config
from pipeline.core import CORE
from pipeline.device.call_out import cpu_executor
from pipeline.device.cpu import cpu_profile
from pipeline.device.npu import Npu
from pipeline.device.self_check import self_check
from pipeline.store import Store
from tests.engine.helpers import error_against_transformers
from tests.npu.faults import FAULTS
from tests.npu.helpers import GREEDY, LABEL, WINDOWS, executor_of, files_of, load, random_ids
from tests.support.reference import reference_logits

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_windows")]

SENTENCE = "The quick brown fox jumps over the lazy dog near the quiet river bank."


@pytest.fixture(scope="module")
def real(smollm, small_windows):
    with load(smollm.ir) as llm:
        yield llm


def compiled_parts(llm):
    """How many models the largest blob holds. Those that the CPU compiled each have this header."""
    compiler = executor_of(llm)._load_model.__self__
    return max(compiler.find(s).read_bytes().count(b"<cnndata") for s in executor_of(llm)._models)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def test_the_device_is_reported_truthfully(real):
    assert (real.device, real.device_reason) == (LABEL, None)
    assert 0 < real.device_check.logit_error < 0.03


def test_thirty_layers_fold_into_one(real):
    assert compiled_parts(real) == 3  # with what comes before the layers, and what comes after


def test_a_real_model_matches_transformers(real, smollm):
    ids = real.encode(" ".join([SENTENCE, "Lima is the capital of Peru, on the Pacific."] * 3))
    assert len(ids) > WINDOWS[0]
    ours, expected = map(log_softmax, (real.logits(ids), reference_logits(smollm.checkpoint, ids)))
    assert (np.exp(expected) * (expected - ours)).sum(axis=1).mean() < 0.02  # int8 accounts for it


def test_a_real_reply_across_a_window_a_cache_hit_and_drafts(real, smollm):
    real.reset()
    prompt = real.encode(" ".join([SENTENCE] * 4))[:-3]
    real.generate(prompt[:40], max_new_tokens=1)
    reply = real.generate(prompt, max_new_tokens=30, **GREEDY)
    assert len(prompt) < WINDOWS[0] < real.kv_layout().tokens
    assert reply.cached_tokens >= 40
    assert reply.steps < 15
    expected = reference_logits(smollm.checkpoint, prompt + reply.token_ids[:-1])
    assert reply.token_ids == expected[len(prompt) - 1 :].argmax(axis=1).tolist()


@pytest.mark.parametrize("fault", ["wrong layout", "stale rows"])
def test_the_probe_is_sensitive_enough_for_a_real_model(real, smollm, monkeypatch, fault):
    target, faulty, message = FAULTS[fault]
    monkeypatch.setattr(target, faulty)
    config = Config(smollm.ir, max_context=WINDOWS[-1], prefill_rows=32)
    profile = cpu_profile({"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}, beside_npu=True)
    cpu = cpu_executor(config, Store(), files_of(smollm.ir, profile), profile)
    device = executor_of(real)
    verdict = self_check(
        device.shapes, WINDOWS[0], real.vocabulary_size, lambda: cpu, lambda: device
    )
    assert re.search(message, verdict.failure)


def test_a_sliding_window_model_matches_transformers(tiny):
    model = tiny("mistral", num_hidden_layers=8)
    llm = load(model.ir)
    assert 1 < compiled_parts(llm) <= 4
    prompt = random_ids(50)
    llm.generate(prompt[:37], max_new_tokens=1)
    # Two favoured tokens make a reply that repeats itself, so that drafts are accepted.
    options = GREEDY | {"logit_bias": {7: 30, 8: 30}, "max_new_tokens": WINDOWS[-1]}
    reply = llm.generate(prompt, **options)
    assert reply.cached_tokens == 37
    assert reply.steps < len(reply.token_ids) - 1 == WINDOWS[-1] - len(prompt)
    assert error_against_transformers(llm, model.checkpoint, prompt, reply) < 0.15


def test_without_folding_every_layer_is_compiled(tiny):
    model, unfolded = tiny("mistral", num_hidden_layers=8).ir, {"NPUW_FOLD": False}
    llm = load(model, properties=unfolded, max_context=64, prefill_rows=8, self_check=False)
    assert compiled_parts(llm) > 8


@pytest.mark.parametrize("dequantises", [True, False], ids=["new compiler", "old compiler"])
def test_int4_passes_the_check_under_either_compilers_properties(tiny, monkeypatch, dequantises):
    npu = Npu(compiler_dequantises=dequantises)
    monkeypatch.setattr("pipeline.device.devices.Npu", lambda: npu)
    llm = load(tiny("llama", "int4", hidden_size=128).ir, max_context=64)
    assert llm.device_check.logit_error < 0.02


def test_an_int8_cache_is_saved_and_continues(tiny, tmp_path):
    model = tiny("llama", "int8").ir
    llm, prompt = load(model, kv="int8"), random_ids(70)
    llm.generate(prompt[:60], max_new_tokens=1)
    llm.save(tmp_path / "saved")
    expected = llm.generate(prompt, max_new_tokens=9, **GREEDY)
    assert llm.kv_layout().layers[0].tensors[1].axes[-1] == "tokens"
    llm.reset()
    assert llm.restore(tmp_path / "saved").cache_used
    reply = llm.generate(prompt, max_new_tokens=9, **GREEDY)
    assert (reply.cached_tokens, reply.logprobs) == (60, expected.logprobs)
    with type(llm)(model, "CPU", kv="int8") as cpu:
        assert "computed on the NPU" in cpu.restore(tmp_path / "saved").reason


def test_nf4_passes_the_check(tiny, tmp_path):
    import nncf

    source = tiny("llama", "fp32", hidden_size=128).ir
    folder, graph = shutil.copytree(source, tmp_path / "model"), "openvino_model.xml"
    model = nncf.compress_weights(
        CORE.read_model(source / graph), mode=nncf.CompressWeightsMode.NF4, group_size=-1
    )
    ov.save_model(model, folder / graph)
    llm = load(folder, max_context=64)
    assert llm.kv_layout().weight_formats == ("nf4 symmetric per channel",)
    assert llm.device_check.logit_error < 0.02
