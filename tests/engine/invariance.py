"""Compares every way to compute the same tokens. Also runs alone, to be held to an instruction set.

python -m tests.engine.invariance IR...
"""

import sys

import numpy as np

from pipeline.device.executor import Call, Part
from tests.engine.helpers import (
    CONTEXT,
    FIRST_WINDOW,
    GREEDY,
    SAMPLED,
    cold,
    engine_of,
    load,
    logits_in_calls_of,
    outcome,
    random_ids,
    shapes_of,
)

# Held to two tokens, random weights repeat what any drafter guesses.
WORDS = [67, 68]
REPETITIVE = {"logit_bias": {WORDS[0]: 100, WORDS[1]: 97}}


def repetitive_prompt(length):
    return random_ids(length - 20) + WORDS[:1] * 20


def check_default_shapes(llm, ir):
    plain = load(ir, speculate=False)
    prompt = repetitive_prompt(FIRST_WINDOW - 40)
    predictable = GREEDY | {"logit_bias": {WORDS[0]: 100}}
    for style in (predictable, SAMPLED | REPETITIVE):
        options = style | {"max_new_tokens": 50}
        expected = cold(plain, prompt, **options)
        drafted = cold(llm, prompt, **options)
        assert outcome(drafted) == outcome(expected), "speculation"
        for cached in (len(prompt) - 1, len(prompt) - 3, 130):
            cold(llm, prompt[:cached], max_new_tokens=1)
            warm = llm.generate(prompt, **options)
            assert (warm.cached_tokens, outcome(warm)) == (cached, outcome(expected)), "warm"
        assert style is not predictable or drafted.tokens_per_step > 1

    decoded = llm.kv_cache()
    ids = prompt + expected.token_ids[:-1]
    llm.logits(ids)
    assert np.array_equal(llm.kv_cache(), decoded), "rows from prefill and from decode"
    check_every_position(llm, random_ids(CONTEXT))
    check_alternatives(llm, random_ids(30))


def check_every_position(llm, ids):
    """In every graph, with calls that are full, and that have spare rows and straddle windows."""
    whole = llm.logits(ids)
    for rows in shapes_of(llm).rows:
        count = rows - (rows > 2)
        assert np.array_equal(logits_in_calls_of(llm, ids, rows, count), whole), f"{rows} rows"


def check_alternatives(llm, ids, compare=np.testing.assert_array_equal):
    """Each gets the logits that it would as the chain's own token, and so does what follows it."""
    caches, executor = engine_of(llm).caches, engine_of(llm).executor
    for rows in (rows for rows in shapes_of(llm).rows if 4 <= rows <= 32):
        chain, replaces = ids[-(rows // 2) :], [1 + n % (rows // 2 - 1) for n in range(rows // 2)]
        before, others = ids[: -len(chain)], random_ids(len(replaces), seed=rows)
        texts = [
            before + chain[:index] + [other] for index, other in zip(replaces, others, strict=True)
        ]
        expected = [llm.logits(text)[-1] for text in (ids, texts[0])]
        expected += list(llm.logits([*texts[-1], 7])[-2:])

        cache = caches.acquire(texts[-1], most=len(before))
        cache = caches.fitted(cache, len(before) + rows)
        while cache.recurrent and (rest := before[len(cache.tokens) :][:rows]):
            executor.run(Call([Part(cache, rest, 0)], rows, len(ids)))
            executor.commit(cache, 0, rest)
        assert cache.tokens == before
        executor.run(Call([Part(cache, chain + others, rows, replaces)], rows, len(ids)))
        wanted = [len(chain) - 1, len(chain), rows - 1]
        found = [logits.copy() for logits in executor.logits(wanted)]
        executor.commit(cache, 0, chain[: replaces[-1]])
        executor.commit(cache, rows - 1, others[-1:])
        executor.run(Call([Part(cache, [7], 1)], rows, len(ids)))
        compare(np.array([*found, *executor.logits([0])]), np.array(expected))
        caches.release(cache)


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        print(folder, flush=True)
        check_default_shapes(load(folder), folder)
