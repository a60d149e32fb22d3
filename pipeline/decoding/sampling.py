"""Picks each token of a reply from the model's logits."""

import math
import random
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.decoding.options import Options
from pipeline.decoding.penalties import Penalties
from pipeline.decoding.scores import Floats, Noise, Scores
from pipeline.errors import InvalidInput, NumericalError
from pipeline.text.grammar import Grammar

_RIVALS_WITHIN = 8  # logits below the best, within which tokens are weighed for a guess
_MOST_ALTERNATIVES, _LEAST_WEIGHT = 2, 0.02  # beside a guess. Others are too seldom right.


class Sampler:
    """Call ``pick`` once for each token of the reply, in order, and for no rejected draft."""

    def __init__(
        self,
        options: Options,
        generation_config: Mapping[str, Any],
        prompt_ids: Sequence[int],
        vocabulary_size: int,
        end_ids: Collection[int],
        grammar: Grammar | None = None,
    ) -> None:
        highest = max(options.logit_bias or [0])
        if highest >= vocabulary_size:
            raise InvalidInput(
                f"logit_bias has the id {highest}, but this model's ids end at "
                f"{vocabulary_size - 1}. Use ids from its own tokenizer."
            )
        options = options.with_defaults(generation_config)
        self._temperature = options.temperature or 0
        self._filters = (
            options.top_k or 0,
            1 if options.top_p is None else options.top_p,
            options.min_p or 0,
        )
        self._random = random.Random(None if options.seed is None else options.seed % 2**64)
        self._seeds: deque[int] = deque()  # one for each coming token, however it is chosen
        self._penalties = Penalties(options, prompt_ids, vocabulary_size)
        self._scores = Scores(vocabulary_size)
        self._grammar = grammar
        # Nothing can follow an end token in a grammar, so there it is never ignored.
        self.end_ids = frozenset(() if options.ignore_eos and not grammar else end_ids)
        self.finished = False

    def forced(self) -> list[int]:
        """The next tokens that ``pick`` will return whatever the logits are."""
        return self._grammar.forced() if self._grammar and not self.finished else []

    def pick(self, logits: Floats) -> int:
        logits = logits[: len(self._scores.values)]
        best = int(logits.argmax())  # the first NaN, if there is one
        if not (math.isfinite(logits[best]) and math.isfinite(logits.min())):
            raise NumericalError
        if self.forced():
            return self.pick_forced()
        return self._take(self._choose(logits, best))

    def pick_forced(self) -> int:
        """The first of ``forced()``, which needs no logits."""
        return self._take(self.forced()[0])

    def guess(
        self, logits: Floats, token_ids: np.ndarray | None, ahead: int
    ) -> list[tuple[int, float]]:
        """What ``pick`` would make of a drafter's logits, ``ahead`` tokens after the next one.

        ``logits`` are for ``token_ids``, or for all tokens if that is None. Returns the token and
        then its likeliest alternatives, each with a weight from 0 to 1.
        """
        scores = self._scores.values
        if not math.isfinite(logits.sum()):
            raise NumericalError
        if token_ids is None:
            np.copyto(scores, logits[: len(scores)])
        else:
            known = token_ids.searchsorted(len(scores))
            scores.fill(-np.inf)
            scores[token_ids[:known]] = logits[:known]
        self._penalties.apply(scores)
        if not math.isfinite(scores[token := int(scores.argmax())]):
            raise NumericalError
        rivals = np.flatnonzero(scores >= scores[token] - _RIVALS_WITHIN)
        sums = scores[rivals] - scores[token]
        if self._temperature:
            noise = self._noise(ahead)
            token = self._scores.draw(noise, self._temperature, *self._filters)
            sums = sums + self._temperature * noise.of(rivals)
        weights = np.exp(sums - sums.max())
        weights /= weights.sum()
        lead = float(weights[rivals == token].sum())
        weights = weights.clip(max=lead)  # whatever outweighs the token has lost the draw to it
        others = np.flatnonzero((weights >= _LEAST_WEIGHT) & (rivals != token))
        nearest = others[np.argsort(-weights[others])[:_MOST_ALTERNATIVES]]
        alternatives = zip(rivals[nearest].tolist(), weights[nearest].tolist(), strict=True)
        return [(token, lead), *alternatives]

    def _seed(self, ahead: int) -> int:
        while len(self._seeds) <= ahead:
            self._seeds.append(self._random.getrandbits(64))
        return self._seeds[ahead]

    def _noise(self, ahead: int) -> Noise:
        return Noise(self._seed(ahead), len(self._scores.values))

    def _take(self, token: int) -> int:
        self._seed(0)  # every token uses up one seed, even if it needed no draw
        self._seeds.popleft()
        self._penalties.record(token)
        self.finished = token in self.end_ids
        if self._grammar and not self.finished:
            self._grammar.advance(token)
            self.finished = self._grammar.complete
        return token

    def _choose(self, logits: Floats, best: int) -> int:
        scores, greedy = self._scores.values, not self._temperature
        if greedy and not self._penalties and self._allows(best):
            return best
        np.copyto(scores, logits)
        self._penalties.apply(scores)
        if greedy and self._penalties and self._allows(best := int(scores.argmax())):
            return best
        if self._grammar:
            np.copyto(scores, -np.inf, where=self._grammar.forbidden())
        if greedy:
            return int(scores.argmax())
        return self._scores.draw(self._noise(0), self._temperature, *self._filters)

    def _allows(self, token: int) -> bool:
        return not self._grammar or self._grammar.allows(token)
