"""The clauses on errors as a share of a column's standard deviation."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from hecompile.analysis.accuracy.clauses import SIGNIFICANCE, Clause
from hecompile.common.arrays import Floats

FLOAT32_NOISE = 2.0**-20
"""The relative error that a model's own float32 sums may have: eight units in the last place."""

_STANDARD_ERRORS = 1.645
_UNSEEN_ROW = 2
"""The worst of all later rows is taken to be this many times as far off as the worst one seen."""


class Columns:
    """A model's values, `[rows, positions, columns]`, with weights that broadcast to them."""

    def __init__(
        self,
        output: str,
        names: Sequence[str],
        expected: Floats,
        weights: Floats,
        limit: float,
        precision: float = FLOAT32_NOISE,
    ) -> None:
        self.output, self.names, self.limit = output, names, limit
        # Where the model itself gives no number, there is nothing to stray from.
        finite = np.isfinite(expected)
        self._expected = np.where(finite, expected, 0)
        weights = finite * weights
        self._counted = weights > 0
        self._weights = weights / np.maximum(weights.sum(axis=(0, 1)), 1e-300)
        mean = (self._weights * self._expected).sum(axis=(0, 1))
        deviations = (self._weights * (self._expected - mean) ** 2).sum(axis=1)
        variance = deviations.sum(axis=0)
        self.spread = _floored(np.sqrt(variance), np.abs(mean) * precision, limit)
        is_floored = self.spread**2 > 1.01 * variance
        by_row = deviations / self.spread**2
        self._variance_shares = np.where(is_floored, self._weights.sum(axis=1), by_row)

    def errors(self, found: Floats) -> Floats:
        """In standard deviations."""
        with np.errstate(all="ignore"):
            errors = np.where(self._counted, np.abs(found - self._expected), 0) / self.spread
        return np.asarray(np.fmin(errors, 1e100))

    def rms_clause(self, kind: str, errors: Floats) -> Clause:
        squares = (self._weights * errors**2).sum(axis=1)
        total = squares.sum(axis=0)
        # The standard error of the figure's logarithm, by the delta method.
        influence = squares / np.maximum(total, 1e-300) - self._variance_shares
        noise, rms = np.sqrt((influence**2).sum(axis=0)) / 2, np.sqrt(total)
        rows = len(errors)
        quantile = special.stdtrit(max(rows - 1, 1), SIGNIFICANCE / len(rms))
        lower = rms * np.exp(quantile * noise) * (rows > 2)
        forecast = rms * np.exp(_STANDARD_ERRORS * noise)
        support = np.full(len(rms), rows)
        return Clause(kind, self.output, self.names, self.limit, rms, lower, forecast, support)

    def row_clause(self, errors: Floats, limit: float) -> Clause:
        """One bad row is certain, so the only doubt is in the standard deviation."""
        worst, rows = errors.max(axis=(0, 1)), len(errors)
        influence = self._variance_shares - self._weights.sum(axis=1)
        noise = np.sqrt((influence**2).sum(axis=0)) / 2
        quantile = special.stdtrit(max(rows - 1, 1), SIGNIFICANCE / len(worst))
        lower, support = worst * np.exp(quantile * noise) * (rows > 2), np.full(len(worst), rows)
        return Clause(
            "row", self.output, self.names, limit, worst, lower, _UNSEEN_ROW * worst, support
        )


def _floored(deviation: Floats, rounding: Floats, limit: float) -> Floats:
    """No column is held to less than its own rounding. A constant one borrows a neighbour's."""
    spread = np.maximum(deviation, rounding / limit)
    varies = deviation > rounding / 64
    borrowed = spread[varies].min() if varies.any() else spread.max() or 1.0
    return np.where(varies, spread, np.maximum(spread, borrowed))
