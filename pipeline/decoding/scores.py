"""Exact draws from a large vocabulary, without sorting it or exponentiating all of it.

The scores are viewed as a grid of 32 rows. One pass finds each column's peak, and the peaks
bound everything else: which tokens can be among the best, and how much a column can weigh.

A draw gives each token Gumbel noise, and takes the best sum of score and noise. With the same
noise, two distributions that are alike mostly give the same token, which a drafter relies on.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_ROWS = 32
_HIGH_NOISE_BITS = np.uint32(
    2**32 // 64
)  # the 1 in 64 tokens with lower bits have the highest noise
_LOWEST = np.finfo(np.float32).min
_LEAST_TEMPERATURE = 1e-12  # as good as greedy, and safe to divide by in float32


class Noise:
    """One draw's Gumbel noise: 32 random bits a token, converted only for those that need it."""

    def __init__(self, seed: int, size: int) -> None:
        self.bits = np.random.PCG64(seed).random_raw(-(-size // 2)).view(np.uint32)[:size]

    def of(self, ids: NDArray[np.intp]) -> NDArray[np.float64]:
        return _gumbel(self.bits[ids])


class Scores:
    """A buffer of one score per token, reused at every step. ``-inf`` rules a token out."""

    def __init__(self, size: int) -> None:
        self._grid = np.full((_ROWS, -(-size // _ROWS)), -np.inf, np.float32)
        self._scratch = np.empty_like(self._grid)
        self.values: Floats = self._grid.reshape(-1)[:size]

    def best(self, count: int) -> NDArray[np.intp]:
        """The best ``count`` tokens and any that tie with the last, by score and then by id."""
        peaks = self._grid.max(axis=0)
        ids = (self.values >= _nth_largest(peaks, count)).nonzero()[0]
        scores = self.values[ids]
        ids = ids[scores >= _nth_largest(scores, count)]
        return ids[(-self.values[ids]).argsort(kind="stable")]

    def log_total(self) -> float:
        """What to subtract from a score to get its log-probability."""
        top = self.values.max()
        return float(top) + math.log(_weights(self._grid, top, 1.0, self._scratch).sum())

    def draw(self, noise: Noise, temperature: float, top_k: int, top_p: float, min_p: float) -> int:
        """A token from the softmax, after the filters in the order of their arguments.

        A filter keeps or drops tokens of equal score together.
        """
        temperature, values = max(temperature, _LEAST_TEMPERATURE), self.values
        if 0 < top_k < len(values):
            return self._draw_among(self.best(top_k), noise, temperature, top_p, min_p)
        best = values.argmax()
        top, to_beat = values[best], _gumbel(noise.bits[best])
        floor = np.float32(top + temperature * math.log(min_p)) if min_p else _LOWEST
        # To beat the best score, a token needs a score near it or high noise.
        near = min(np.float32(top + temperature * (to_beat - _gumbel(_HIGH_NOISE_BITS))), top)
        ids = np.flatnonzero((values >= near) | (noise.bits < _HIGH_NOISE_BITS))
        sums = (values[ids].astype(np.float64) - top) / temperature + noise.of(ids)
        ahead = sums > to_beat
        for token in ids[ahead][np.argsort(-sums[ahead], kind="stable")]:
            if (score := values[token]) >= floor:
                if score == top or top_p == 1 or self._in_nucleus(score, temperature, top_p):
                    return int(token)
                floor = np.nextafter(score, top)  # whatever scores no better is outside too
        return int(best)

    def _draw_among(
        self, ranked: NDArray[np.intp], noise: Noise, temperature: float, top_p: float, min_p: float
    ) -> int:
        scores = self.values[ranked]
        weights = _weights(scores, scores[0], temperature)
        ends = weights.cumsum(dtype=np.float64)
        last = ends.searchsorted(top_p * ends[-1])
        kept = np.count_nonzero((scores >= scores[last]) & (weights >= min_p))
        sums = (scores[:kept] - scores[0]) / temperature + noise.of(ranked[:kept])
        return int(ranked[sums.argmax()])

    def _in_nucleus(self, score: np.float32, temperature: float, top_p: float) -> bool:
        """Whether the better tokens together have a probability below ``top_p``."""
        peaks = self._grid.max(axis=0)
        top = peaks.max()
        heights = _weights(peaks, top, temperature)
        columns = np.flatnonzero(peaks > score)
        if len(columns) <= len(peaks) // 4:
            # These columns hold every better token. Bounds on the others nearly always decide.
            scores = self._grid.take(columns, axis=1)
            weights = _weights(scores, top, temperature)
            better, near = (weights * (scores > score)).sum(), weights.sum()
            other_peaks = (heights * (peaks <= score)).sum()
            if better < top_p * (near + other_peaks):
                return True
            if better >= top_p * (near + _ROWS * other_peaks):
                return False
        weights = _weights(self._grid, top, temperature, self._scratch)
        total = weights.sum()
        weights *= self._grid > score
        return bool(weights.sum() < top_p * total)


def _gumbel(bits: Any) -> Any:
    """Low bits give high noise."""
    return -np.log(-np.log1p((bits + 0.5) / -(2.0**32)))


def _weights(
    scores: Floats, top: Floats | np.float32, temperature: float, out: Floats | None = None
) -> Floats:
    out = np.subtract(scores, top, out=out)
    if temperature != 1:
        out *= np.float32(1 / temperature)
    return np.exp(out, out=out)


def _nth_largest(values: Floats, n: int) -> np.float32:
    """Never ``-inf``, so that a token that is ruled out cannot reach it."""
    return max(np.partition(values, -n)[-n], _LOWEST) if n <= len(values) else _LOWEST
