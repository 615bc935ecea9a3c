"""Each loss and its derivative, in the form that encryption can follow.

With a row's scores `s`, its margins are `m = A s`, and the loss's gradient by `s` is
`A^T (link(m) - offset)`. The row's owner knows `A` and the offset, so only the link is computed on
ciphertexts.

| loss     | margins                            | link     | offset     |
|----------|------------------------------------|----------|------------|
| squared  | the scores                         | identity | the target |
| logistic | the scores                         | sigmoid  | the label  |
| softmax  | each other score less the true one | sigmoid  | 0          |

The last is the one-versus-each bound on cross-entropy (Titsias, 2016), which needs no division.
"""

from dataclasses import dataclass
from functools import cached_property
from math import log, sqrt

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

from hecompile.common.arrays import Floats, Indices
from hecompile.federated.training.layer import SOFTMAX, SQUARED

_LONGEST_ROW = 3
"""In typical lengths. A classifier's longer rows are scaled down, which bounds their scores."""
_EIGENVALUE_TOLERANCE = 1e-3


def margin_count(loss: str, outputs: int) -> int:
    return outputs - (loss == SOFTMAX)


def loss_at_zero(loss: str, outputs: int) -> float:
    """A row's mean loss under weights of zero. Quantities are standardized."""
    return margin_count(loss, outputs) * (0.5 if loss == SQUARED else log(2))


def longest_row(inputs: int) -> float:
    return _LONGEST_ROW * sqrt(inputs)


@dataclass(frozen=True, eq=False)
class Objective:
    """The sum of one party's losses. Its `rows` are standardized, and end in a 1 for the bias."""

    loss: str
    rows: Floats
    targets: Floats

    @classmethod
    def of(cls, loss: str, features: Floats, targets: Floats) -> "Objective":
        rows = np.column_stack([features, np.ones(len(features))])
        if loss != SQUARED:
            rows *= np.minimum(1, longest_row(rows.shape[1]) / np.linalg.norm(rows, axis=1))[
                :, None
            ]
        return cls(loss, rows, targets)

    @cached_property
    def classes(self) -> Indices:
        return np.asarray(self.targets.argmax(axis=1))

    @cached_property
    def _others(self) -> Indices:
        outputs = self.targets.shape[1]
        return (self.classes[:, None] + np.arange(1, outputs)) % outputs

    def margins(self, weights: Floats) -> Floats:
        scores = self.rows @ weights
        if self.loss != SOFTMAX:
            return scores
        own = np.take_along_axis(scores, self.classes[:, None], 1)
        return np.take_along_axis(scores, self._others, 1) - own

    def pulled_back(self, residuals: Floats) -> Floats:
        """From a derivative by the margins to one by the weights."""
        if self.loss == SOFTMAX:
            by_score = -self.targets * residuals.sum(axis=1, keepdims=True)
            np.put_along_axis(by_score, self._others, residuals, 1)
            residuals = by_score
        return self.rows.T @ residuals

    @property
    def offsets(self) -> Floats:
        return np.zeros(self._others.shape) if self.loss == SOFTMAX else self.targets

    def value(self, weights: Floats) -> float:
        margins = self.margins(weights)
        if self.loss == SQUARED:
            return float(((margins - self.targets) ** 2).sum() / 2)
        return float((np.logaddexp(0, margins) - self.offsets * margins).sum())

    def curvature(self) -> float:
        """A bound on the Hessian's eigenvalues, at any weights."""
        shape = (self.rows.shape[1], self.targets.shape[1])
        size = shape[0] * shape[1]
        hessian = LinearOperator(
            (size, size), lambda v: self.pulled_back(self.margins(v.reshape(shape))).ravel()
        )
        start = np.random.default_rng(0).normal(size=size)  # No secret; it makes runs repeatable.
        (largest,), _ = eigsh(hessian, 1, v0=start, tol=_EIGENVALUE_TOLERANCE)
        return float(largest) * (1 + _EIGENVALUE_TOLERANCE) / (1 if self.loss == SQUARED else 4)

    def compressed(self) -> "Objective":
        """One with the same gradient. A squared loss needs no more rows than it has columns."""
        if self.loss != SQUARED:
            return self
        basis, rows = np.linalg.qr(self.rows)
        return Objective(self.loss, rows, basis.T @ self.targets)
