"""The protection for fp16, under an emulator that rounds the result of every operation."""

import shutil

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from pipeline import NumericalError
from pipeline.core import CORE
from pipeline.device.executor import Call, Part
from pipeline.ir.nodes import floats, of_type, redirect
from tests.npu.emulator import emulated, unprotected
from tests.npu.helpers import random_ids
from tests.support.reference import reference_logits

TOLERANCE = 0.25  # in logits, whose standard deviation is about 2
SHAPES = {"max_context": 128, "prefill_rows": 64}


# Two RoPE bases and norms of heads; LongRoPE on both sides of its switch; learned positions and
# LayerNorm; factors on the residual stream.
@pytest.mark.parametrize(
    ("family", "length"),
    [("gemma3", 70), ("phi3", 96), ("phi3", 97), ("opt", 70), ("gpt2", 70), ("granite", 70)],
)
def test_a_family_matches_transformers_in_fp16(tiny, family, length):
    model, ids = tiny(family), random_ids(length)
    engine, _ = emulated(model.ir, **SHAPES)
    assert abs(engine.all_logits(ids) - reference_logits(model.checkpoint, ids)).max() < TOLERANCE


def test_an_int8_cache_loses_nothing_more_in_fp16(tiny):
    exact, rounded = (
        emulated(tiny("llama").ir, rounding=r, kv="int8", **SHAPES)[0].all_logits(random_ids(99))
        for r in (False, True)
    )
    assert np.sqrt(np.mean(np.square(exact - rounded))) < 0.05


def test_a_residual_stream_beyond_fp16_is_held(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama").ir, tmp_path / "model")
    model = CORE.read_model(tiny("llama").ir / "openvino_model.xml")
    down = next(
        n for n in of_type(model.get_ordered_ops(), "MatMul") if "down_proj" in n.friendly_name
    )
    weights = down.input_value(1).get_node()
    redirect(weights, ops.multiply(weights, floats(40_000)))
    ov.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)

    ids = random_ids(64)
    with unprotected() as store:
        engine, largest = emulated(folder, rounding=False, store=store, **SHAPES)
        exact = engine.all_logits(ids)
        with pytest.raises(NumericalError):
            emulated(folder, store=store, **SHAPES)[0].all_logits(ids)
    projected = max(size for node, size in largest.items() if "down_proj" in node.friendly_name)
    assert projected > float(np.finfo(np.float16).max)
    assert abs(emulated(folder, **SHAPES)[0].all_logits(ids) - exact).max() < TOLERANCE


def test_positions_past_2048_are_right(tiny):
    model = tiny("llama", max_position_embeddings=4096).ir

    def last_logits(**arguments):
        executor = emulated(model, max_context=4096, **arguments)[0].executor
        cache = executor.new_cache(4096)
        cache.tokens = [0] * 4088
        executor.run(Call([Part(cache, random_ids(8), num_logits=8)], rows=8, length=4096))
        return np.array([each.copy() for each in executor.logits(range(8))])

    with unprotected() as store:
        exact = last_logits(rounding=False, store=store)
        assert abs(last_logits(store=store) - exact).max() > 2 * TOLERANCE
    assert abs(last_logits() - exact).max() < TOLERANCE
