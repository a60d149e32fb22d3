"""Exact draws from a large vocabulary, without sorting it or exponentiating all of it.

The scores are viewed as a grid of 32 rows. One pass finds each column's peak, and the peaks
bound everything else: which tokens can be among the best, and how much a column can weigh.
"""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_ROWS = 32
_PROPOSALS = 96  # each is accepted with a chance of at least 1 / _ROWS
_LOWEST = np.finfo(np.float32).min
_COLDEST = 1e-12  # as good as greedy, and safe to divide by in float32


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

    def draw(self, seed: int, temperature: float, top_k: int, top_p: float, min_p: float) -> int:
        """A token from the softmax, after the filters in the order of their arguments.

        A filter keeps or drops tokens of equal score together.
        """
        temperature = max(temperature, _COLDEST)
        if 0 < top_k < len(self.values):
            return self._draw_among(self.best(top_k), seed, temperature, top_p, min_p)
        random = _generator(seed)
        peaks = self._grid.max(axis=0)
        top = peaks.max()
        heights = _weights(peaks, top, temperature)
        floor = np.float32(top + temperature * math.log(min_p)) if min_p else _LOWEST
        while True:
            token = self._draw_above(floor, peaks, heights, random, temperature)
            score = self.values[token]
            if score == top or top_p == 1:
                return token
            if self._in_nucleus(score, peaks, heights, temperature, top_p):
                return token
            floor = np.nextafter(score, top)  # whatever scores no better is outside too

    def _draw_among(
        self, ranked: NDArray[np.intp], seed: int, temperature: float, top_p: float, min_p: float
    ) -> int:
        scores = self.values[ranked]
        weights = _weights(scores, scores[0], temperature)
        ends = weights.cumsum(dtype=np.float64)
        last = ends.searchsorted(top_p * ends[-1])
        kept = np.count_nonzero((scores >= scores[last]) & (weights >= min_p))
        if kept == 1:  # common, and seeding a generator is slow
            return int(ranked[0])
        return int(ranked[ends.searchsorted(_generator(seed).random() * ends[kept - 1], "right")])

    def _draw_above(
        self,
        floor: np.float32,
        peaks: Floats,
        heights: Floats,
        random: "np.random.Generator",
        temperature: float,
    ) -> int:
        """Rejection sampling: propose a column by its peak's weight, then any row of it."""
        ends = np.cumsum(heights * (peaks >= floor), dtype=np.float64)
        while True:
            across, down, luck = random.random((3, _PROPOSALS))
            columns = ends.searchsorted(across * ends[-1], "right")
            tokens = (down * _ROWS).astype(np.intp) * len(peaks) + columns
            scores = self._grid.take(tokens)
            accepted = (scores >= floor) & (luck < _weights(scores, peaks[columns], temperature))
            if accepted.any():
                return int(tokens[accepted.argmax()])

    def _in_nucleus(
        self, score: np.float32, peaks: Floats, heights: Floats, temperature: float, top_p: float
    ) -> bool:
        """Whether the better tokens together have a probability below ``top_p``."""
        top = peaks.max()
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


def _generator(seed: int) -> "np.random.Generator":
    return np.random.Generator(np.random.PCG64(seed))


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
