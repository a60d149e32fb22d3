"""Sequences that share a window, and drafts that share a position, through the plugin."""

from functools import partial

import numpy as np
import pytest

from pipeline.device.inline import InlineExecutor
from tests.engine.invariance import check_alternatives
from tests.npu.helpers import GREEDY, WINDOWS, load, random_ids

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_windows")]


def scores(reply):
    return [[each.logprob for each in entry.top] for entry in reply.logprobs]


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_each_sequence_sees_only_its_own_tokens(tiny, cache, monkeypatch, family):
    llm = load(tiny(family, "int8").ir, cache_dir=cache, self_check=False)
    lengths = (3, 9, 20, 31, 50, 100)  # which together outgrow the largest window
    prompts = [np.random.default_rng(n).integers(3, 300, n).tolist() for n in lengths]
    options = GREEDY | {"max_new_tokens": 12, "logit_bias": {67: 100}}
    expected = [llm.reset() or llm.generate(prompt, **options) for prompt in prompts]
    llm.reset()
    shared, run = [], InlineExecutor.run

    def recording(executor, call):
        shared.append((len(call.parts), sum(len(part.cache.tokens) for part in call.parts)))
        run(executor, call)

    monkeypatch.setattr(InlineExecutor, "run", recording)
    monkeypatch.delattr("pipeline.device.ladder.Ladder._run_child")
    for reply, alone in zip(llm.generate_many(prompts, **options), expected, strict=True):
        np.testing.assert_allclose(scores(reply), scores(alone), atol=0.02)
    assert max(shared)[0] >= 4
    assert WINDOWS[0] < max(tokens for parts, tokens in shared if parts > 1) <= WINDOWS[-1]


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_an_alternative_sees_only_the_chain_before_it(tiny, cache, family):
    llm = load(tiny(family, "int8").ir, cache_dir=cache, self_check=False)
    check_alternatives(llm, random_ids(90), partial(np.testing.assert_allclose, atol=0.05))
