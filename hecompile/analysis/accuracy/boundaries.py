"""Forecasts of how many predictions cross a boundary.

Changed predictions are too few to count well, above all in a rare class. But the predictions
nearest a boundary are plentiful. Were they spread evenly over the span `h` of their scores, one
whose score moves by `d` would cross with the chance `d / h`. The sum of these chances is smooth in
the error. It also looks past the empty margin that training leaves around a boundary, where
calibration rows are scarce and new rows are not.
"""

from dataclasses import dataclass

import numpy as np

from hecompile.common.arrays import Floats, Indices


@dataclass(frozen=True, eq=False)
class Neighbourhood:
    """The predictions nearest a boundary."""

    members: Indices
    weights: Floats
    span: float
    above: float
    """The weight of the predictions above the middle of the neighbourhood."""

    def crossings(self, moves: Floats, standard_errors: float) -> float:
        """The weight that is expected to cross, if the members' scores move this far."""
        chances = self.weights * np.clip(moves / self.span, 0, 1)
        return float(chances.sum() + standard_errors * np.sqrt(chances @ chances))


class Ranking:
    """Predictions in the order of falling score. Those of no weight are left out."""

    def __init__(self, scores: Floats, weights: Floats, least_span: float) -> None:
        counted = np.flatnonzero(weights)
        self.order = counted[np.argsort(-scores[counted], kind="stable")]
        self.scores, self.weights = scores[self.order], weights[self.order]
        self.cumulative = np.concatenate([[0], np.cumsum(self.weights)])
        self._least_span = max(least_span, 1e-300)

    def count_above(self, score: float) -> int:
        return int(np.searchsorted(-self.scores, -score))

    def around(self, rank: int, share: float, fewest: int) -> Neighbourhood:
        """On each side of `rank`, a share of the smaller side, but at least `fewest`.

        The upper half of those above is left out, since a tail's last scores lie far apart.
        """
        size = len(self.order)
        reach = max(round(share * min(rank, size - rank)), fewest)
        start = max(rank - reach, rank // 2, 1)
        stop = min(max(rank + reach, start + 2 * fewest), size)
        if stop <= start:
            return Neighbourhood(self.order[:0], self.weights[:0], 1.0, 1.0)
        scores, quarter = self.scores[start - 1 : stop], (stop - start) // 4
        # One far outlier must not make the boundary look deserted.
        span = min(scores[0] - scores[-1], 4 * (scores[quarter] - scores[-1 - quarter]))
        # The logarithmic mean is exact where the scores thin out exponentially.
        first, last = self.cumulative[[start, stop]] - self.weights[[start - 1, stop - 1]] / 2
        above = float((last - first) / np.log(last / first))
        near = slice(start, stop)
        return Neighbourhood(
            self.order[near], self.weights[near], max(span, self._least_span), above
        )

    def lowest(self, share: float, fewest: int) -> Neighbourhood:
        """For scores that are distances from a boundary."""
        start = int(np.searchsorted(self.cumulative, (1 - share) * self.cumulative[-1]))
        start = max(min(start, len(self.order) - fewest), 0)
        span = max(float(self.scores[start:].max(initial=0)), self._least_span)
        above = float(self.cumulative[start])
        return Neighbourhood(self.order[start:], self.weights[start:], span, above)
