"""Least-squares polynomials for a function, one for each channel, weighted by that channel's data.

A polynomial explodes just outside its interval. So the interval is wider than the data, and a
little weight on all of it keeps the polynomial tame where no row has been yet.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import NDArray
from scipy import ndimage

from hecompile.common.arrays import Bounds, Floats, Indices

ChannelFunction = Callable[[Floats], Floats]
"""Maps `[points, channels]` to the same."""

_COUNTED_VALUES = 1 << 20
_SOLVED_ELEMENTS = 1 << 22
_EDGE_STEPS = np.geomspace(1e-7, 1, 256)[:, None]
_EDGE_GAP = 0.75
_LARGEST_PLATEAU = 8  # of a bounded activation, such as ReLU6


@dataclass(frozen=True, eq=False)
class Series:
    """Channel `c` is `coefficients[c]` as a Chebyshev series in `(x - centre[c]) / radius[c]`."""

    centre: Floats
    radius: Floats
    coefficients: Floats
    points: Floats
    """Where in [-1, 1] the fit was made."""
    target: Floats  # [points, channels]
    density: Floats  # [points, channels]: the data's share near each point


def widened(function: ChannelFunction, seen: Bounds, factor: float) -> Bounds:
    """`factor` times as wide, but short of any pole or edge of the function's domain."""
    low, high = seen
    radius = (high - low) / 2
    # A channel that never varied gets the width of those that did.
    varies = radius > 1e-9 * np.maximum(np.abs(high), np.median(radius))
    radius = np.where(varies, radius, np.median(radius[varies]) if varies.any() else 1)
    margin = (factor - 1) * radius
    below, above = _room(function, low, -margin), _room(function, high, margin)
    return low - below * margin, high + above * margin


def _room(function: ChannelFunction, start: Floats, step: Floats) -> Floats:
    """The share of `step` that can be taken."""
    size = np.abs(function(start + _EDGE_STEPS * step))
    undefined = ~np.isfinite(size)
    size = np.where(undefined, 0, size)
    peak = size.max(axis=0)
    # Past a pole the function falls again, or a clamp holds it. Mere growth goes on to the end.
    is_pole = (peak > 8 * np.maximum(size[0], size[-1])) | (
        (peak > np.maximum(2 * size[0], _LARGEST_PLATEAU)) & (size[-1] == size[-2])
    )
    edge = np.where(undefined.any(axis=0), undefined.argmax(axis=0), size.argmax(axis=0))
    return np.where(is_pole | undefined.any(axis=0), _EDGE_GAP * _EDGE_STEPS[edge, 0], 1)


def fit_series(
    function: ChannelFunction,
    values: Floats,
    channel: Indices,
    interval: Bounds,
    degree: int,
    spread: float,
) -> Series:
    """The data weighs 1 in all, and the whole interval `spread`."""
    low, high = interval
    centre, radius = (high + low) / 2, (high - low) / 2
    count = max(256, 8 * (degree + 1))
    points = np.cos(np.pi * (np.arange(count) + 0.5) / count)
    density = _density(values, channel, centre, radius, count)
    places: Floats = np.outer(points, radius)
    target, defined = _tamed(function(places + centre), density)

    # Few rows leave gaps between them that other rows will fall in.
    blurred = ndimage.uniform_filter1d(density, count // 16, axis=0)
    weights: Floats = 0.95 * density + 0.05 * blurred + spread / count
    weights[~defined] *= 1e-3
    basis = chebyshev.chebvander(points, 2 * degree)
    moments, wanted = weights.T @ basis, (weights * target).T @ basis[:, : degree + 1]
    coefficients = np.empty_like(wanted)
    step = max(1, _SOLVED_ELEMENTS // (degree + 1) ** 2)
    for start in range(0, len(wanted), step):
        some = slice(start, start + step)
        coefficients[some] = np.linalg.solve(gram(moments[some]), wanted[some, :, None])[..., 0]
    return Series(centre, radius, coefficients, points, target, density)


def gram(moments: Floats) -> Floats:
    """From the means of T_0 ... T_2d, those of T_i T_j = (T_{i+j} + T_{|i-j|}) / 2."""
    i, j = np.indices((moments.shape[1] // 2 + 1,) * 2)
    return np.asarray((moments[:, i + j] + moments[:, abs(i - j)]) / 2)


def _density(
    values: Floats, channel: Indices, centre: Floats, radius: Floats, count: int
) -> Floats:
    values = values[: max(32, _COUNTED_VALUES // values.shape[1])]
    unit = ((values - centre[channel]) / radius[channel]).astype(np.float32)
    bins = (np.arccos(np.clip(unit, -1, 1)) * np.float32(count / np.pi)).astype(np.int64)
    cells = np.minimum(bins, count - 1) * len(centre) + channel
    counts = np.bincount(cells.ravel(), minlength=count * len(centre)).reshape(count, -1)
    return np.asarray(counts / counts.sum(axis=0))


def _tamed(target: Floats, density: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Away from the data, an exponential's growth would outweigh the data. It is cut off."""
    defined = np.isfinite(target)
    usable = defined & (density > 0)
    low = np.where(usable, target, np.inf).min(axis=0)
    high = np.where(usable, target, -np.inf).max(axis=0)
    low, high = (np.where(usable.any(axis=0), bound, 0) for bound in (low, high))
    reach = 3 * np.maximum(high - low, np.median(high - low))
    return np.clip(np.where(defined, target, low), low - reach, high + reach), defined
