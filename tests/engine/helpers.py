"""Prompts, comparisons, and the few looks inside a pipeline that the engine's tests need."""

from dataclasses import replace

import numpy as np

from pipeline import StaticLLMPipeline
from pipeline.runtime.cpu import cpu_profile
from tests.support.reference import reference_logits

TOLERANCE = 0.05  # in logits, for tiny f32 models; the fp16 cache accounts for it
FIRST_WINDOW = cpu_profile({}).windows[0]
CONTEXT = FIRST_WINDOW + 64  # two windows, and the same compiled models in most tests
# Log-probabilities show a change in the logits long before a token changes.
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 3}
SAMPLED = GREEDY | {"temperature": 0.9, "top_p": 0.95, "seed": 1}


def load(ir, **options):
    llm = StaticLLMPipeline(ir, "CPU", **{"max_context": CONTEXT} | options)
    # On a busy machine the clock could decide that drafts never pay.
    llm._runner.shapes = replace(shapes_of(llm), follow_timings=False)
    return llm


def shapes_of(llm):
    return llm._runner.shapes


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, 300, count).tolist()


def outcome(reply):
    return reply.token_ids, reply.text, reply.finish_reason, reply.logprobs


def cold(llm, prompt, **options):
    llm.reset()
    reply = llm.generate(prompt, **options)
    assert reply.cached_tokens == 0
    return reply


def logprob_error(llm, reply, expected_logits):
    """``expected_logits`` has a row for each token of the reply."""
    logits = np.asarray(expected_logits, np.float64)[:, : llm.vocabulary_size]
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return max(
        abs(candidate.logprob - row[candidate.token_id])
        for entry, row in zip(reply.logprobs, expected, strict=True)
        for candidate in (entry.chosen, *entry.top)
    )


def error_against_transformers(llm, checkpoint, prompt, reply):
    expected = reference_logits(checkpoint, prompt + reply.token_ids[:-1])
    return logprob_error(llm, reply, expected[len(prompt) - 1 :])
