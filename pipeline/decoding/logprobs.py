"""Log-probabilities of a reply's tokens, and of a prompt's."""

import math
from collections.abc import Callable

import numpy as np

from pipeline.decoding.scores import Floats, Scores
from pipeline.errors import NumericalError
from pipeline.reply import Candidate, TokenLogprobs
from pipeline.text.tokenizer import Tokenizer

Measure = Callable[[int, Floats], TokenLogprobs]  # of a token, from the logits before it


def measure_for(tokenizer: Tokenizer, alternatives: int) -> Measure:
    scores = Scores(tokenizer.size)

    def measure(token_id: int, logits: Floats) -> TokenLogprobs:
        np.copyto(scores.values, logits[: len(scores.values)])
        with np.errstate(invalid="ignore"):
            log_total = scores.log_total()
        if not math.isfinite(logits[token_id] - log_total):
            raise NumericalError
        top = scores.best(alternatives)[:alternatives].tolist() if alternatives else []
        chosen, *others = (
            Candidate(token, tokenizer.spell(token), float(logits[token]) - log_total)
            for token in (token_id, *top)
        )
        return TokenLogprobs(chosen, tuple(others))

    return measure
