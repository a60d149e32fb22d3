"""Prompts, comparisons, and the few looks inside a pipeline that the engine's tests need."""

import numpy as np

from pipeline import StaticLLMPipeline
from pipeline.device.executor import Call, Part
from pipeline.device.kv_cache import BLOCK_SIZE
from tests.support.reference import reference_logits

TOLERANCE = 0.12  # in logits, for tiny f32 models; attention's rounding accounts for it
FIRST_WINDOW = BLOCK_SIZE
CONTEXT = 2 * FIRST_WINDOW + 64  # three windows
# Log-probabilities show a change in the logits long before a token changes.
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 3}
SAMPLED = GREEDY | {"temperature": 0.9, "top_p": 0.95, "seed": 1}


def load(ir, **options):
    llm = StaticLLMPipeline(ir, "CPU", **{"max_context": CONTEXT} | options)
    # On a busy machine the clock could decide that drafts never pay.
    engine_of(llm)._follows_timings = False
    return llm


def engine_of(llm):
    return llm._driver._engine


def shapes_of(llm):
    return engine_of(llm).executor.shapes


def cached_arrays(llm):
    return [array for layer in engine_of(llm).caches.latest.layers for array in layer.arrays]


def logits_in_calls_of(llm, ids, rows, count=None):
    """Every position's logits, from calls of ``count`` tokens to the graph with ``rows`` rows."""
    caches, executor, logits = engine_of(llm).caches, engine_of(llm).executor, []
    cache = caches.acquire(ids, most=0)
    for start in range(0, len(ids), count or rows):
        chunk = ids[start : start + (count or rows)]
        cache = caches.fitted(cache, start + len(chunk))
        executor.run(Call([Part(cache, chunk, len(chunk))], rows, len(ids)))
        logits += [next(executor.logits([row])).copy() for row in range(len(chunk))]
        executor.commit(cache, 0, chunk)
    caches.release(cache)
    return np.array(logits)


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
    return max(logprob_errors(llm, reply, expected_logits))


def logprob_errors(llm, reply, expected_logits):
    """``expected_logits`` has a row for each token of the reply."""
    logits = np.asarray(expected_logits, np.float64)[:, : llm.vocabulary_size]
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return [
        max(abs(each.logprob - row[each.token_id]) for each in (entry.chosen, *entry.top))
        for entry, row in zip(reply.logprobs, expected, strict=True)
    ]


def error_against_transformers(llm, checkpoint, prompt, reply):
    expected = reference_logits(checkpoint, prompt + reply.token_ids[:-1])
    return logprob_error(llm, reply, expected[len(prompt) - 1 :])
