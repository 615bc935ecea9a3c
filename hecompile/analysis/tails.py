"""How far beyond the values seen so far those of new rows will go."""

from dataclasses import dataclass

import numpy as np

from hecompile.analysis.channels import channel_range, channels_of, numbered
from hecompile.analysis.ranges import observed_bounds
from hecompile.common.arrays import Bounds, Floats, Indices, Values
from hecompile.ir.graph import Function, Graph, Maximum
from hecompile.ir.interpreter import blocks, walk

_RISK = 2e-5
"""The share of new rows that may leave some layer's interval."""
_TAIL_ROWS, _UNCERTAINTY = 16, 1.3
_NARROWEST, _WIDEST = 1.25, 2.5


@dataclass(frozen=True, eq=False)
class Extent:
    seen: Bounds
    widening: float
    """By what factor to widen each channel's range, so that nearly all new rows lie within it."""


def extents(graph: Graph, fitting: Values, held_out: Values) -> dict[str, Extent]:
    """For each function and maximum, the extent of its source.

    The held-out rows show how far new rows stray from the fitting rows' ranges. An exponential
    tail, fitted to those that stray furthest, carries that on to rows that are rarer still.
    """
    nodes = graph.nodes.items()
    readers = {name: node.source for name, node in nodes if isinstance(node, Function | Maximum)}
    sources = set(readers.values())
    labels: dict[str, Indices] = {}
    for name, node in graph.nodes.items():
        labels[name] = channels_of(node, *(labels[source] for source in node.sources))
    fitted = observed_bounds(graph, fitting)
    seen = {name: fitted[name] for name in sources}
    scales = {name: _centre_and_radius(seen[name], numbered(labels[name])) for name in sources}
    reaches: dict[str, list[Floats]] = {name: [] for name in sources}
    for block in blocks(graph, held_out):
        for name, value in walk(graph, block):
            if name in sources:
                (low, high), (centre, radius) = seen[name], scales[name]
                seen[name] = np.fmin(low, value.min(axis=0)), np.fmax(high, value.max(axis=0))
                reaches[name].append((np.abs(value - centre) / radius).max(axis=1))
    risk = _RISK / len(sources) ** 0.5  # A row that is extreme in one layer often is in the next.
    return {
        name: Extent(seen[source], _widening(np.concatenate(reaches[source]), risk))
        for name, source in readers.items()
    }


def _centre_and_radius(seen: Bounds, channel: Indices) -> tuple[Floats, Floats]:
    low, high = channel_range(np.array(seen), channel)
    return (high + low)[channel] / 2, np.where(high > low, (high - low) / 2, np.inf)[channel]


def _widening(reaches: Floats, risk: float) -> float:
    if len(reaches) <= 2 * _TAIL_ROWS or not np.isfinite(reaches).all():
        return _WIDEST
    start, *tail = np.sort(reaches)[-_TAIL_ROWS - 1 :]
    far = start + _UNCERTAINTY * (np.mean(tail) - start) * np.log(
        _TAIL_ROWS / (len(reaches) * risk)
    )
    return float(np.clip(far, _NARROWEST, _WIDEST))
