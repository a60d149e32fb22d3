"""Threads, bad arguments and damaged models give a right answer or a clear error."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import numpy as np
import openvino.opset13 as ops
import pytest

from pipeline import (
    DeviceUnavailable,
    InvalidInput,
    NumericalError,
    PipelineError,
    StaticLLMPipeline,
)
from pipeline.decoding.options import Keywords, Options
from pipeline.ir.nodes import floats
from tests.engine.helpers import CONTEXT, GREEDY, SAMPLED, cold, load, outcome, random_ids
from tests.engine.variants import edited, nodes, rewire
from tests.support.checkpoints import VOCABULARY_SIZE

SHORT = SAMPLED | {"max_new_tokens": 10}


def test_threads_share_a_pipeline(llm, plain):
    prompts = [random_ids(20 + 9 * index, seed=index % 3) for index in range(12)]

    def use(prompt):
        llm.prepare(prompt)
        return outcome(llm.generate(prompt, **SHORT))

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(use, prompts))
    assert replies == [outcome(cold(plain, prompt, **SHORT)) for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model", None),
        ("device", "GPU"),
        ("weights", "int3"),
        ("max_context", 0),
        ("max_context", 10**6),
        ("max_context", 64.0),
        ("prefill_rows", -1),
        ("prefill_rows", True),
        ("decode_rows", 10**6),
        ("decode_rows", "4"),
        ("speculate", "no"),
        ("kv", "int4"),
        ("cache_dir", 5),
        ("properties", ["PERF_COUNT"]),
        ("properties", {1: 2}),
        ("spare_cache_mb", -1),
    ],
)
def test_a_bad_argument_is_named(tiny, name, value):
    with pytest.raises(InvalidInput, match=name):
        StaticLLMPipeline(**{"model": tiny("llama").ir, "device": "CPU", name: value})


def test_numpy_integers_are_whole_numbers(tiny, llm):
    other = load(tiny("llama").ir, max_context=np.int64(CONTEXT), prefill_rows=np.int32(4))
    assert np.array_equal(other.logits([5, 6]), llm.logits([5, 6]))


def test_every_option_is_a_typed_keyword():
    assert list(Keywords.__annotations__) == [field.name for field in fields(Options)]


@pytest.mark.parametrize("name", ["CACHE_DIR", "NUM_STREAMS", "INFERENCE_NUM_THREADS"])
def test_properties_for_speed_do_not_disturb_the_call_outs(tiny, plain, tmp_path, name):
    properties = {name: str(tmp_path) if name == "CACHE_DIR" else 1 + (name == "NUM_STREAMS")}
    for _ in range(2):
        reply = load(tiny("llama").ir, properties=properties).generate([5, 6], **SHORT)
        assert reply.token_ids == cold(plain, [5, 6], **SHORT).token_ids


def test_an_unknown_property_is_named(tiny):
    with pytest.raises(InvalidInput, match="NO_SUCH_PROPERTY"):
        load(tiny("llama").ir, properties={"NO_SUCH_PROPERTY": 1}).generate([5])


@pytest.mark.parametrize("name", ["on_progress", "cancel", "temprature"])
def test_a_bad_keyword_of_generate_is_named(llm, name):
    with pytest.raises(InvalidInput, match=name):
        llm.stream([5], **{name: 1})


def test_a_closed_pipeline_says_so(tiny):
    with load(tiny("llama").ir) as llm:
        stream = llm.stream([5])
    with pytest.raises(PipelineError, match="closed"):
        next(stream)


def test_a_call_that_fails_on_the_device_is_explained_and_loses_nothing(llm, plain):
    def fail(*arguments):
        raise RuntimeError("Exception from somewhere.cpp:1:\ndevice lost")

    llm.generate([5, 6, 7], max_new_tokens=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.device.block_attention.infer", fail)
        with pytest.raises(DeviceUnavailable, match="in a call: device lost"):
            llm.generate([5, 6, 7, 8])
    reply = llm.generate([5, 6, 7, 8], **SHORT)
    assert (reply.cached_tokens, outcome(reply)) == (3, outcome(cold(plain, [5, 6, 7, 8], **SHORT)))


def test_a_mistyped_copy_back_end_is_named(tiny, monkeypatch):
    monkeypatch.setenv("KVCOPY_BACKEND", "fast")
    with pytest.raises(InvalidInput, match="KVCOPY_BACKEND"):
        load(tiny("llama").ir)


def test_ids_beyond_the_vocabulary_are_never_sampled(tiny, tmp_path):
    def favour_the_last_id(model):
        bonus = floats([0] * (VOCABULARY_SIZE - 1) + [100])
        rewire(model.get_results()[0].input_value(0), lambda logits: ops.add(logits, bonus))

    llm = load(edited(tiny("llama").ir, tmp_path, favour_the_last_id))
    assert llm.logits([5]).argmax() >= llm.vocabulary_size
    for options in (GREEDY, SAMPLED):
        assert max(llm.generate([5], max_new_tokens=20, **options).token_ids) < llm.vocabulary_size


POISON = 301


def poisoning(value):
    """Puts ``value`` into one channel of the first attention's result, for one token."""

    def edit(model):
        attention = nodes(model, "ScaledDotProductAttention")[0]
        later = model.get_ordered_ops()
        later = later[[node.get_name() for node in later].index(attention.get_name()) :]
        projection = next(node for node in later if node.get_type_name() == "MatMul")
        (lookup,) = (n for n in nodes(model, "Gather") if "embed_tokens" in n.get_friendly_name())
        ids = ops.unsqueeze(ops.convert(lookup.input_value(1), "f32"), 2)
        channel = np.zeros(projection.get_input_shape(1)[1], np.float32)
        channel[3] = 1e30
        huge = ops.select(ops.equal(ids, floats(POISON)), floats(channel), floats(0))
        poison = ops.multiply(huge, huge)  # overflows as the model runs; no constant is at fault
        if np.isnan(value):
            poison = ops.multiply(poison, ops.subtract(ids, floats(POISON)))
        rewire(projection.input_value(0), lambda mixed: ops.add(mixed, poison))

    return edit


@pytest.mark.parametrize("weights", [None, "int8", "int4"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.slow
def test_values_that_are_not_finite_raise_and_leave_no_trace(tiny, tmp_path, weights, value):
    llm = load(edited(tiny("llama", weights).ir, tmp_path, poisoning(value)))
    options = GREEDY | {"max_new_tokens": 1}
    expected = outcome(llm.generate([5, 6], **options))
    for use in (llm.generate, llm.logits):
        with pytest.raises(NumericalError):
            use([5, 6, 7, POISON, 8])
        assert outcome(llm.generate([5, 6], **options)) == expected


def test_damaged_int8_weights_raise(tiny, tmp_path):
    def damage(model):
        query = nodes(model, "ScaledDotProductAttention")[0].input_value(0)
        rewire(query, lambda value: ops.multiply(value, floats(np.nan)))

    with pytest.raises(NumericalError):
        load(edited(tiny("llama", "int8").ir, tmp_path, damage)).generate([5])
