"""What is drafted. tests/engine/test_speculation.py shows that it changes no reply."""

import numpy as np
import pytest

from pipeline.decoding.options import Options
from pipeline.decoding.sampling import Sampler
from pipeline.drafting.drafter import Drafter, Sources
from pipeline.drafting.phrases import Phrases
from pipeline.drafting.predictor import Chain, Predictor
from pipeline.store import Store
from tests.text.vocabularies import pair

PASSAGE = list(range(100, 140))
PHRASES = Phrases.counted([1, 2, 3, 4, 5] * 30 + [9, 2, 7] * 20)
SIZE = 1000


class Counting(Predictor, Chain):
    """Expects each token to be one more than the last."""

    description, cost, usual_chance = "a counter", 0.1, 0.6

    def __init__(self, lead=12.0):
        self.lead, self.calls = lead, 0

    def load(self, wanted=None):
        pass

    def new_chain(self):
        return self

    def first(self, token_ids, features):
        return self.next(token_ids[-1])

    def next(self, token):
        self.calls += 1
        return np.float32(self.lead) * (np.arange(SIZE) == token + 1)

    def cut_back(self, length):
        pass


class Drafting:
    def __init__(self, context, predictor=None):
        self.drafter = Drafter(Sources(lambda: PHRASES, predictor))
        self.start(context)

    def start(self, context):
        self.context = list(context)
        self.drafter.start(context)

    def append(self, token):
        self.context.append(token)
        self.drafter.append(token)

    def drafts(self, room):
        sampler = Sampler(Options(temperature=0), {}, self.context, SIZE, ())
        return self.drafter.drafts(self.context, [], sampler, room, lambda *asked: asked[2] > 0.3)


def tokens(drafts):
    return [draft.token for draft in drafts]


def test_an_earlier_passage_is_copied_and_trusted_more_the_longer_it_matches():
    drafts = [Drafting(PASSAGE + PASSAGE[:count]).drafts(2) for count in (2, 4, 25)]
    assert list(map(tokens, drafts)) == [[102, 103], [104, 105], [125, 126]]
    first, second, third = (each[0].chance for each in drafts)
    assert 0 < first < second < third < 1


def test_the_longest_match_wins_over_the_latest():
    context = [50, 51, 52, 60, 99, 52, 70, 50, 51, 52]
    assert tokens(Drafting(context).drafts(1)) == [60]


def test_a_phrase_is_continued_where_nothing_matches():
    assert tokens(Drafting([1, 2]).drafts(3)) == [3, 4, 5]
    assert tokens(Drafting([9, 2]).drafts(1)) == [7]
    assert Drafting(PASSAGE).drafts(3) == []


def test_a_reply_that_does_not_copy_is_soon_drafted_less():
    drafter = Drafting([token for n in range(40) for token in (50, 51, 200 + n)] + [50, 51])
    at_first = drafter.drafts(1)[0].chance
    for token in (token for n in range(20) for token in (300 + n, 50, 51)):
        drafter.append(token)
    assert drafter.drafts(1)[0].chance < at_first / 2


def test_another_conversation_leaves_no_drafts():
    drafter = Drafting(PASSAGE * 2)
    drafter.start(PASSAGE[5:15])
    assert drafter.drafts(3) == []


def test_the_shipped_phrases_are_in_each_models_own_tokens():
    for kind in ("smollm", "gpt2"):
        tokenizer = pair(kind).ours
        token, chance = Phrases.of(kind, tokenizer, Store()).after(tokenizer.encode(" as well"))
        assert (tokenizer.decode([token]), chance > 0.2) == (" as", True)


def test_a_sure_predictor_wins_over_a_short_match_and_an_unsure_one_does_not():
    context = [50, 51, 70, 9, 50, 51]
    assert tokens(Drafting(context, Counting()).drafts(3)) == [52, 53, 54]
    assert tokens(Drafting(context, Counting(lead=5)).drafts(1)) == [70]


class Torn(Counting):
    """Is less sure of the next number than ``Counting``, and names 900 as well."""

    def next(self, token):
        logits = super().next(token)
        logits[900] = self.lead - 1
        return logits


def test_a_second_guess_and_an_outvoted_match_are_alternatives():
    found = Drafting([5], Torn()).drafts(7)
    kinds = [(each.token, each.depth, each.is_alternative) for each in found]
    assert {(6, 0, False), (7, 1, False), (900, 0, True), (900, 1, True)} < set(kinds)
    assert found == sorted(found, key=lambda each: -each.chance)
    first = [d for d in Drafting([50, 51, 70, 9, 50, 51], Torn()).drafts(15) if not d.depth]
    assert tokens(first) == [52, 900, 70]
    assert sum(each.chance for each in first) <= 1


def test_phrases_serve_while_no_guess_has_paid():
    predictor = Counting()
    predictor.usual_chance = 0.2
    assert (tokens(Drafting([9, 2], predictor).drafts(1)), predictor.calls) == ([7], 0)


def test_a_long_match_spares_the_predictor():
    predictor, passage = Counting(), PASSAGE[::-1]
    assert tokens(Drafting(passage + passage[:25], predictor).drafts(7)) == passage[25:32]
    assert predictor.calls == 0


def test_a_predictor_that_is_always_wrong_is_seldom_asked_and_one_that_recovers_is_again():
    drafting = Drafting([5], predictor := Counting())

    def calls_during(text):
        predictor.calls = 0
        for token in text:
            drafting.drafts(1)
            drafting.append(token)
        return predictor.calls

    calls_during(range(990, 950, -1))
    assert 1 <= calls_during(range(950, 750, -1)) <= 3
    calls_during(range(10, 400))
    assert calls_during(range(400, 450)) == 50


def test_catching_up_is_not_timed_and_old_timings_lapse():
    drafting = Drafting([5], Counting())
    sources = drafting.drafter._sources

    def write(count, guess_every):
        for index in range(count):
            if index % guess_every == 0:
                assert drafting.drafts(1)
            drafting.append(drafting.context[-1] + 1)

    write(100, guess_every=20)
    assert sources.guess_seconds is None
    write(10, guess_every=1)
    assert sources.guess_seconds > 0
    write(1100, guess_every=1100)
    assert sources.guess_seconds is None


@pytest.mark.parametrize("lead", [np.nan, np.inf])
def test_a_predictor_that_fails_leaves_the_matches(lead):
    with np.errstate(invalid="ignore"):
        assert tokens(Drafting([50, 51, 70, 9, 50, 51], Counting(lead)).drafts(1)) == [70]
