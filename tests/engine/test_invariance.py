"""On the CPU, logits do not depend on rows, windows, the cache or speculation: bit for bit."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from numpy._core._multiarray_umath import __cpu_features__ as cpu_features

from pipeline import StaticLLMPipeline
from pipeline.device import block_attention, exactness
from pipeline.graph.spec import GraphForm
from pipeline.ir.nodes import floats
from tests.engine.helpers import SAMPLED, TOLERANCE, cold, load, outcome, random_ids, shapes_of
from tests.engine.invariance import check_default_shapes, check_every_position
from tests.engine.variants import asymmetric, edited, nodes, rewire
from tests.support.plain_openvino import EXACT, plain_logits
from tests.support.recipes import PROJECT

# Kernels choose their order of summation by size, and the usual tiny models are too small to
# show it. With int4 weights the order changes again beyond 4,096 inputs.
WIDE = {
    "hidden_size": 640,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "num_hidden_layers": 1,
}
WIDE_FEED_FORWARD = {"hidden_size": 128, "intermediate_size": 4864, "num_hidden_layers": 1}
FORMATS = ["fp32", "fp16", "int8", "int8 asymmetric", "int4", "int4 asymmetric"]
# No two heads share a key in these, and their projections have biases.
UNGROUPED = [
    "gpt2 fp32",
    "gpt2 int8",
    "gpt2 int4",
    "opt int8 asymmetric",
    "opt int4 asymmetric",
]
EVERY_KIND = FORMATS + [pytest.param(name, marks=pytest.mark.slow) for name in UNGROUPED]
IDS = random_ids(140)


@pytest.fixture(scope="module")
def irs(tiny, tmp_path_factory):
    found = {name: tiny("llama", name, **WIDE).ir for name in ("fp32", "fp16", "int8")}
    found["int4"] = tiny("llama", "int4", **WIDE_FEED_FORWARD).ir
    for bits, sizes in [(8, WIDE), (4, WIDE_FEED_FORWARD)]:
        folder = tmp_path_factory.mktemp("ir")
        found[f"int{bits} asymmetric"] = asymmetric(tiny("llama", **sizes).ir, folder, bits)
        folder = tmp_path_factory.mktemp("ir")
        found[f"opt int{bits} asymmetric"] = asymmetric(tiny("opt").ir, folder, bits)
    for weights in ("fp32", "int8", "int4"):
        found[f"gpt2 {weights}"] = tiny("gpt2", weights).ir
    return found


@pytest.fixture(scope="module")
def usual(irs):
    """``usual(name)`` is a pipeline with the default settings, which is compiled once."""
    return cache(lambda name: load(irs[name]))


@pytest.mark.parametrize("name", EVERY_KIND)
def test_the_default_shapes_agree(irs, usual, name):
    check_default_shapes(usual(name), irs[name])


@pytest.mark.parametrize("name", EVERY_KIND)
def test_the_rewrite_gives_what_the_unchanged_ir_gives(irs, usual, name):
    exact = plain_logits(irs[name], IDS)
    unrounded = load(irs[name], properties={"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0})
    assert np.abs(unrounded.logits(IDS) - exact).max() < 1.5 * TOLERANCE  # these are wider
    # With VNNI the plugin rounds activations by default, for the unchanged IR as for ours.
    rounded = plain_logits(irs[name], IDS, EXACT | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 32})
    ours, theirs = (np.std(logits - exact) for logits in (usual(name).logits(IDS), rounded))
    assert ours < 1.5 * theirs + TOLERANCE / 5


@pytest.mark.parametrize("name", ["int8 asymmetric", "opt int8 asymmetric", "int4 asymmetric"])
@pytest.mark.slow
def test_a_cpu_whose_vnni_kernels_take_no_zero_points(irs, usual, name, monkeypatch):
    default, exact = usual(name).logits(IDS), plain_logits(irs[name], IDS)
    monkeypatch.setattr(GraphForm, "has_vnni", lambda _, weights: weights.symmetric)
    monkeypatch.setattr("pipeline.store.Store.code_hash", lambda *_: "graphs of its own")
    llm = load(irs[name])
    assert np.std(llm.logits(IDS) - exact) < 1.5 * np.std(default - exact) + TOLERANCE / 10
    check_every_position(llm, IDS)


def has_avx_vnni():
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and "avx_vnni" in cpuinfo.read_text("utf-8").split()


LESSER_INSTRUCTION_SETS = {
    "AVX2": cpu_features.get("AVX512F") or has_avx_vnni(),
    "AVX2_VNNI": cpu_features.get("AVX512F") and has_avx_vnni(),
}


@pytest.mark.parametrize("isa", LESSER_INSTRUCTION_SETS)
@pytest.mark.slow
def test_the_default_shapes_agree_when_held_to_an_instruction_set(irs, tmp_path, isa):
    if not LESSER_INSTRUCTION_SETS[isa] or os.environ.get("ONEDNN_MAX_CPU_ISA") == isa:
        pytest.skip(f"this CPU lacks {isa}, or the other tests run with just that")
    held = {"ONEDNN_MAX_CPU_ISA": isa, "OV_CPU_MAX_ISA": isa, "PIPELINE_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "tests.engine.invariance", *irs.values()]
    subprocess.run(command, env=os.environ | held, cwd=PROJECT, check=True)


@pytest.mark.parametrize("name", FORMATS)
def test_other_rows_agree(irs, usual, name):
    default, options = usual(name), SAMPLED | {"max_new_tokens": 10}
    logits, reply = default.logits(IDS), cold(default, IDS, **options)
    for prefill_rows, decode_rows in [(5, 16), (200, 3)]:
        llm = load(irs[name], prefill_rows=prefill_rows, decode_rows=decode_rows)
        assert np.array_equal(llm.logits(IDS), logits)
        assert outcome(cold(llm, IDS, **options)) == outcome(reply)


@pytest.mark.parametrize(("kv", "kv_heads"), [("fp16", 2), ("int8", 4)])
@pytest.mark.slow
def test_every_position_agrees_where_attention_takes_several_calls(tiny, monkeypatch, kv, kv_heads):
    monkeypatch.setattr(block_attention, "_MOST_BLOCKS", 3)
    model = tiny("llama", max_position_embeddings=2**17, num_key_value_heads=kv_heads)
    check_every_position(StaticLLMPipeline(model.ir, "CPU", kv=kv), random_ids(2048))


def test_heads_as_large_as_a_block_agree(tiny):
    model = tiny("llama", head_dim=256, num_hidden_layers=1)
    check_every_position(load(model.ir, decode_rows=8), random_ids(300))


def test_a_row_count_that_computes_other_bits_is_not_used(tiny, tmp_path):
    def differ_in_one_row_and_past_64(model):
        def nudged(query):
            rows = ops.gather(ops.shape_of(model.input("input_ids")), 0, 0)
            rows = ops.multiply(rows, ops.gather(ops.shape_of(model.input("input_ids")), 1, 0))
            odd = ops.logical_or(ops.equal(rows, np.int64(1)), ops.greater(rows, np.int64(64)))
            return ops.multiply(query, ops.select(odd, floats(1 + 2**-22), floats(1)))

        rewire(nodes(model, "ScaledDotProductAttention")[1].input_value(0), nudged)

    ir = edited(tiny("llama").ir, tmp_path, differ_in_one_row_and_past_64)
    llm = load(ir, prefill_rows=128)
    assert (llm.kv_layout().decode_rows in (2, 4, 8, 16, 32), shapes_of(llm).rows[-1] <= 64) == (
        True,
        True,
    )
    check_every_position(llm, IDS)


def test_the_rows_are_tried_once_for_each_cpu(tiny, tmp_path, monkeypatch):
    trials, results = [], exactness._results
    monkeypatch.setattr(exactness, "_results", lambda *given: trials.append(1) or results(*given))

    def tries():
        trials.clear()
        load(tiny("llama").ir, cache_dir=tmp_path)
        return bool(trials)

    assert [tries(), tries()] == [True, False]
    monkeypatch.setenv("DNNL_MAX_CPU_ISA", "another")
    assert [tries(), tries()] == [True, False]


@pytest.mark.parametrize("fault", ["fused differs", "fused fails", "all differ"])
def test_an_attention_model_that_computes_other_bits_is_not_used(tiny, llm, monkeypatch, fault):
    build, ids = block_attention.span_model, random_ids(300)
    expected = llm.logits(ids)

    def faulty(*arguments):
        model, shape = build(*arguments), arguments[-1]
        if shape.kernel != "plain" and fault == "fused fails":
            raise RuntimeError("not enough registers")
        if shape.kernel != "plain" or (
            fault == "all differ" and shape != block_attention._REFERENCE
        ):
            rewire(
                model.get_results()[0].input_value(0), lambda x: ops.multiply(x, floats(1 + 2**-22))
            )
        return ov.Model(model.get_results(), model.get_parameters())

    monkeypatch.setattr(block_attention, "span_model", faulty)
    other = load(tiny("llama").ir)
    assert np.array_equal(other.logits(ids), expected)
    check_every_position(other, ids)
