"""On the CPU, logits do not depend on rows, windows, the cache or speculation: bit for bit."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from pipeline import StaticLLMPipeline
from tests.engine.helpers import SAMPLED, TOLERANCE, cold, load, outcome, random_ids, shapes_of
from tests.engine.invariance import check_default_shapes
from tests.engine.variants import asymmetric
from tests.support.plain_openvino import plain_logits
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
WITH_BIASES = ["gpt2 int8", "opt int8 asymmetric"]
IDS = random_ids(140)


@pytest.fixture(scope="module")
def irs(tiny, tmp_path_factory):
    found = {name: tiny("llama", name, **WIDE).ir for name in ("fp32", "fp16", "int8")}
    found["int4"] = tiny("llama", "int4", **WIDE_FEED_FORWARD).ir
    for bits, sizes in [(8, WIDE), (4, WIDE_FEED_FORWARD)]:
        folder = tmp_path_factory.mktemp("ir")
        found[f"int{bits} asymmetric"] = asymmetric(tiny("llama", **sizes).ir, folder, bits)
    found["gpt2 int8"] = tiny("gpt2", "int8").ir
    found["opt int8 asymmetric"] = asymmetric(tiny("opt").ir, tmp_path_factory.mktemp("ir"), 8)
    return found


@pytest.mark.parametrize("name", FORMATS + WITH_BIASES)
def test_the_default_shapes_agree(irs, name):
    check_default_shapes(irs[name])


@pytest.mark.parametrize("name", FORMATS + WITH_BIASES)
def test_the_rewrite_gives_what_the_unchanged_ir_gives(irs, name):
    assert np.abs(load(irs[name]).logits(IDS) - plain_logits(irs[name], IDS)).max() < TOLERANCE


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="this CPU has no more than AVX2"
)
def test_the_default_shapes_agree_when_held_to_avx2(irs, tmp_path):
    held = {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2", "PIPELINE_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "tests.engine.invariance", *irs.values()]
    subprocess.run(command, env=os.environ | held, cwd=PROJECT, check=True)


@pytest.mark.parametrize("name", FORMATS)
def test_other_rows_agree(irs, name):
    default, options = load(irs[name]), SAMPLED | {"max_new_tokens": 10}
    logits, reply = default.logits(IDS), cold(default, IDS, **options)
    for prefill_rows, decode_rows in [(80, 3), (5, 16), (128, 1)]:
        llm = load(irs[name], prefill_rows=prefill_rows, decode_rows=decode_rows)
        if "int8" not in name and prefill_rows > 80:  # floating-point kernels change their order
            assert np.abs(llm.logits(IDS) - logits).max() < 0.02
        else:
            assert np.array_equal(llm.logits(IDS), logits)
            assert outcome(cold(llm, IDS, **options)) == outcome(reply)


@pytest.mark.parametrize("weights", ["fp32", "int8"])
def test_every_window_agrees(tiny, weights):
    llm = StaticLLMPipeline(tiny("llama", weights, max_position_embeddings=2**17).ir, "CPU")
    runner, expected = llm._runner, llm.logits(IDS)
    for window in shapes_of(llm).windows[1:]:
        # Only the first rows are computed, in the window that the whole sequence needs.
        rows = runner.all_logits(IDS + [5] * (min(window, llm.max_context) - len(IDS)))
        assert all(np.array_equal(row, next(rows)) for row in expected), window
        assert runner.cache.window == window
