"""Guesses the next tokens of a reply, each with the chance that it is right."""

from bisect import bisect
from collections.abc import Callable

from pipeline.decoding.phrases import Guess, Phrases
from pipeline.device.kv_cache import shared_length

_ORDERS = (6, 3, 2, 1)
# Matches of at least this many tokens, and how often the token after one is right at first.
_LENGTHS = (1, 2, 3, 4, 6, 10, 20)
_PRIORS = (0.15, 0.4, 0.58, 0.7, 0.8, 0.88, 0.94)
_LEARNING_RATE = 0.04
_HOPELESS = 0.08

Match = tuple[int, int]  # where the earlier text goes on, and how many tokens before it agree


class Drafter:
    """Copies what followed the longest earlier match, or else continues a common phrase.

    Its cost per token does not depend on the length of the conversation.
    """

    def __init__(self, phrases: Callable[[], Phrases]) -> None:
        self._phrases = phrases
        self._tokens: list[int] = []
        self._follows: dict[tuple[int, ...], int] = {}
        self._match: Match | None = None
        self._hit_rates = list(_PRIORS)

    def start(self, context: list[int]) -> None:
        """Turns to ``context``, and indexes whatever is new in it."""
        if shared_length(self._tokens, context) < len(self._tokens):
            self._tokens, self._follows = [], {}
        for token in context[len(self._tokens) :]:
            self._index(token)
        self._match = self._find(self._tokens[-_LENGTHS[-1] :])
        self._hit_rates = list(_PRIORS)

    def append(self, token: int) -> None:
        """Adds a token of the reply, and learns how far this reply copies earlier text."""
        match = self._match
        if match:
            bucket, hit = _bucket(match), self._tokens[match[0]] == token
            self._hit_rates[bucket] += _LEARNING_RATE * (hit - self._hit_rates[bucket])
        self._index(token)
        self._match = self._advance(match, self._tokens[-_LENGTHS[-1] :])

    def guesses(self, limit: int) -> list[Guess]:
        recent, match, phrases = self._tokens[-_LENGTHS[-1] :], self._match, self._phrases()
        guesses: list[Guess] = []
        survival = 1.0
        while len(guesses) < limit:
            token, chance = phrases.after(recent)
            if match:
                copied, rate = self._tokens[match[0]], self._hit_rates[_bucket(match)]
                if copied == token:
                    chance = max(chance, rate) + (1 - max(chance, rate)) * min(chance, rate) / 2
                elif rate >= chance:
                    token, chance = copied, rate * (1 - chance / 2)
                else:
                    chance *= 1 - rate / 2
            survival *= chance
            if survival < _HOPELESS:
                break
            guesses.append((token, chance))
            recent.append(token)
            match = self._advance(match, recent)
        return guesses

    def _index(self, token: int) -> None:
        tokens = self._tokens
        for order in _ORDERS:
            self._follows[tuple(tokens[-order:])] = len(tokens)
        tokens.append(token)

    def _advance(self, match: Match | None, recent: list[int]) -> Match | None:
        """A match that has held is kept, unless a longer one turns up."""
        held = None
        if match and self._tokens[match[0]] == recent[-1] and match[0] + 1 < len(self._tokens):
            held = match[0] + 1, match[1] + 1
            if held[1] >= _ORDERS[0]:
                return held
        found = self._find(recent)
        return held if held and (not found or held[1] > found[1]) else found

    def _find(self, recent: list[int]) -> Match | None:
        for order in _ORDERS:
            if position := self._follows.get(tuple(recent[-order:])):
                length, longest = min(order, position), min(position, len(recent))
                while (
                    length < longest and self._tokens[position - length - 1] == recent[-length - 1]
                ):
                    length += 1
                return position, length
        return None


def _bucket(match: Match) -> int:
    return bisect(_LENGTHS, match[1]) - 1
