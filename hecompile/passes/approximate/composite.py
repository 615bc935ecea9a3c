"""Composite polynomials, for a function that bends in a small part of a wide interval.

Minimax approximations of the sign function are composed (Lee, Lee, No and Kim, 2022). Each one
magnifies the middle of [-1, 1] and holds the rest away from zero. With u their result, a function
that is straight on both sides of its bend is close to

    offset(u) + x * slope(u)

for two short series, which are fitted to the data. ReLU needs only the second, a sigmoid only the
first. The work grows with the sum of the degrees, and the resolution with their product.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev

from hecompile.common.arrays import Bounds, Floats
from hecompile.passes.approximate.chebyshev import Samples, evaluate_series, gram
from hecompile.passes.approximate.intervals import ChannelFunction

_GAP = 0.9
"""A stage of degree d approximates the sign outside +-_GAP / d."""
_PEAK = 0.98  # so that noise takes no value out of the next stage's interval
_RIDGE = 1e-13
_SIMPLER = 2.0
"""One series is taken in place of two if it has at most this many times their squared error."""


@dataclass(frozen=True, eq=False)
class Composite:
    stages: tuple[Floats, ...]
    """The Chebyshev coefficients of each sign approximation, first to last."""
    offset: Floats | None  # [channels, degree + 1]
    slope: Floats | None

    def evaluate(self, x: Floats) -> Floats:
        """`[points, channels]`, for `x[points]`."""
        u = _magnified(self.stages, x)[:, None]
        offset, slope = (
            0.0 if series is None else evaluate_series(series, u)
            for series in (self.offset, self.slope)
        )
        return np.asarray(offset + x[:, None] * slope)


@cache
def sign_stage(degree: int) -> Floats:
    """The odd polynomial that is at most `_PEAK`, and as high as can be outside the gap."""
    from scipy.optimize import linprog

    x = np.sin(np.linspace(0, np.pi / 2, 64 * degree))
    odd, is_outside = chebyshev.chebvander(x, degree)[:, 1::2], x >= _GAP / degree
    # The last unknown is the least value outside the gap.
    at_most = np.c_[odd, np.zeros(len(x))]
    at_least = np.c_[-odd, is_outside]
    limits = np.r_[np.full(len(x), _PEAK), np.zeros(len(x))]
    goal = np.r_[np.zeros(odd.shape[1]), -1]
    solution = linprog(goal, np.r_[at_most, at_least], limits, bounds=(None, None)).x
    coefficients = np.zeros(degree + 1)
    coefficients[1::2] = solution[:-1]
    return coefficients


def around_bend(function: ChannelFunction, interval: Bounds) -> Bounds:
    """An interval that contains the given one, with the function's bend at its centre."""
    low, high = start, end = interval
    channels = np.arange(len(low))
    is_open, bend = np.ones(len(low), bool), (low + high) / 2
    for _ in range(6):
        x = np.linspace(start, end, 129)
        values = np.nan_to_num(function(x), posinf=0, neginf=0)
        curvature = np.abs(np.diff(values, 2, axis=0))
        total = curvature.sum(axis=0)
        is_open &= total > 1e-10 * np.abs(values).max(axis=0)
        bend = np.where(is_open, (curvature * x[1:-1]).sum(axis=0) / (total + 1e-300), bend)
        # A kink or a jump is narrower than any grid, so the search closes in on it.
        shares = np.cumsum(curvature, axis=0) / (total + 1e-300)
        first, last = (shares > 1e-3).argmax(axis=0), (shares > 1 - 1e-3).argmax(axis=0)
        start, end = (
            x[np.maximum(first - 1, 0), channels],
            x[np.minimum(last + 3, len(x) - 1), channels],
        )
    radius = np.maximum(high - bend, bend - low)
    return bend - radius, bend + radius


def composite_points(degrees: tuple[int, ...]) -> Floats:
    """Points at the scale of each stage."""
    scales = np.cumprod([1, *(1 / _gain(sign_stage(degree)) for degree in degrees[:-1])])
    count = 8 * (max(degrees) + 1)
    near = [np.linspace(-2, 2, count) * scale for scale in scales[1:]]
    points: Floats = np.concatenate([chebyshev.chebpts1(count), *near])
    return np.unique(points)


def fit_composite(samples: Samples, degrees: tuple[int, ...]) -> Composite:
    """All degrees but the last are those of the sign approximations."""
    stages, terms = tuple(map(sign_stage, degrees[:-1])), degrees[-1] + 1
    x, weights = samples.points[:, None], samples.weights
    basis = chebyshev.chebvander(_magnified(stages, samples.points), 2 * terms - 2)
    plain, mixed, squared = (gram((weights * x**power).T @ basis) for power in range(3))
    first, second = ((weights * samples.target * x**p).T @ basis[:, :terms] for p in range(2))

    def error(fit: Composite) -> float:
        return float(np.sum(weights * (fit.evaluate(samples.points) - samples.target) ** 2))

    both = _solved(np.block([[plain, mixed], [mixed, squared]]), np.c_[first, second])
    full = Composite(stages, both[:, :terms], both[:, terms:])
    simple = min(
        Composite(stages, _solved(plain, first), None),
        Composite(stages, None, _solved(squared, second)),
        key=error,
    )
    return simple if error(simple) <= _SIMPLER * error(full) else full


def _solved(square: Floats, wanted: Floats) -> Floats:
    """The two series overlap in the middle, and a ridge keeps their coefficients small."""
    diagonal = np.einsum("cii->ci", square)
    ridged = square + _RIDGE * diagonal.max(axis=1)[:, None, None] * np.eye(square.shape[1])
    return np.asarray(np.linalg.solve(ridged, wanted[..., None])[..., 0])


def _magnified(stages: tuple[Floats, ...], x: Floats) -> Floats:
    for stage in stages:
        x = chebyshev.chebval(x, stage)
    return x


def _gain(stage: Floats) -> float:
    return float(chebyshev.chebval(0.0, chebyshev.chebder(stage)))
