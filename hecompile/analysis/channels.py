"""Which elements of a value are alike enough to share one polynomial.

A channel follows the filter or neuron that made it, so that scaling by channel keeps a
convolution a convolution.
"""

from collections.abc import Callable
from math import prod

import numpy as np

from hecompile.common.arrays import Floats, Indices
from hecompile.ir.factors import Convolution, Dense, Factor
from hecompile.ir.graph import Add, Function, Input, Linear, Maximum, Multiply, Node

WIDE_INPUT = 256
"""From this many elements on, an input is taken to hold one kind of measurement, as images do."""
_SORTED_VALUES, _PROBED_VALUES = 1 << 12, 1 << 16
_PROBES = np.array([-37.3, -3.1, -0.71, -0.013, 0.017, 0.59, 2.9, 41.7])


def channels_of(node: Node, *sources: Indices) -> Indices:
    """A label for each element, given those of the sources. It is -1 for a constant element."""
    match node:
        case Input():
            return _input_channels(node)
        case Linear():
            labels = sources[0]
            for factor in node.factors:
                labels = mapped(factor, labels)
            return labels
        case Add() | Multiply():
            left, right = sources
            if (left >= 0).all() and (right >= 0).all():
                return left if left.max() >= right.max() else right
            return np.where(left >= 0, left, np.where(right >= 0, right + left.max() + 1, -1))
        case Maximum():
            return np.take(sources[0], node.windows[:, 0])
        case _:
            return sources[0]


def _input_channels(node: Input) -> Indices:
    if node.size >= WIDE_INPUT:
        return np.zeros(node.size, np.int64)
    return np.arange(node.size)


def mapped(factor: Factor, labels: Indices) -> Indices:
    if isinstance(factor, Convolution):
        return np.repeat(np.arange(len(factor.weight)), prod(factor.output_shape[1:]))
    if isinstance(factor, Dense):
        return np.tile(np.arange(len(factor.weight)), factor.repeat)
    starts, columns = factor.weight.indptr, np.append(factor.weight.indices, 0)
    return np.where(np.diff(starts) > 0, labels[columns[starts[:-1]]], -1)


def numbered(*labels: Indices) -> Indices:
    """One number from 0 up for each distinct combination of labels."""
    combined = np.zeros(len(labels[0]), np.int64)
    for label in labels:
        combined = np.unique(combined * (label.max() + 2) + label, return_inverse=True)[1]
    return combined


def channel_range(values: Floats, channel: Indices) -> tuple[Floats, Floats]:
    """The least and the greatest of `values[rows, elements]` in each channel."""
    low, high = np.full(channel.max() + 1, np.inf), np.full(channel.max() + 1, -np.inf)
    np.minimum.at(low, channel, values.min(axis=0))
    np.maximum.at(high, channel, values.max(axis=0))
    return low, high


def variants(node: Function, rows: Floats | None = None) -> Indices:
    """The same number for the elements on which the function acts alike, on `rows` too."""
    probes = _PROBES
    if rows is not None:
        seen = np.sort(rows.ravel()[:: max(1, rows.size // _SORTED_VALUES) | 1])
        count = int(np.clip(_PROBED_VALUES // node.size, 8, 256))
        probes = np.union1d(probes, seen[np.linspace(0, len(seen) - 1, count).astype(np.int64)])
    with np.errstate(all="ignore"):
        values = np.nan_to_num(node.function(np.outer(probes, np.ones(node.size))), nan=np.pi)
    if (values == values[:, :1]).all():
        return np.zeros(node.size, np.int64)
    return np.unique(values, axis=1, return_inverse=True)[1].ravel()


def by_channel(node: Function, channel: Indices) -> Callable[[Floats], Floats]:
    """The function on `[points, channels]`. A channel's elements each take a different point."""
    order, sizes = np.argsort(channel, kind="stable"), np.bincount(channel)
    places = order[np.cumsum(sizes) - sizes + np.arange(sizes.min())[:, None]]

    def function(points: Floats) -> Floats:
        rows = -(-len(points) // len(places))
        full = np.zeros((rows, node.size))
        full[:, places] = np.resize(points, (rows, *places.shape))
        with np.errstate(all="ignore"):
            return node.function(full)[:, places].reshape(-1, len(sizes))[: len(points)]

    return function
