"""Replace functions and maxima by polynomials of given degrees.

Each layer is fitted to what the already approximated layers produce, and each linear map after
it is refitted. A maximum is taken in pairs, max(a, b) == b + relu(a - b); at degree 1 it is a
scaled mean instead.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse

from hecompile.analysis.channels import by_channel, channel_range, channels_of, numbered, variants
from hecompile.common.arrays import Bounds, Floats, Indices, Values
from hecompile.ir.factors import Gather
from hecompile.ir.graph import Add, Function, Graph, Linear, Maximum, Node, Polynomial
from hecompile.ir.interpreter import apply
from hecompile.ir.rewrite import fresh_name
from hecompile.passes.approximate.chebyshev import ChannelFunction, Series, fit_series, widened
from hecompile.passes.fitting.layerwise import Layerwise
from hecompile.passes.fitting.refit import refit
from hecompile.passes.order_pooling import order_pooling
from hecompile.passes.round_weights import power_of_two

Degrees = Mapping[str, int]
"""By node. A node that is not named stays exact."""

# The weight of a whole interval in a fit, where the data weighs 1. An error near an interval's
# end grows from layer to layer, so a deep network needs more.
_SHALLOW, _SHALLOW_SPREAD, _DEEP_SPREAD = 6, 1e-4, 1e-3


@dataclass(frozen=True)
class Style:
    widening: float = 2.0
    proven: Mapping[str, Bounds] | None = field(default=None, repr=False)
    """Bounds of the graph's values, given only if the rows are made up and so tell little."""
    binary_scales: bool = False
    """Whether to scale by powers of two only."""


@dataclass(frozen=True, eq=False)
class Fit:
    """One replaced function, for the report. The arrays are those of its least accurate channel."""

    label: str
    origin: tuple[str, ...]
    degree: int
    channels: int
    error: float
    x: Floats
    function: Floats
    polynomial: Floats
    density: Floats

    @classmethod
    def of(cls, node: Function, series: Series) -> "Fit":
        channels, terms = series.coefficients.shape
        fitted = (
            np.polynomial.chebyshev.chebvander(series.points, terms - 1) @ series.coefficients.T
        )
        errors = np.sum(series.density * (fitted - series.target) ** 2, axis=0)
        worst = errors.argmax()
        x = series.centre[worst] + series.radius[worst] * series.points[::-1]
        curves = (values[::-1, worst].copy() for values in (series.target, fitted, series.density))
        return cls(node.label, node.origin, terms - 1, channels, errors[worst] ** 0.5, x, *curves)


@dataclass(frozen=True)
class Approximation:
    graph: Graph
    degrees: Degrees
    fits: tuple[Fit, ...]


def approximate(graph: Graph, degrees: Degrees, rows: Values, style: Style) -> Approximation:
    pools = (name for name in degrees if isinstance(graph.nodes[name], Maximum))
    ordered = order_pooling(graph, {name: degrees[name] > 1 for name in pools})
    builder = _Approximator(ordered, degrees, style)
    return Approximation(builder.run(rows), degrees, tuple(builder.fits))


class _Approximator(Layerwise):
    def __init__(self, graph: Graph, degrees: Degrees, style: Style) -> None:
        super().__init__(graph)
        self._degrees, self._style = degrees, style
        functions = sum(
            (node.windows.shape[1] - 1).bit_length()
            if isinstance(node, Maximum) and degrees.get(name, 1) > 1
            else isinstance(node, Function)
            for name, node in graph.nodes.items()
        )
        is_tame = functions <= _SHALLOW and style.proven is None
        self._spread = _SHALLOW_SPREAD if is_tame else _DEEP_SPREAD
        self._channels: dict[str, Indices] = {}
        self.fits: list[Fit] = []

    def replacement(self, name: str, node: Node) -> Node:
        degree = self._degrees.get(name)
        match node:
            case Function() if degree:
                return self._function(name, node, degree)
            case Maximum() if degree:
                is_mean = degree == 1 or node.windows.shape[1] == 1
                return self._scaled_mean(node) if is_mean else self._maximum(name, node, degree)
            # What suits made-up rows may harm real ones.
            case Linear() if self.is_changed(node.source) and self._style.proven is None:
                return refit(node, self.exact[node.source], self.values[node.source])
        return node

    def add(self, name: str, node: Node) -> str:
        self._channels[name] = channels_of(node, *(self._channels[s] for s in node.sources))
        return super().add(name, node)

    def _helper(self, stem: str, node: Node) -> str:
        return self.add(fresh_name(stem, self.graph.nodes, self.nodes), node)

    def _function(self, name: str, node: Function, degree: int) -> Node:
        channel = numbered(self._channels[node.source], variants(node))
        function, values = by_channel(node, channel), self.values[node.source]
        interval = self._interval(node.source, function, channel)
        series = fit_series(function, values, channel, interval, degree, self._spread)
        self.fits.append(Fit.of(node, series))

        scale, shift = 1 / series.radius, -series.centre / series.radius
        if degree == 1:
            constant, slope = series.coefficients.T
            return _affine(node, (slope * scale)[channel], (constant + slope * shift)[channel])
        unit = self._helper(name, replace(_affine(node, scale[channel], shift[channel]), origin=()))
        return Polynomial(unit, series.coefficients, channel, shape=node.shape, origin=node.origin)

    def _interval(self, source: str, function: ChannelFunction, channel: Indices) -> Bounds:
        style, seen = self._style, channel_range(self.values[source], channel)
        # Real rows have patterns that the weights answer more strongly than any made-up row.
        low, high = widened(function, seen, style.widening * (1 if style.proven is None else 2))
        if style.proven and source in style.proven:
            least, most = channel_range(np.array(style.proven[source]), channel)
            margin = 0.05 * (high - low)
            low = np.maximum(low, np.minimum(least, seen[0]) - margin)
            high = np.minimum(high, np.maximum(most, seen[1]) + margin)
        if style.binary_scales:
            centre, radius = (high + low) / 2, power_of_two(0.6 * (high - low))
            return centre - radius, centre + radius
        return low, high

    def _maximum(self, name: str, node: Maximum, degree: int) -> Node:
        source, windows = node.source, node.windows.T
        while True:
            size, half = self.nodes[source].size, -(-len(windows) // 2)
            first, second = (
                Gather.select(part, size) for part in (windows[:half], windows[-half:])
            )
            shape = node.shape if half == 1 else (half, *node.shape)
            chosen = Linear(
                source, (second,), np.zeros(second.output_size), shape=shape, origin=node.origin
            )
            lead = self._helper(
                name, replace(chosen, factors=(Gather(first.weight - second.weight),))
            )
            kept = self._helper(name, chosen)
            self._channels[lead] = self._channels[kept]
            excess = Function(lead, _relu, "Maximum", shape=shape, origin=node.origin)
            fitted = self._helper(name, self._function(name, excess, degree))
            larger = Add(kept, fitted, shape=shape, origin=node.origin)
            if half == 1:
                return larger
            source, windows = self._helper(name, larger), np.arange(larger.size).reshape(half, -1)

    def _scaled_mean(self, node: Maximum) -> Linear:
        values, (size, width) = self.values[node.source], node.windows.shape
        entries = (np.repeat(np.arange(size), width), node.windows.ravel())
        shape = (size, values.shape[1])
        mean = Gather(sparse.csr_array((np.full(size * width, 1 / width), entries), shape=shape))
        x, y = mean.apply(values), apply(node, values)
        channel = numbered(self._channels[node.source][node.windows[:, 0]])
        x_mean, y_mean, xx, xy = (
            np.bincount(channel, v.mean(axis=0)) / np.bincount(channel)
            for v in (x, y, x * x, x * y)
        )
        tiny = 1e-9 * xx + np.finfo(np.float64).tiny
        slope = (xy - x_mean * y_mean + tiny) / (xx - x_mean**2 + tiny)
        if self._style.binary_scales:
            slope = power_of_two(slope / width) * width
        scaled = _affine(node, slope[channel], (y_mean - slope * x_mean)[channel])
        return replace(scaled, factors=(mean, *scaled.factors))


def _affine(node: Function | Maximum, scale: Floats, shift: Floats) -> Linear:
    return Linear(node.source, (Gather.scale(scale),), shift, shape=node.shape, origin=node.origin)


def _relu(rows: Floats) -> Floats:
    return np.maximum(rows, 0)
