"""Finds where a text repeats an earlier part of itself."""

from bisect import bisect

from pipeline.device.kv_cache import shared_length
from pipeline.drafting.phrases import Guess

_ORDERS = (6, 3, 2, 1)  # the lengths of the n-grams that are indexed
# Matches of at least this many tokens, and how often the token after one is right at first.
_LENGTHS = (1, 2, 3, 4, 6, 10, 20)
_PRIORS = (0.15, 0.4, 0.58, 0.7, 0.8, 0.88, 0.94)
_LEARNING_RATE = 0.04

Match = tuple[int, int]  # where the earlier text goes on, and how many tokens before it agree


class Matches:
    """Follows the longest earlier match. A token costs the same at any length of text."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._follows: dict[tuple[int, ...], int] = {}  # the position after each n-gram's last use
        self.current: Match | None = None
        self._hit_rates = list(_PRIORS)

    @property
    def recent(self) -> list[int]:
        return self._tokens[-_LENGTHS[-1] :]

    def start(self, context: list[int]) -> int:
        """Turns to ``context``, and returns the tokens that it shares with the last."""
        if (shared := shared_length(self._tokens, context)) < len(self._tokens):
            self._tokens, self._follows = [], {}
        for token in context[len(self._tokens) :]:
            self._index(token)
        self.current = self._find(self.recent)
        self._hit_rates = list(_PRIORS)
        return shared

    def append(self, token: int) -> None:
        """Adds a token of the reply, and learns how far this reply copies earlier text."""
        if match := self.current:
            bucket, hit = _bucket(match), self._tokens[match[0]] == token
            self._hit_rates[bucket] += _LEARNING_RATE * (hit - self._hit_rates[bucket])
        self._index(token)
        self.current = self.advance(match, self.recent)

    def guess(self, match: Match) -> Guess:
        return self._tokens[match[0]], self._hit_rates[_bucket(match)]

    def advance(self, match: Match | None, recent: list[int]) -> Match | None:
        """A match that has held is kept, unless a longer one turns up."""
        held = None
        if match and self._tokens[match[0]] == recent[-1] and match[0] + 1 < len(self._tokens):
            held = match[0] + 1, match[1] + 1
            if held[1] >= _ORDERS[0]:
                return held
        found = self._find(recent)
        return held if held and (not found or held[1] > found[1]) else found

    def _index(self, token: int) -> None:
        tokens = self._tokens
        for order in _ORDERS:
            self._follows[tuple(tokens[-order:])] = len(tokens)
        tokens.append(token)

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
