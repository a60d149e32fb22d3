"""Fitted int4 weights are closer to the original than the nearest values are."""

import numpy as np
import pytest

from pipeline.core import CORE
from pipeline.ir.weights import find_projections
from pipeline.sources.files import GRAPH
from pipeline.sources.gptq import round_to_int4
from pipeline.sources.quantisation import quantise
from tests.engine.helpers import random_ids
from tests.support.plain_openvino import plain_logits


def test_errors_cancel_along_correlated_inputs():
    random = np.random.default_rng(0)
    mixing = random.standard_normal((200, 200)) / np.arange(1, 201)[:, None]
    mixing[:, 7] *= 10
    inputs, unseen = random.standard_normal((2, 2000, 200)) @ mixing
    weights = random.standard_normal((48, 5, 40)).astype(np.float32)
    weights[0, 0] = 0
    step = np.abs(weights).max(axis=2, keepdims=True) / 7.5 + 1e-9
    nearest = np.round(weights / step).clip(-8, 7) * step

    emphasis = np.where(np.arange(2000) < 3, 100, 1).astype(np.float32)
    matrix = weights.reshape(48, -1).copy()
    values, scales = round_to_int4(matrix, inputs.astype(np.float16), emphasis, 40)
    fitted = values.reshape(weights.shape) * scales[..., None]
    assert (values.min(), values.max()) == (-8, 7)
    ours, theirs = (np.std((w - weights).reshape(48, -1) @ unseen.T) for w in (fitted, nearest))
    assert ours < 0.5 * theirs
    assert np.std((fitted - weights).reshape(48, -1) @ inputs[:3].T) < 0.3 * ours


@pytest.mark.parametrize("family", ["llama", "granite4"])
@pytest.mark.slow
def test_an_export_is_fitted_and_keeps_its_format(tiny, tmp_path, family):
    original, nearest = tiny(family).ir, tiny(family, "int4").ir
    quantise(original / GRAPH, tmp_path / GRAPH, 64)
    texts = [random_ids(200, seed) for seed in range(5)]
    ours, plain, exact = (
        np.array([plain_logits(ir, ids) for ids in texts]) for ir in (tmp_path, nearest, original)
    )
    assert np.std(ours - exact) < np.std(plain - exact)  # random weights leave little to gain
    fitted, before = (
        [p.format for p in find_projections(CORE.read_model(ir / GRAPH).get_ordered_ops())]
        for ir in (tmp_path, nearest)
    )
    assert fitted == before
