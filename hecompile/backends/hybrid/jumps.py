"""A function as a continuous part, for a table, plus jumps, which comparisons take exactly."""

import numpy as np

from hecompile.backends.hybrid.builder import Builder, Form
from hecompile.backends.hybrid.domains import Curves
from hecompile.backends.hybrid.functions import Jump, jumped
from hecompile.backends.hybrid.values import Value
from hecompile.common.arrays import Floats, Indices

_POINTS, _BISECTIONS = 4097, 64
_MOST_JUMPS, _MOST_IN_ALL = 128, 4096
"""For one channel, and for all. With more, the table has to follow them."""
_SPANS_SEARCHED = 2
"""On each side of the values seen, which is as far as a checked table reaches."""


def without_jumps(
    builder: Builder, curves: Curves, which: Indices, x: Value, error: float
) -> tuple[Curves, Form]:
    """The continuous part of each channel, and the value of the jumps at `x`."""
    low, high = builder.bounds(x.form)
    seen, reach = x.seen.unusual, _SPANS_SEARCHED * np.ptp(x.seen.unusual)
    start, end = max(low.min(), seen.min() - reach), min(high.max(), seen.max() + reach)
    edges, sizes = _find(curves, np.linspace(start, end, _POINTS), error)
    if not len(edges):
        return curves, Form({}, np.zeros(len(which)))

    def continuous(points: Floats) -> Floats:
        values = curves(points)
        for edge, size in zip(edges, sizes, strict=True):
            values = values - size * (points[:, None] >= edge)
        return values

    elements = np.tile(np.arange(len(which)), len(edges))
    each = Jump(edges[:, which].ravel(), np.zeros(len(elements)), sizes[:, which].ravel())
    return continuous, jumped(builder, x[elements], [each]).scattered(elements, len(which))


def _find(curves: Curves, points: Floats, error: float) -> tuple[Floats, Floats]:
    """The edges and sizes `[jumps, channels]`. A channel with fewer has some of size 0."""
    values = curves(points)
    with np.errstate(invalid="ignore"):
        steps = np.abs(np.diff(values, axis=0))
        is_jump = np.isfinite(steps[1:-1]) & (steps[1:-1] > 4 * (steps[:-2] + steps[2:] + error))
    at, channel = np.nonzero(is_jump)
    count = int(is_jump.sum(axis=0).max())
    if not 0 < count <= _MOST_JUMPS or len(at) > _MOST_IN_ALL:
        return np.empty((0, 0)), np.empty((0, 0))
    start, end = points[at + 1], points[at + 2]
    below, above = values[at + 1, channel], values[at + 2, channel]
    for _ in range(_BISECTIONS):
        # Floats crowd at zero, where halving would never arrive.
        middle = np.where((start < 0) & (end > 0), 0, (start + end) / 2)
        found = curves(middle)[np.arange(len(at)), channel]
        is_later = np.abs(above - found) > np.abs(found - below)
        start, below = np.where(is_later, [middle, found], [start, below])
        end, above = np.where(is_later, [end, above], [middle, found])
    # A pole is no jump: it grows as it is approached.
    is_bounded = np.abs(above - below) <= 2 * steps[at + 1, channel]
    edges, sizes = np.zeros((2, count, values.shape[1]))
    place = np.cumsum(is_jump, axis=0)[at, channel] - 1, channel
    edges[place], sizes[place] = end, np.where(is_bounded, above - below, 0)
    is_used = sizes.any(axis=1)
    return edges[is_used], sizes[is_used]
