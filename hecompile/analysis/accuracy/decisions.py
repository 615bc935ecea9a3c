"""The clauses on predictions: all of them, each class, the best k, and any threshold.

Scores are `[rows, positions, classes]` and weights `[rows, positions]`. Each position of each row
is one prediction.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.analysis.accuracy.boundaries import Ranking
from hecompile.analysis.accuracy.clauses import (
    RAREST_THRESHOLD,
    SCORE_SLACK,
    STANDARD_ERRORS,
    Clause,
    share_lower_bound,
)
from hecompile.analysis.accuracy.quantities import FLOAT32_NOISE
from hecompile.common.arrays import Floats, Indices

_NEAREST_SHARE, _FEWEST_NEAREST = 0.1, 16
_CLASS_SHARE, _FEWEST_BY_CLASS = 0.125, 8
_THRESHOLD_SHARE, _FEWEST_BY_THRESHOLD = 0.5, 12
_MOST_FORECAST_CLASSES = 128
_THRESHOLDS = RAREST_THRESHOLD * 2 ** (np.arange(15) / 2)


def _totals(groups: Indices, events: Floats, size: int) -> tuple[Floats, Floats]:
    """For each group, the sum of `events[rows, any]` and the sum of the squares of its row sums."""
    rows, columns = np.nonzero(events)
    cells, inverse = np.unique(rows * size + groups[rows, columns], return_inverse=True)
    sums = np.bincount(inverse, events[rows, columns], len(cells)).astype(np.float64)
    by_group = (np.bincount(cells % size, x, size).astype(np.float64) for x in (sums, sums**2))
    return next(by_group), next(by_group)


def changes_clause(
    kind: str, output: str, changes: Floats, total: float, limit: float, forecast: float = 0.0
) -> Clause:
    """The share that `changes[rows, any]` are of `total`."""
    by_row, totals = changes.reshape(len(changes), -1).sum(axis=1), np.array([max(total, 1e-300)])
    events = np.array([by_row.sum()])
    lower = share_lower_bound(events, np.array([by_row @ by_row]), totals, 1)
    return Clause(kind, output, ("",), limit, events / totals, lower, forecast / totals, totals)


def class_clause(
    output: str,
    names: Sequence[str],
    classes: tuple[Indices, Indices],
    weights: Floats,
    tolerance: float,
    forecast: Floats | None = None,
) -> Clause:
    """What each class gains and loses, given the model's classes and the program's."""
    expected, found = classes
    changes, count = weights * (expected != found), len(names)
    events, squares = _totals(np.hstack(classes), np.hstack([changes, changes]), count)
    sizes = np.bincount(expected.ravel(), weights.ravel(), count).astype(np.float64)
    either = sizes + np.bincount(found.ravel(), changes.ravel(), count)
    at_least_one = np.where(sizes > 0, sizes, 1)
    lower = share_lower_bound(events, squares, either, count) * either / at_least_one
    forecast = np.zeros(count) if forecast is None else forecast
    limit = SCORE_SLACK * tolerance
    return Clause("class", output, names, limit, events / at_least_one, lower, forecast, sizes)


class Labels:
    """An output of labels, `[rows, positions]`, of which only the changes can be counted."""

    def __init__(
        self, output: str, expected: NDArray[Any], weights: Floats, tolerance: float
    ) -> None:
        self.output, self.expected = output, expected
        self.weights, self.tolerance = weights, tolerance

    def clauses(self, found: NDArray[Any]) -> Iterator[Clause]:
        both = np.stack([self.expected, found.reshape(self.expected.shape)])
        labels, codes = np.unique(both, return_inverse=True)
        ours, theirs = codes.reshape(both.shape)
        changes, total = self.weights * (ours != theirs), self.weights.sum()
        yield changes_clause("predictions", self.output, changes, total, self.tolerance)
        names = [str(label) for label in labels]
        yield class_clause(self.output, names, (ours, theirs), self.weights, self.tolerance)


class Contest:
    """Scores of which the best `chosen` win. A tie in the model has several right answers."""

    def __init__(
        self,
        output: str,
        names: Sequence[str],
        scores: Floats,
        weights: Floats,
        tolerance: float,
        chosen: int = 1,
        expects_all: bool = True,
    ) -> None:
        """With `expects_all`, a class that wins in none of these rows may still win in others."""
        self.output, self.names, self.tolerance, self.chosen = output, names, tolerance, chosen
        self._scores = flat = scores.reshape(-1, scores.shape[-1])
        best = np.argpartition(-flat, (chosen - 1, chosen), axis=1)
        self._winner, self._runner_up = best[:, chosen - 1], best[:, chosen]
        self._each = np.arange(len(flat))
        self._last, self._next = flat[self._each, self._winner], flat[self._each, self._runner_up]
        self._rounding = FLOAT32_NOISE * (np.abs(self._last) + flat.std())
        self.tied = (self._last - self._next <= self._rounding).reshape(weights.shape)
        self.weights, untied = weights, (weights * ~self.tied).ravel()
        rounding = FLOAT32_NOISE * float(flat.std())
        leads = Ranking(self._last - self._next, untied, rounding)
        self._nearest = leads.lowest(_NEAREST_SHARE, _FEWEST_NEAREST)

        self.sizes = np.bincount(self._winner, weights.ravel(), len(names))
        self._boundaries = {}
        classes = np.argsort(-self.sizes)[: _MOST_FORECAST_CLASSES * (chosen == 1)]
        for number in classes if expects_all else classes[self.sizes[classes] > 0]:
            rival = np.where(self._winner == number, self._runner_up, self._winner)
            margins = flat[:, number] - flat[self._each, rival]
            ranking = Ranking(margins, untied, max(rounding, np.abs(margins).min()))
            near = ranking.around(ranking.count_above(0), _CLASS_SHARE, _FEWEST_BY_CLASS)
            # A class that no row comes near is as good as never predicted.
            if ranking.count_above(-near.span / 4):
                self._boundaries[int(number)] = near, rival[near.members]

    def clauses(self, found: Floats) -> Iterator[Clause]:
        flat, weights = found.reshape(self._scores.shape), self.weights
        errors = flat - self._scores
        if self.chosen == 1:
            picks = flat.argmax(axis=1)[:, None]
        else:
            picks = np.argpartition(-flat, self.chosen - 1, axis=1)[:, : self.chosen]
        lowest_right = (self._last - self._rounding)[:, None]
        wrong = (np.take_along_axis(self._scores, picks, axis=1) < lowest_right).sum(axis=1)
        changes = weights * wrong.reshape(weights.shape)

        near = self._nearest.members
        closing = errors[near, self._runner_up[near]] - errors[near, self._winner[near]]
        far = changes.sum() - changes.ravel()[near].sum()
        forecast = self._nearest.crossings(closing, STANDARD_ERRORS)
        forecast += far + STANDARD_ERRORS * np.sqrt(max(far, 0))
        kind, total = "predictions" if self.chosen == 1 else "best", self.chosen * weights.sum()
        yield changes_clause(kind, self.output, changes, total, self.tolerance, forecast)
        if self.chosen > 1:
            return

        by_class = np.zeros(len(self.names))
        for number, (boundary, rivals) in self._boundaries.items():
            moves = np.abs(errors[boundary.members, number] - errors[boundary.members, rivals])
            by_class[number] = boundary.crossings(moves, 2) / boundary.above
        expected = self._winner.reshape(weights.shape)
        classes = expected, np.where(wrong, picks[:, 0], self._winner).reshape(weights.shape)
        yield class_clause(self.output, self.names, classes, weights, self.tolerance, by_class)


class Thresholds:
    """One score, `[rows, positions]`: the rows that pass any threshold still pass it.

    A score that several rows share may be off by `tie_noise` before they count as lost.
    In `name`, `{share}` stands for the share of the rows that pass.
    """

    def __init__(
        self,
        output: str,
        name: str,
        scores: Floats,
        weights: Floats,
        tolerance: float,
        tie_noise: float,
    ) -> None:
        self.output, self.name, self.limit = output, name, SCORE_SLACK * tolerance
        ranking = Ranking(scores.ravel(), weights.ravel(), tie_noise)
        self._ranking, self._rows = ranking, ranking.order // scores.shape[1]
        ranked = ranking.scores
        same = -np.diff(ranked) <= FLOAT32_NOISE * np.abs(ranked[1:]) / 8
        self._slack = np.zeros(scores.size)
        self._slack[ranking.order] = tie_noise * (np.r_[same, False] | np.r_[False, same])
        self._scores = scores.ravel()
        # A threshold lies midway between two different scores.
        ranks = np.flatnonzero(~same) + 1
        at = np.searchsorted(ranking.cumulative[ranks], _THRESHOLDS * ranking.cumulative[-1])
        self._ranks = ranks[np.unique(at[at < len(ranks)])].tolist()
        self._near = [
            ranking.around(rank, _THRESHOLD_SHARE, _FEWEST_BY_THRESHOLD) for rank in self._ranks
        ]

    def clauses(self, found: Floats) -> Iterator[Clause]:
        if not self._ranks:
            return
        ranking = self._ranking
        falls = self._scores - found.ravel() - self._slack
        moved = ranking.scores - falls[ranking.order]
        events, squares, forecast = np.zeros((3, len(self._ranks)))
        for at, (rank, near) in enumerate(zip(self._ranks, self._near, strict=True)):
            lost = np.flatnonzero(moved[:rank] <= ranking.scores[rank - 1 : rank + 1].mean())
            by_row = np.bincount(self._rows[lost], ranking.weights[lost])
            events[at], squares[at] = by_row.sum(), by_row @ by_row
            # The worst of many thresholds has a margin of its own.
            forecast[at] = near.crossings(falls[near.members], 0.5) / near.above
        passing = ranking.cumulative[self._ranks]
        lower = share_lower_bound(events, squares, passing, 2 * len(passing))
        shares = passing / ranking.cumulative[-1]
        names = [self.name.replace("{share}", f"{share:.1%}") for share in shares]
        measured = events / passing
        yield Clause(
            "threshold", self.output, names, self.limit, measured, lower, forecast, passing
        )
