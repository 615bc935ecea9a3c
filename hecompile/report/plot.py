"""A polynomial and the function that it replaces, over the data that it was fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hecompile.common.arrays import Floats
from hecompile.passes.approximate.fit import Fit

WIDTH, HEIGHT = 280, 150
_POINTS = 140
_BARS = 56


@dataclass(frozen=True)
class Plot:
    fit: Fit
    repeats: int
    function: str
    polynomial: str
    data: str
    """Each as the points of an SVG polyline."""
    y_range: tuple[float, float]


def plots(fits: Sequence[Fit]) -> list[Plot]:
    """One for each layer. Of an unrolled layer's many fits, the worst."""
    layers: dict[object, list[Fit]] = {}
    for fit in fits:
        layers.setdefault((fit.origin, fit.label), []).append(fit)
    return [_plot(max(group, key=lambda fit: fit.error), len(group)) for group in layers.values()]


def _plot(fit: Fit, repeats: int) -> Plot:
    x = np.linspace(fit.x[0], fit.x[-1], _POINTS)
    margin = 0.15 * np.ptp(fit.function) or 1
    low, high = fit.function.min() - margin, fit.function.max() + margin
    function, polynomial = (
        _polyline(np.linspace(0, 1, _POINTS), (np.interp(x, fit.x, y) - low) / (high - low))
        for y in (fit.function, fit.polynomial)
    )
    edges = np.linspace(0, 1, _BARS + 1)
    bars = np.diff(np.interp(x[0] + edges * np.ptp(x), fit.x, np.cumsum(fit.density)))
    heights = np.pad(np.repeat(0.9 * bars / (bars.max() or 1), 2), 1)
    data = _polyline(np.repeat(edges, 2), heights)
    return Plot(fit, repeats, function, polynomial, data, (low, high))


def _polyline(x: Floats, y: Floats) -> str:
    points = zip(x * WIDTH, (1 - np.clip(y, -1, 2)) * HEIGHT, strict=True)
    return " ".join(f"{across:.1f},{down:.1f}" for across, down in points)
