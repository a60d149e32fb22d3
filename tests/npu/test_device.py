"""For a machine with an Intel NPU: python -m pytest -m npu"""

import numpy as np
import pytest

from pipeline import StaticLLMPipeline
from pipeline.device.npu import find_npu, npu_profile
from tests.npu.helpers import GREEDY

NPU = find_npu()
pytestmark = [pytest.mark.npu, pytest.mark.skipif(NPU is None, reason="needs an Intel NPU")]

FACT = "The secret word is marmalade. "
FILLER = "The river runs past the old mill, and the miller counts his sacks of flour. "


@pytest.fixture(scope="module")
def llm(smollm):
    with StaticLLMPipeline(smollm.ir, "NPU", self_check="again") as llm:
        llm.compile_all()
        yield llm


def test_the_self_check_passes(llm):
    assert (llm.device, llm.device_check.failure) == ("NPU", None)


def test_the_cache_can_be_allocated_by_the_driver():
    array = npu_profile(NPU, {}).allocate((1, 3, 64, 1024), "float16")
    assert array.flags.c_contiguous and array.flags.writeable and not array.any()


@pytest.mark.parametrize("repeats", [2, 60, 250])
def test_logits_follow_the_cpus_in_every_window(llm, smollm, repeats):
    ids = llm.encode(FACT + FILLER * repeats + "The secret word is")
    with StaticLLMPipeline(smollm.ir, "CPU") as cpu:
        agreement = llm.logits(ids).argmax(axis=1) == cpu.logits(ids).argmax(axis=1)
    assert np.mean(agreement) > 0.9


def test_a_reply_across_a_window_a_cache_hit_and_drafts(llm):
    ids = llm.encode(FILLER * 80)
    llm.generate(ids[:900], max_new_tokens=1)
    reply = llm.generate(ids[:1000], max_new_tokens=60, **GREEDY)
    assert (reply.cached_tokens, reply.token_ids) == (900, ids[1000:1060])
    assert reply.steps < 30
