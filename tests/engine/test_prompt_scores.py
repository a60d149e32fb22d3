"""A prompt's log-probabilities, and replies of no tokens."""

import numpy as np
import pytest

from pipeline import InvalidInput
from tests.engine.helpers import CONTEXT, GREEDY, cold, load, outcome, random_ids

SCORED = {"prompt_logprobs": 2, "max_new_tokens": 0}
START = random_ids(300)


def test_they_are_those_of_the_logits(llm):
    ids = random_ids(CONTEXT)
    reply = llm.generate(ids, **SCORED)
    assert (reply.token_ids, reply.text, reply.finish_reason) == ([], "", "length")
    logits = llm.logits(ids)[:-1, : llm.vocabulary_size].astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    found = [entry.chosen.logprob for entry in reply.prompt_logprobs]
    np.testing.assert_allclose(found, expected[np.arange(len(found)), ids[1:]], atol=1e-4)
    assert [e.top[0].token_id for e in reply.prompt_logprobs] == logits.argmax(1).tolist()
    assert llm.generate([5], **SCORED).prompt_logprobs == ()


def test_they_change_no_reply_and_come_first_in_a_stream(llm):
    options = GREEDY | {"max_new_tokens": 9}
    expected = cold(llm, START, **options)
    stream = llm.stream(START, **options, prompt_logprobs=0)
    first, *rest = stream
    assert outcome(stream.reply) == outcome(expected)
    assert len(first.prompt_logprobs) == 299 and not any(piece.prompt_logprobs for piece in rest)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_shared_beginning_is_scored_once(tiny, llm, calls, family):
    llm = llm if family == "llama" else load(tiny(family).ir)
    prompts = [START + random_ids(6, seed) for seed in range(1, 5)]
    expected = [cold(llm, prompt, **SCORED).prompt_logprobs for prompt in prompts]
    for run in (llm.generate_many, lambda listed, **o: [llm.generate(p, **o) for p in listed]):
        llm.reset()
        calls.clear()
        assert [reply.prompt_logprobs for reply in run(prompts, **SCORED)] == expected
        assert sum(map(len, calls)) < (340 if family == "llama" else 700)
    fewer, more = (llm.generate(prompts[0], **SCORED | {"prompt_logprobs": n}) for n in (1, 3))
    assert [e.top for e in fewer.prompt_logprobs] == [e.top[:1] for e in expected[0]]
    assert [e.top[:2] for e in more.prompt_logprobs] == [e.top for e in expected[0]]


def test_no_tokens_only_fill_the_cache(llm):
    assert list(llm.stream(START, max_new_tokens=0)) == []
    assert llm.generate([*START, 5], max_new_tokens=1).cached_tokens == len(START)


def test_chat_and_decode(llm):
    messages = [{"role": "user", "content": "Hello é"}]
    reply = llm.chat("Hello é", max_new_tokens=9)
    assert (
        llm.decode(reply.token_ids) == reply.text == llm.generate(messages, max_new_tokens=9).text
    )
    assert llm.decode(llm.encode(messages)) == "user\nHello é\nassistant\n"
    assert llm.decode([2], control_tokens=True) == "<|im_end|>"
    for wrong in (lambda: llm.chat(messages), lambda: llm.decode([-1])):
        with pytest.raises(InvalidInput):
            wrong()
