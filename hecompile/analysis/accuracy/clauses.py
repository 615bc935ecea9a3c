"""The limits of the promise, and the record of one clause as measured on some rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from hecompile.common.arrays import Floats

SCORE_SLACK = 5
"""The limit on one class's changes, on its scores and at a threshold, in tolerances."""
ROW_SLACK = 25
"""The limit on the worst row of a quantity, in tolerances."""
RAREST_THRESHOLD = 0.005
"""The promise covers a threshold that at least this share of the rows pass."""
STANDARD_ERRORS = 1.645
"""A forecast's margin, which leaves a chance of 5% that the truth is higher."""
SIGNIFICANCE = 0.01
"""The chance that the lower bounds of one clause, all together, overstate the truth."""


@dataclass(frozen=True, eq=False)
class Clause:
    """One clause of the promise, with a figure for each of its classes or columns."""

    kind: str
    """A key of `runtime.report.WORDING`."""
    output: str
    subjects: Sequence[str]
    limit: float
    measured: Floats
    lower_bound: Floats
    """What the figure is at least, on all rows of this kind, with 99% confidence."""
    forecast: Floats
    """What it may come to on other rows. It grows about in proportion to the error."""
    support: Floats
    """How many predictions or rows each figure is a share of."""
    pairs: Floats | None = None
    """To plot, `[2, points]`: the model's values in the worst column, and the program's."""

    @property
    def evident(self) -> Floats:
        """The figures that these rows establish. One change in a class of five proves nothing."""
        return self.lower_bound if self.kind in ("class", "threshold") else self.measured

    @property
    def excesses(self) -> Floats:
        return np.asarray(np.maximum(self.evident, self.forecast) / self.limit)


def share_lower_bound(events: Floats, squares: Floats, totals: Floats, tests: int) -> Floats:
    """The Clopper-Pearson bound on `events / totals`, with Bonferroni's correction for `tests`.

    `squares` sums the square of each row's events. Events that come many to a row, as pixels do,
    or in rows of a high weight, count as that many times fewer.
    """
    cluster = np.divide(squares, events, out=np.ones_like(events), where=events > 0)
    hits, misses = events / cluster, np.maximum(totals - events, 0) / cluster
    bound = special.betaincinv(np.maximum(hits, 1), misses + 1, SIGNIFICANCE / tests)
    return np.where(events > 0, bound, 0.0)
