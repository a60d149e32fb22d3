"""device="NPU+CPU", and the features that either device must serve."""

import json

import numpy as np
import pytest

from pipeline import InvalidInput, StaticLLMPipeline
from pipeline.api import recording_copies
from pipeline.device.self_check import LOGIT_TOLERANCE
from pipeline.engine.sequence import Sequence
from tests.npu.helpers import GREEDY, LABEL, load, logit_error, random_ids, record_calls
from tests.support.eagle3 import exported_head

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_windows")]
EITHER = pytest.mark.parametrize("device", ["NPU", "NPU+CPU"])


@pytest.fixture
def model(tiny):
    return tiny("llama", "int8").ir


def scores(entries):
    return [entry.chosen.logprob for entry in entries]


def test_prompts_go_to_the_npu_and_replies_and_short_turns_to_the_cpu(model, cache, monkeypatch):
    llm, calls = load(model, "npu+cpu", cache_dir=cache), record_calls(monkeypatch)
    assert llm.device == f"{LABEL}+CPU"
    chat = []
    for new, device in (40, "NPU"), (3, "CPU"), (30, "NPU"):
        chat, _ = chat + random_ids(new), calls.clear()
        with recording_copies() as copies:
            reply = llm.generate(chat, max_new_tokens=6, **GREEDY)
        assert len(chat) - reply.cached_tokens <= new + 1
        assert all(c.device == (device if c.cached < len(chat) else "CPU") for c in calls)
        assert {copy.kind for copy in copies} == {"prefill", "decode"}  # no cache is rebuilt
        chat += reply.token_ids


@pytest.mark.parametrize(
    ("family", "kv"), [("llama", "fp16"), ("llama", "int8"), ("mistral", "fp16")]
)
def test_logits_stay_within_the_bound_as_rows_go_to_and_fro(tiny, cache, monkeypatch, family, kv):
    model, ids = tiny(family, "int8").ir, random_ids(120)
    llm = load(model, "NPU+CPU", cache_dir=cache, kv=kv, self_check=False)
    with StaticLLMPipeline(model, "CPU", kv=kv) as cpu:
        expected = cpu.logits(ids)
    found, ends = [], (40, 42, 45, 90, 91, 120)  # long steps are the NPU's, short ones the CPU's
    sample = Sequence.sample
    monkeypatch.setattr(Sequence, "sample", lambda s, x: found.append(x.copy()) or sample(s, x))
    for end in ends:
        llm.generate(ids[:end], max_new_tokens=1)
    assert logit_error(np.array(found), expected[np.array(ends) - 1]) < LOGIT_TOLERANCE / 4


def test_a_saved_conversation_continues_only_on_the_same_devices(model, cache, tmp_path):
    llm, ids = load(model, "NPU+CPU", cache_dir=cache), random_ids(100)
    llm.generate(ids[:60], max_new_tokens=1)
    llm.save(tmp_path / "saved")
    expected = llm.generate(ids, max_new_tokens=5, **GREEDY)
    llm.reset()
    assert llm.restore(tmp_path / "saved").cache_used
    reply = llm.generate(ids, max_new_tokens=5, **GREEDY)
    assert (reply.cached_tokens, reply.logprobs) == (60, expected.logprobs)
    with StaticLLMPipeline(model, "CPU", cache_dir=cache) as cpu:
        assert "computed on the NPU+CPU" in cpu.restore(tmp_path / "saved").reason


@EITHER
def test_batches_scores_schemas_and_a_draft_model(model, cache, monkeypatch, device):
    llm = load(model, device, cache_dir=cache, draft=model)
    prompts = [random_ids(n)[::-1] for n in (2, 20, 45, 70)]
    options = GREEDY | {"max_new_tokens": 10, "logit_bias": {67: 100}, "prompt_logprobs": 0}
    with StaticLLMPipeline(model, "CPU", cache_dir=cache) as cpu:
        expected = cpu.generate_many(prompts, **options)
    for ours, theirs in zip(llm.generate_many(prompts, **options), expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        np.testing.assert_allclose(scores(ours.logprobs), scores(theirs.logprobs), atol=0.1)
        np.testing.assert_allclose(
            scores(ours.prompt_logprobs), scores(theirs.prompt_logprobs), atol=0.1
        )

    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    reply = llm.generate(random_ids(40), json_schema=schema | {"additionalProperties": False})
    assert json.loads(reply.text)["a"] in (True, False)

    if device == "NPU":
        llm._driver._engine.sources.predictor.cost = 0.01  # as if it were a small one
        calls = record_calls(monkeypatch)
        reply = llm.generate(random_ids(20), max_new_tokens=40, **GREEDY)
        assert reply.steps < 25
        assert {call.device for call in calls} == {"NPU", "CPU"}


def test_a_draft_head_serves_after_the_npus_prefill_and_says_why_not_on_the_npu(
    tiny, cache, caplog
):
    caplog.set_level("DEBUG", "pipeline")
    model, head = tiny("llama", "int8").ir, exported_head() / "ir"
    llm = load(model, "NPU+CPU", cache_dir=cache, draft=head)
    engine = llm._driver._engine
    engine.sources.predictor.cost, engine.sources.predictor.usual_chance = 0, 0.9
    llm.generate(random_ids(40), max_new_tokens=20, **GREEDY)
    assert engine._last_drafter._chain
    assert "goes on without" not in caplog.text
    with pytest.raises(InvalidInput, match=r"hidden states.*NPU\+CPU"):
        load(model, cache_dir=cache, draft=head)


def test_rows_go_to_and_fro_where_the_cpus_ring_has_wrapped(tiny, monkeypatch):
    monkeypatch.setattr("pipeline.device.kv_cache.ROLLBACK_TOKENS", 16)
    monkeypatch.setattr("pipeline.device.npu._WINDOWS", (1024,))
    model, ids = tiny("mistral", max_position_embeddings=1024).ir, random_ids(900)
    llm = load(model, "NPU+CPU", max_context=1000, prefill_rows=100, self_check=False)
    with StaticLLMPipeline(model, "CPU") as cpu:
        expected = cpu.logits(ids)
    found, ends, sample = [], (300, 303, 590, 600, 900), Sequence.sample
    monkeypatch.setattr(Sequence, "sample", lambda s, x: found.append(x.copy()) or sample(s, x))
    for end in ends:
        reply = llm.generate(ids[:end], max_new_tokens=1)
    assert reply.cached_tokens == 600
    assert llm._driver._engine.caches.latest.layers[0].first > 0
    assert logit_error(np.array(found), expected[np.array(ends) - 1]) < LOGIT_TOLERANCE / 4
