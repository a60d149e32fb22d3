from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parents[1] / "fixtures"
STABLE_MODEL = FIXTURES / "exported-2025"
# With it, a tiny Gemma 3's sliding-window layers have a ring of one block.
SHORT_ROLLBACK = "pipeline.device.kv_cache.ROLLBACK_TOKENS", 16


def some_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(20, 250, count).tolist()


def continuation(llm, prompt, tokens=8):
    """A reply whose ``logprobs`` change with any bit of the logits."""
    return llm.generate(prompt, max_new_tokens=tokens, temperature=0, ignore_eos=True, logprobs=3)


def cache_of(llm, prompt):
    llm.generate(prompt, max_new_tokens=1, temperature=0)
    return np.array(llm.kv_cache())


def relative_error(actual, expected):
    expected = np.asarray(expected, np.float32)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
