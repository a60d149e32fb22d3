"""Fitted int4 weights are closer to the original than the nearest values are."""

import numpy as np

from pipeline.core import CORE
from pipeline.ir.weights import find_projections
from pipeline.sources.gptq import round_to_int4
from tests.engine.helpers import random_ids
from tests.engine.variants import edited
from tests.support.plain_openvino import plain_logits


def test_errors_cancel_along_correlated_inputs_also_beside_a_huge_one():
    random = np.random.default_rng(0)
    mixing = random.standard_normal((200, 200)) / np.arange(1, 201)[:, None]
    inputs, unseen = random.standard_normal((2, 2000, 200)) @ mixing
    inputs[0, 7] = 30_000
    weights = random.standard_normal((48, 5, 40)).astype(np.float32)
    weights[0, 0] = 0
    step = np.abs(weights).max(axis=2, keepdims=True) / 7.5 + 1e-9
    nearest = np.round(weights / step).clip(-8, 7) * step

    values, scales = round_to_int4(weights.reshape(48, -1).copy(), inputs.astype(np.float16), 40)
    fitted = values.reshape(weights.shape) * scales[..., None]
    assert (values.min(), values.max()) == (-8, 7)
    ours, theirs = (np.std((w - weights).reshape(48, -1) @ unseen.T) for w in (fitted, nearest))
    assert ours < 0.5 * theirs


def test_an_export_is_fitted_and_keeps_the_format_of_the_npu(tiny, tmp_path):
    import nncf

    def nearest(model):
        options = {"group_size": 64, "backup_mode": nncf.BackupMode.INT8_SYM}
        return nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT4_SYM, **options)

    ids, fitted = random_ids(200), tiny("llama", "int4").ir
    plain, exact = edited(tiny("llama").ir, tmp_path, nearest), plain_logits(tiny("llama").ir, ids)
    assert np.std(plain_logits(fitted, ids) - exact) < 0.95 * np.std(
        plain_logits(plain, ids) - exact
    )
    *layers, _ = find_projections(CORE.read_model(fitted / "openvino_model.xml").get_ordered_ops())
    assert {str(projection.format) for projection in layers} == {"int4 symmetric in groups of 64"}
