"""Guesses the next tokens from the conversation so far, with the chance that each is right."""

from pipeline.runtime.cache import shared_length

Guess = tuple[int, float]  # a token, and its chance if all the guesses before it were right

_ORDERS = (8, 4, 3, 2, 1)
_LONGEST = 16


class Drafter:
    """Copies what followed the longest earlier match. Its cost per token is constant."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._follows: dict[tuple[int, ...], int] = {}

    def start(self, context: list[int]) -> None:
        if shared_length(self._tokens, context) < len(self._tokens):
            self._tokens, self._follows = [], {}
        for token in context[len(self._tokens) :]:
            self.append(token)

    def append(self, token: int) -> None:
        tokens = self._tokens
        for order in _ORDERS:
            self._follows[tuple(tokens[-order:])] = len(tokens)
        tokens.append(token)

    def guesses(self, limit: int) -> list[Guess]:
        tokens = self._tokens
        for order in _ORDERS:
            if position := self._follows.get(tuple(tokens[-order:])):
                found = tokens[position : position + limit]
                return [(t, min(0.93, 0.15 * (order + i))) for i, t in enumerate(found)]
        return []
