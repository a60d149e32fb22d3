"""Windows that become ready one by one, wide calls, and the CPU beyond the last that has passed."""

import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest

from pipeline import StaticLLMPipeline
from pipeline.device import npu
from pipeline.device.self_check import LOGIT_TOLERANCE
from pipeline.graph.static import BODY
from tests.npu.faults import FAULTS, inject
from tests.npu.helpers import (
    GREEDY,
    LABEL,
    WINDOWS,
    executor_of,
    load,
    logit_error,
    random_ids,
    record_calls,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_windows")]
FIRST, LAST = WINDOWS


@pytest.fixture
def model(tiny):
    return tiny("llama", "int8").ir


@pytest.fixture
def expected(model, cache):
    with StaticLLMPipeline(model, "CPU", cache_dir=cache) as cpu:
        return cpu.logits(random_ids(LAST))


def forget_last_window(model, cache):
    llm = load(model, cache_dir=cache)
    compiler, shapes = executor_of(llm)._load_model.__self__, executor_of(llm).shapes
    for shape in shapes.models(LAST):
        shutil.rmtree(compiler.find(shape).parent)
    llm.close()


def test_a_reply_waits_for_no_larger_window(model, cache, expected, monkeypatch, caplog):
    forget_last_window(model, cache)
    inject(monkeypatch, "hang", from_window=LAST)
    llm, calls = load(model, cache_dir=cache, whole=False), record_calls(monkeypatch)
    llm.generate(random_ids(20), max_new_tokens=5, **GREEDY)
    assert {call.device for call in calls} == {"NPU"}
    assert logit_error(llm.logits(random_ids(LAST)), expected) < 0.02
    assert caplog.text.count("still compiling. Past 64 tokens, the CPU takes over.") == 1

    child = psutil.Process(llm._driver._engine.router.ladder._child.pid)
    llm.close()
    child.wait(10)
    monkeypatch.delenv("NPU_FAULT")
    inject(monkeypatch, "abort", from_window=2 * LAST)
    assert not load(model, "auto", cache_dir=cache).npu_failed  # stopping it was no failure


def test_short_of_memory_a_reply_waits_for_its_window(model, cache, monkeypatch):
    forget_last_window(model, cache)
    monkeypatch.setattr("pipeline.device.routing._SPARE_BYTES", 1 << 60)
    llm, calls = load(model, cache_dir=cache, whole=False), record_calls(monkeypatch)
    llm.generate(random_ids(100), max_new_tokens=2)
    assert {call.device for call in calls} == {"NPU"}


@pytest.mark.parametrize(
    ("fault", "message"), [("abort", "crashed"), ("NaN in the last window", None)]
)
def test_the_cpu_takes_over_from_a_window_that_fails(
    model, cache, expected, monkeypatch, caplog, fault, message
):
    forget_last_window(model, cache)
    with monkeypatch.context() as patch:
        inject(patch, fault, from_window=LAST)
        load(model, cache_dir=cache).close()
    monkeypatch.delattr("pipeline.device.ladder.Ladder._run_child")  # the failure is remembered
    llm, calls = load(model, "auto", cache_dir=cache), record_calls(monkeypatch)
    assert (llm.device, llm.max_context, llm.npu_failed) == (LABEL, LAST, True)
    assert re.search(message or FAULTS[fault][-1], llm.device_reason)

    prompt = random_ids(50)
    reply = llm.generate(prompt, **GREEDY)
    assert len(prompt + reply.token_ids) == LAST + 1
    assert all((call.device == "NPU") == (call.cached < FIRST) for call in calls)
    assert caplog.text.count("Past 64 tokens, the CPU takes over.") == 1
    with StaticLLMPipeline(model, "CPU", cache_dir=cache) as cpu:
        scores = cpu.logits(prompt + reply.token_ids[:-1])[len(prompt) - 1 :]
    assert (scores.max(axis=1) - scores[range(len(scores)), reply.token_ids]).max() < 0.1
    assert logit_error(llm.logits(random_ids(LAST)), expected) < 0.02

    calls.clear()  # a short conversation is the NPU's again, beside a long one
    short, long = llm.generate_many([prompt[5:], random_ids(90)], max_new_tokens=8, **GREEDY)
    assert len(short.token_ids) == len(long.token_ids) == 8
    assert {call.device for call in calls} == {"NPU", "CPU"}


def test_blobs_from_different_processes_share_their_weights(tiny, tmp_path):
    model, ids = tiny("mistral", num_hidden_layers=8).ir, random_ids(LAST)
    with load(model, cache_dir=tmp_path, self_check=False) as llm:
        expected = llm.logits(ids)
    llm = load(model, cache_dir=tmp_path, self_check=False, whole=False)
    llm.generate(ids[:40], max_new_tokens=3, **GREEDY)  # the first window has read the weights
    executor = executor_of(llm)
    assert len(executor._models) == 2
    compiler, weights = executor._load_model.__self__, executor.graphs.weights(BODY)
    (zeros := tmp_path / "zeros.bin").write_bytes(bytes(weights.stat().st_size))
    options = compiler._options
    compiler._options = lambda shape: options(shape) | {"WEIGHTS_PATH": str(zeros)}
    np.testing.assert_array_equal(llm.logits(ids), expected)
    assert len(executor._models) == 4


def test_long_prompts_take_wide_calls_over_about_twice_the_slots_in_use(tiny, monkeypatch):
    monkeypatch.setattr(npu, "_WINDOWS", (256,))
    monkeypatch.setattr(npu, "_ROWS", replace(npu._ROWS, prefill=(32, 256), balance=16))
    model = tiny("llama", max_position_embeddings=4096).ir
    llm, ids = load(model, max_context=2000, prefill_rows=None), random_ids(2000)
    calls = record_calls(monkeypatch)
    found = llm.logits(ids)
    assert [call.rows for call in calls[:8]] == [256] * 7 + [32]
    llm.reset()
    for length in 300, 1030, 1900:
        llm.generate(ids[:length], max_new_tokens=3)
    llm.generate_many([ids[1:700], ids[2:600], ids[3:900]], max_new_tokens=3)
    assert all(call.slots <= 2 * max(call.cached + call.new, 128) + 64 for call in calls)
    with StaticLLMPipeline(model, "CPU") as cpu:
        assert logit_error(found, cpu.logits(ids)) < LOGIT_TOLERANCE / 10


def test_a_window_that_waits_holds_up_no_other_reply_and_a_signal_is_no_failure(
    model, cache, monkeypatch
):
    forget_last_window(model, cache)
    with monkeypatch.context() as patch:
        inject(patch, "hang", from_window=LAST)
        patch.setattr("pipeline.device.routing._SPARE_BYTES", 1 << 60)
        llm = load(model, "auto", cache_dir=cache, whole=False)
        with ThreadPoolExecutor() as pool:
            long = pool.submit(llm.generate, random_ids(100), max_new_tokens=1)
            while llm.kv_layout().tokens < FIRST:
                time.sleep(0.01)
            assert len(llm.generate([5, 6], max_new_tokens=9, **GREEDY).token_ids) == 9
            assert not long.done()
            llm._driver._engine.router.ladder._child.terminate()
            assert len(long.result().token_ids) == 1
    assert not load(model, "auto", cache_dir=cache).npu_failed
