"""A recurrent state cannot be cut back, so reuse goes by its checkpoints."""

from pathlib import Path

import pytest

from pipeline import InvalidInput
from pipeline.api import cache_file
from pipeline.device.recurrent_state import MOST_CHECKPOINTS
from tests.engine.helpers import SAMPLED, cold, engine_of, load, outcome, random_ids
from tests.support.checkpoints import CORPUS

SHORT = SAMPLED | {"max_new_tokens": 6}
LINES = CORPUS.strip().splitlines()


@pytest.fixture(scope="module", params=["qwen3.5", "granite4", "lfm2"])
def pair(request, tiny):
    """A pipeline, and one for the replies that it should give."""
    ir = tiny(request.param).ir
    with load(ir, spare_cache_mb=4) as llm, load(ir, speculate=False) as fresh:
        yield llm, fresh


def computed(pair, prompt):
    """How many of the prompt's tokens went through the model."""
    llm, fresh = pair
    reply = llm.generate(prompt, **SHORT)
    assert outcome(reply) == outcome(cold(fresh, prompt, **SHORT))
    return reply.prompt_tokens - reply.cached_tokens


def chat_of(*texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def test_a_turn_a_retry_and_an_edit_pay_only_for_what_is_new(pair):
    llm, _ = pair
    llm.reset()
    first, second = chat_of(*LINES[:2]), chat_of(*LINES[:4])
    assert computed(pair, first) == len(llm.encode(first))
    assert computed(pair, first) == 1
    assert computed(pair, second) == len(llm.encode(second)) - len(llm.encode(first)) + 1
    assert computed(pair, second) == 1
    for edited in (chat_of(*LINES[:3], "The sea"), chat_of(LINES[0], "The sea")):
        assert computed(pair, edited) == len(llm.encode(edited[-1:])) + 1
    # The longer chat was set aside, with its checkpoints.
    assert computed(pair, second) <= len(llm.encode(second[-1:])) + 1


def test_a_long_prompt_is_reused_from_near_where_it_changes(pair):
    pair[0].reset()
    document = random_ids(540)
    computed(pair, document)
    assert computed(pair, [*document[:530], 7, 8]) == 532 - 512
    assert computed(pair, [*document[:530], 9]) == 1  # the two before have parted there
    assert computed(pair, [*document[:300], 7]) == 301 - 256


def test_requests_that_arrive_together_compute_their_common_beginning_once(pair, calls):
    llm, fresh = pair
    prompts = [random_ids(100) + random_ids(5, seed) for seed in (1, 2, 3)]
    expected = [outcome(cold(fresh, prompt, **SHORT)) for prompt in prompts]
    llm.reset()
    replies = llm.generate_many(prompts, **SHORT)
    assert list(map(outcome, replies)) == expected
    assert sorted(reply.cached_tokens for reply in replies) == [0, 100, 100]


def test_checkpoints_are_few_and_a_saved_file_keeps_a_retry_short(pair, tmp_path):
    llm, _ = pair
    llm.reset()
    ids = []
    for turn in range(12):
        ids += random_ids(20, turn)
        ids += llm.generate(ids, **SHORT).token_ids
    assert len(engine_of(llm).caches.latest.checkpoints) == MOST_CHECKPOINTS
    llm.save(file := tmp_path / "chat")
    llm.reset()
    assert llm.restore(file).cache_used
    assert computed(pair, ids[:-6]) == 1

    metadata, tensors = cache_file.read(file)
    del tensors[f"state.{len(ids) - 1}.0"]
    cache_file.write(file, metadata, tensors)
    with pytest.raises(InvalidInput, match="damaged"):
        llm.restore(file)


def test_a_recurrent_model_drafts_for_another(tiny):
    ir, prompt, options = tiny("lfm2").ir, random_ids(40), SAMPLED | {"max_new_tokens": 40}
    llm = load(ir, draft=Path(ir))
    engine_of(llm).sources.predictor.cost = 0.01
    reply = llm.generate(prompt, **options)
    assert outcome(reply) == outcome(load(ir, speculate=False).generate(prompt, **options))
    assert reply.tokens_per_step > 2
