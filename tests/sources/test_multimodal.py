"""The text model of a multimodal checkpoint, and of the IR that optimum-intel makes of one."""

import warnings

import numpy as np
import pytest

from pipeline import InvalidInput
from tests.engine.helpers import TOLERANCE, load, random_ids
from tests.support.models import multimodal_model
from tests.support.reference import reference_logits

IDS = random_ids(60)
SMALL = {"hidden_size": 32, "intermediate_size": 32}
VISION = SMALL | {"num_hidden_layers": 1, "num_attention_heads": 2}
SETTINGS = {
    "gemma3": {"vision_config": VISION | {"image_size": 28}, "mm_tokens_per_image": 1},
    "gemma4": {
        "vision_config": VISION
        | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}
    },
    "qwen3.5": {"vision_config": SMALL | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}},
}


@pytest.mark.parametrize("family", SETTINGS)
@pytest.mark.slow
def test_both_give_the_logits_of_the_text_model(tiny, get, family):
    with warnings.catch_warnings(action="ignore"):
        _, exported, ready = multimodal_model(family, SETTINGS[family])
    expected = reference_logits(tiny(family).checkpoint, IDS)
    for ir in (exported, ready):
        llm = load(ir, speculate=False)
        assert np.abs(llm.logits(IDS) - expected).max() < TOLERANCE
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(InvalidInput, match="Images"):
        llm.generate([{"role": "user", "content": [picture]}])


@pytest.mark.slow
def test_a_multimodal_checkpoint_is_sent_to_the_exporter(get, exports):
    get(multimodal_model("gemma3", SETTINGS["gemma3"])[0], "int4")
    assert exports == [("int4", 64)]
