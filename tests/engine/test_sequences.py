"""Random sequences of uses always give what a fresh pipeline gives."""

from itertools import islice

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from pipeline import ContextOverflow
from tests.engine.helpers import (
    CONTEXT,
    FIRST_WINDOW,
    GREEDY,
    SAMPLED,
    cold,
    load,
    outcome,
    random_ids,
)

SEEDS = st.integers(0, 3)  # few, so that conversations share beginnings
OPTIONS = st.builds(
    lambda base, limit: base | {"max_new_tokens": limit},
    st.sampled_from([GREEDY, SAMPLED, SAMPLED | {"repetition_penalty": 1.3, "stop": "e"}]),
    st.sampled_from([1, 6, 20]),
)
SETTINGS = settings(
    max_examples=8,
    stateful_step_count=16,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


class Conversations(RuleBasedStateMachine):
    def __init__(self, llm, fresh):
        super().__init__()
        self.llm, self.fresh = llm, fresh
        self.history, self.other = [5], [6]
        llm.reset()

    def answer(self, prompt, options):
        prompt = prompt[:CONTEXT]
        reply = self.llm.generate(prompt, **options)
        assert outcome(reply) == outcome(cold(self.fresh, prompt, **options))
        self.history = (prompt + reply.token_ids)[:CONTEXT]

    @rule(
        length=st.sampled_from([1, 17, 90, FIRST_WINDOW - 4, CONTEXT - 5]),
        seed=SEEDS,
        options=OPTIONS,
    )
    def generate(self, length, seed, options):
        self.answer(random_ids(length, seed), options)

    @rule(length=st.sampled_from([0, 1, 7, 70]), seed=SEEDS, options=OPTIONS)
    def extend(self, length, seed, options):
        self.answer(self.history + random_ids(length, seed), options)

    @rule(share=st.floats(0, 1), keep_rest=st.booleans(), options=OPTIONS)
    def edit_an_earlier_turn(self, share, keep_rest, options):
        at = int(share * len(self.history))
        self.answer([*self.history[:at], 301, *self.history[at + 1 :] * keep_rest], options)

    @rule(options=OPTIONS)
    def return_to_another_conversation(self, options):
        prompt, self.other = self.other, self.history
        self.answer(prompt, options)

    @rule(pieces=st.integers(0, 5))
    def abandon_a_stream(self, pieces):
        read = islice(self.llm.stream(self.history, **GREEDY), pieces)
        tokens = [token for piece in read for token in piece.token_ids]
        if tokens:
            expected = cold(self.fresh, self.history, max_new_tokens=len(tokens), **GREEDY)
            assert tokens == expected.token_ids

    @rule()
    def overflow(self):
        with pytest.raises(ContextOverflow):
            self.llm.generate(self.history + [5] * CONTEXT)

    @rule()
    def score(self):
        self.llm.logits(self.other[:40])

    @rule()
    def reset(self):
        self.llm.reset()


@pytest.mark.parametrize(
    ("family", "spare_cache_mb"), [("llama", 0), ("mistral", 1), ("phi4-mini", 1)]
)
@pytest.mark.slow
def test_any_sequence_gives_what_a_fresh_pipeline_gives(tiny, family, spare_cache_mb):
    llm = load(tiny(family).ir, spare_cache_mb=spare_cache_mb)
    fresh = load(tiny(family).ir, speculate=False)
    run_state_machine_as_test(lambda: Conversations(llm, fresh), settings=SETTINGS)
