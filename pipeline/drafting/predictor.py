"""What the drafter asks of a draft model or a draft head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np


class Chain(ABC):
    """A predictor's state for one sequence. Logits are valid until the predictor's next call."""

    @abstractmethod
    def first(self, token_ids: list[int], features: Sequence[np.ndarray]) -> np.ndarray:
        """Logits for the token after these. ``features`` end at the last token but one."""

    @abstractmethod
    def next(self, token: int) -> np.ndarray:
        """Logits for the token after this draft."""

    @abstractmethod
    def cut_back(self, length: int) -> None:
        """Turns to another sequence, which shares so many tokens with this one."""


class Predictor(ABC):
    description: str  # for the user
    cost: float  # of one guess, as a share of the model's own step, until it has been timed
    usual_chance: float  # that a guess is right, until a reply shows otherwise
    token_ids: np.ndarray | None = None  # of its logits, if it has them for only some tokens

    @abstractmethod
    def load(self, wanted: Callable[[], bool] = lambda: True) -> None:
        """Compiles it, while ``wanted()``."""

    @abstractmethod
    def new_chain(self) -> Chain: ...
