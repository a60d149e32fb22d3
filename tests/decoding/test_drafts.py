"""What is drafted by default. tests/engine/test_speculation.py shows that it changes no reply."""

from pipeline.decoding.drafts import Drafter
from pipeline.decoding.phrases import Phrases
from pipeline.store import Store
from tests.text.vocabularies import pair

PASSAGE = list(range(100, 140))
PHRASES = Phrases.counted([1, 2, 3, 4, 5] * 30 + [9, 2, 7] * 20)


def drafter_after(context):
    drafter = Drafter(lambda: PHRASES)
    drafter.start(context)
    return drafter


def tokens(guesses):
    return [token for token, _ in guesses]


def test_an_earlier_passage_is_copied_and_trusted_more_the_longer_it_matches():
    guesses = [drafter_after(PASSAGE + PASSAGE[:count]).guesses(2) for count in (2, 4, 25)]
    assert list(map(tokens, guesses)) == [[102, 103], [104, 105], [125, 126]]
    first, second, third = (each[0][1] for each in guesses)
    assert 0 < first < second < third < 1


def test_the_longest_match_wins_over_the_latest():
    context = [50, 51, 52, 60, 99, 52, 70, 50, 51, 52]
    assert tokens(drafter_after(context).guesses(1)) == [60]


def test_a_phrase_is_continued_where_nothing_matches():
    assert tokens(drafter_after([1, 2]).guesses(3)) == [3, 4, 5]
    assert tokens(drafter_after([9, 2]).guesses(1)) == [7]
    assert drafter_after(PASSAGE).guesses(3) == []


def test_a_reply_that_does_not_copy_is_soon_drafted_less():
    drafter = drafter_after([token for n in range(40) for token in (50, 51, 200 + n)] + [50, 51])
    [(_, at_first)] = drafter.guesses(1)
    for token in (token for n in range(20) for token in (300 + n, 50, 51)):
        drafter.append(token)
    assert drafter.guesses(1)[0][1] < at_first / 2


def test_another_conversation_leaves_no_drafts():
    drafter = drafter_after(PASSAGE * 2)
    drafter.start(PASSAGE[5:15])
    assert drafter.guesses(3) == []


def test_the_shipped_phrases_are_in_each_models_own_tokens():
    for kind in ("smollm", "gpt2"):
        tokenizer = pair(kind).ours
        token, chance = Phrases.of(kind, tokenizer, Store()).after(tokenizer.encode(" as well"))
        assert (tokenizer.decode([token]), chance > 0.2) == (" as", True)
