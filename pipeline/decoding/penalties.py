"""Logit bias and the three penalties, at a cost that follows the distinct tokens seen."""

from collections.abc import Sequence

import numpy as np

from pipeline.decoding.options import Options
from pipeline.decoding.scores import Floats


class _Tally:
    """A running sum for each token, as parallel arrays in order of first appearance."""

    def __init__(self, vocabulary_size: int) -> None:
        self._slots: dict[int, int] = {}
        self._ids = np.empty(vocabulary_size, np.intp)
        self._sums = np.zeros(vocabulary_size, np.float32)

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, token: int) -> bool:
        return token in self._slots

    def add(self, token: int, amount: float = 0) -> None:
        slot = self._slots.setdefault(token, len(self._slots))
        self._ids[slot] = token
        self._sums[slot] += amount

    @property
    def ids(self) -> np.ndarray:
        return self._ids[: len(self)]

    def add_to(self, scores: Floats) -> None:
        if self:
            scores[self.ids] += self._sums[: len(self)]


class Penalties:
    """Applies the bias, then the repetition penalty, then presence and frequency."""

    def __init__(self, options: Options, prompt_ids: Sequence[int], vocabulary_size: int) -> None:
        self._repetition = options.repetition_penalty or 1
        self._presence = options.presence_penalty
        self._frequency = options.frequency_penalty
        self._bias, self._seen, self._replied = (_Tally(vocabulary_size) for _ in range(3))
        for token, bias in (options.logit_bias or {}).items():
            self._bias.add(token, bias)
        if self._repetition != 1:
            for token in set(prompt_ids):
                self._seen.add(token)

    def __bool__(self) -> bool:
        return bool(self._bias or self._seen or self._replied)

    def record(self, token: int) -> None:
        if self._repetition != 1:
            self._seen.add(token)
        if self._presence or self._frequency:
            presence = 0 if token in self._replied else self._presence
            self._replied.add(token, -presence - self._frequency)

    def apply(self, scores: Floats) -> None:
        self._bias.add_to(scores)
        if self._seen:
            seen = scores[self._seen.ids]
            scores[self._seen.ids] = np.where(
                seen < 0, seen * self._repetition, seen / self._repetition
            )
        self._replied.add_to(scores)
