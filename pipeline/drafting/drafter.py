"""Makes a chain of drafts from all the sources, and alternatives to its links."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median_low

import numpy as np

from pipeline.decoding.sampling import Sampler
from pipeline.drafting.matches import Matches
from pipeline.drafting.phrases import Guess, Phrases
from pipeline.drafting.predictor import Chain, Predictor
from pipeline.errors import PipelineError

log = logging.getLogger(__name__)

# Takes the chances of the drafts so far, of their whole chain, and of a predictor's usual guess.
# Says whether one more guess is worth its time.
Pays = Callable[[Sequence[float], float, float], bool]

_LEAST_CHANCE = 0.05  # a draft with a lower chance is dropped
_SURE_MATCH = 0.86  # from this chance of a match on, the predictor is not asked
_USUAL_RATE = 0.06  # of the moving average of the predictor's hits
# Tokens until a predictor that has often been wrong is tried again. Each miss doubles them.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 24, 192
_MOST_CHANCE, _MOST_BIAS = 0.98, 8  # caps on a guess's chance, and on the bias
# A bias on the log-odds calibrates the predictor's chances. Its learning rate starts high, and
# falls as 5 / (_TRUST + guesses) to _BIAS_RATE.
_TRUST, _BIAS_RATE = 10, 0.1
_GUESSES_TO_TIME = 15
_MOST_UNREAD = 4  # tokens. A guess that must first read more is not timed.
_TIMINGS_EXPIRE_AFTER = 1000  # tokens without a timed guess, in case they were taken under load


@dataclass(frozen=True)
class Draft:
    token: int
    chance: float  # that it is kept, and so the chain before it too
    depth: int  # the links of the chain before it
    is_alternative: bool = False  # to the next link. Nothing follows it.


@dataclass
class Sources:
    """What the drafters of one model share."""

    phrases: Callable[[], Phrases]  # where there is no predictor, or until one pays
    predictor: Predictor | None = None
    timings: deque[float] = field(default_factory=lambda: deque(maxlen=_GUESSES_TO_TIME))
    untimed: int = 0  # tokens since the last of them

    @property
    def guess_seconds(self) -> float | None:
        is_known = len(self.timings) > 2 and self.untimed < _TIMINGS_EXPIRE_AFTER
        return median_low(self.timings) if is_known else None

    def record(self, seconds: float) -> None:
        if self.untimed >= _TIMINGS_EXPIRE_AFTER:
            self.timings.clear()
        self.timings.append(seconds)
        self.untimed = 0

    def load(self, wanted: Callable[[], bool]) -> None:
        if predictor := self.predictor:
            try:
                predictor.load(wanted)
            except PipelineError as error:
                log.warning("Going on without %s: %s", predictor.description, error)
                self.predictor = None


class Drafter:
    """For one sequence at a time."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._matches = Matches()
        self._chain: Chain | None = None

    def start(self, context: list[int]) -> None:
        shared = self._matches.start(context)
        if self._chain:
            self._chain.cut_back(shared)
        self._predictor = self._sources.predictor
        self._usual_chance = self._predictor.usual_chance if self._predictor else 0
        self._unasked, self._pause = 0, _SHORTEST_PAUSE
        self._bias, self._judged = 0.0, 0  # the bias, and the guesses it has learned from
        # The predictor's guesses that await the true token, each with the token that was drafted.
        self._predicted: deque[tuple[Guess, int]] = deque()

    def append(self, token: int) -> None:
        self._matches.append(token)
        self._unasked += 1
        self._sources.untimed += 1
        if self._predicted:
            (guessed, chance), drafted = self._predicted.popleft()
            hit, self._judged = guessed == token, self._judged + 1
            self._bias += max(_BIAS_RATE, 5 / (_TRUST + self._judged)) * (hit - chance)
            self._bias = min(max(self._bias, -_MOST_BIAS), _MOST_BIAS)
            self._usual_chance += _USUAL_RATE * (hit - self._usual_chance)
            self._pause = _SHORTEST_PAUSE if hit else self._pause
            if drafted != token:
                self._predicted.clear()

    def drafts(
        self,
        token_ids: list[int],
        features: Sequence[np.ndarray],
        sampler: Sampler,
        room: int,
        pays: Pays,
    ) -> list[Draft]:
        """The likeliest first, so each comes after those that it depends on."""
        matches, reach = self._matches, 1.0
        recent, match = matches.recent, matches.current
        drafts: list[Draft] = []
        chain: list[int] = []
        self._predicted.clear()
        while len(chain) < room:
            copied = matches.guess(match) if match else (0, 0.0)
            guesses = [copied]
            if self._asks(drafts, len(chain), reach, copied[1], pays) and (
                predicted := self._predict(token_ids, features, sampler, chain)
            ):
                guesses = _combined(predicted, copied)
                self._predicted.append((predicted[0], guesses[0][0]))
            elif not self._chain:
                guesses = _combined([self._sources.phrases().after(recent)], copied)
            drafts += [
                Draft(token, reach * chance, len(chain), is_alternative=rank > 0)
                for rank, (token, chance) in enumerate(guesses)
                if reach * chance >= _LEAST_CHANCE
            ]
            token, chance = guesses[0]
            if (reach := reach * chance) < _LEAST_CHANCE:
                break
            chain.append(token)
            recent.append(token)
            match = matches.advance(match, recent)
        return sorted(drafts, key=lambda draft: -draft.chance)[:room]

    def _asks(
        self, drafts: list[Draft], depth: int, reach: float, match_chance: float, pays: Pays
    ) -> bool:
        """Whether to ask the predictor. It must have been asked for every earlier link too."""
        if not self._predictor or len(self._predicted) < depth or match_chance >= _SURE_MATCH:
            return False
        chances = [draft.chance for draft in drafts]
        return pays(chances, reach, self._usual_chance) or (
            self._unasked >= self._pause and pays(chances, reach, self._predictor.usual_chance)
        )

    def _predict(
        self,
        token_ids: list[int],
        features: Sequence[np.ndarray],
        sampler: Sampler,
        drafted: list[int],
    ) -> list[Guess]:
        if not self._chain:  # only now, since on some CPUs no guess ever pays
            self._sources.load(lambda: True)
        if not (self._predictor and self._sources.predictor):
            return []
        is_usual = self._judged and self._unasked <= _MOST_UNREAD  # the first reads the prompt
        if self._unasked >= self._pause:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._unasked, began = 0, time.perf_counter()
        try:
            chain = self._chain = self._chain or self._predictor.new_chain()
            logits = chain.next(drafted[-1]) if drafted else chain.first(token_ids, features)
            (token, lead), *alternatives = sampler.guess(
                logits, self._predictor.token_ids, len(drafted)
            )
        except Exception as error:
            log.debug("This reply goes on without %s: %s", self._predictor.description, error)
            self._predictor = self._chain = None
            return []
        if is_usual:
            self._sources.record(time.perf_counter() - began)
        lead, lift = min(lead, _MOST_CHANCE), math.exp(self._bias)
        chance = min(lift * lead / (lift * lead + 1 - lead), _MOST_CHANCE)
        # The alternatives share the remaining chance, and get less if the predictor has been poor.
        share = min(lift, 1) * (1 - chance) / (1 - lead)
        return [(token, chance), *((each, share * weight) for each, weight in alternatives)]


def _combined(predicted: list[Guess], copied: Guess) -> list[Guess]:
    """The tokens of both sources, the likeliest first."""
    (token, chance), *alternatives = predicted
    other, other_chance = copied
    if token == other:
        low, high = sorted((chance, other_chance))
        chances = {token: high + (1 - high) * low * 0.7}
    else:
        not_both = 1 - chance * other_chance
        chances = {
            token: chance * (1 - other_chance) / not_both,
            other: other_chance * (1 - chance) / not_both,
        }
    left = 1 - sum(chances.values())
    for each, stated in alternatives:
        chances[each] = chances.get(each, 0) + left * stated / (1 - chance)
    return sorted(chances.items(), key=lambda guess: -guess[1])
