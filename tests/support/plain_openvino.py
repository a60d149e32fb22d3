"""An IR run as it was exported, with none of our rewriting."""

import numpy as np

from pipeline.core import CORE

EXACT = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
}


def plain_logits(ir, token_ids, properties=EXACT):
    model = CORE.compile_model(ir / "openvino_model.xml", "CPU", properties)
    ids = np.array([token_ids])
    inputs = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.arange(ids.size)[None],
        "beam_idx": np.zeros(1, np.int32),
    }
    names = {name for port in model.inputs for name in port.names}
    return model({name: inputs[name] for name in inputs.keys() & names})["logits"][0]
