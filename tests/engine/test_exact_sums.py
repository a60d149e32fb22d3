"""After rounding, attention's sums are exact in f32, so that every kernel gives the same bits."""

from typing import get_args

import numpy as np
import openvino.opset13 as ops
import pytest

from pipeline.core import CORE
from pipeline.device.balance import units_of
from pipeline.device.cpu import cpu_profile
from pipeline.graph.rounding import rounding_model
from pipeline.graph.spans import Kernel, SpanShape, span_model
from pipeline.graph.spec import Layer, cache_tensors
from pipeline.ir.nodes import floats
from tests.engine.helpers import TOLERANCE, load, random_ids
from tests.engine.invariance import check_every_position
from tests.engine.variants import edited, nodes, rewire
from tests.support.plain_openvino import plain_logits

SLOTS, ROWS = 256, 4
F32 = {"INFERENCE_PRECISION_HINT": "f32"}


def usual(random, shape):
    return random.standard_normal(shape)


def all_alike(random, shape):
    """Every term has one sign and nearly the largest size, so every sum is nearly the largest."""
    return 1 + 0.01 * random.standard_normal(shape)


def uneven(random, shape):
    """Rows and channels of very different sizes."""
    sizes = 2.0 ** (random.uniform(-6, 1, (*shape[:-1], 1)) + random.uniform(-4, 1, shape[-1]))
    return sizes * random.standard_normal(shape)


def small(random, shape):
    """As a first layer's values can be."""
    return 0.003 * random.standard_normal(shape)


@pytest.mark.parametrize(("kv", "error"), [("fp16", 0.006), ("int8", 0.05)])
@pytest.mark.parametrize("size", [64, 192])
@pytest.mark.parametrize("draw", [usual, all_alike, uneven, small])
def test_every_kernel_gives_the_same_attention_and_it_is_right(draw, size, kv, error):
    form, random = cpu_profile({}).form, np.random.default_rng(0)
    layer = Layer(2, 1, size, size, sliding_window=0, scale=size**-0.5)
    query, key, value = (draw(random, (1, heads, SLOTS, size)).astype("f4") for heads in (2, 1, 1))
    rounding = CORE.compile_model(rounding_model(layer, form, kv, SLOTS), "CPU", F32)
    rounded_query, *new_rows = rounding([query, key, value, units_of(query[0], key[0])]).to_tuple()
    tensors = cache_tensors(0, layer, form, kv)
    inputs = [
        *(t.by_token(rows) for t, rows in zip(tensors, new_rows, strict=True)),
        rounded_query[:, :, :ROWS],
    ]

    results = []
    for kernel in get_args(Kernel):
        shape = SpanShape(ROWS, 1, SLOTS, masked=False, continues=False, ends=True, kernel=kernel)
        model = span_model(layer, form, kv, SLOTS, shape)
        given = [
            array.reshape(port.shape) for array, port in zip(inputs, model.inputs, strict=True)
        ]
        results.append(CORE.compile_model(model, "CPU", F32 | shape.properties)(given)[0])
    assert all(np.array_equal(result, results[0]) for result in results)

    weights = np.exp(layer.scale * query[0, :, :ROWS].astype("f8") @ key[0, 0].T)
    expected = (weights @ value[0, 0] / weights.sum(-1, keepdims=True)).reshape(results[0].shape)
    assert np.linalg.norm(results[0] - expected) < error * np.linalg.norm(expected)


def test_huge_channels_in_queries_and_keys_cost_no_precision(tiny, tmp_path):
    def unbalance(model):
        """The scores stay as they were."""
        for attention in nodes(model, "ScaledDotProductAttention"):
            sizes = np.ones(attention.get_input_partial_shape(0)[3].get_length())
            sizes[:2] = 256, 1 / 256
            rewire(attention.input_value(0), lambda x, by=sizes: ops.multiply(x, floats(by)))
            new_key = attention.input_value(1).get_node().input_value(1)  # it joins the old ones
            rewire(new_key, lambda x, by=sizes: ops.multiply(x, floats(1 / by)))

    ir, ids = tiny("llama", num_key_value_heads=4).ir, random_ids(100)
    llm = load(edited(ir, tmp_path, unbalance))
    assert np.abs(llm.logits(ids) - plain_logits(ir, ids)).max() < TOLERANCE
    check_every_position(llm, ids)
