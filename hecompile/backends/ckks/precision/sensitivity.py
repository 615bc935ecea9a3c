"""How much noise at each operation moves the outputs, by one reverse pass over sample rows."""

from dataclasses import dataclass

import numpy as np

from hecompile.backends.ckks.maps import Map, Weights
from hecompile.backends.ckks.operations import Operation
from hecompile.backends.ckks.translate import Network
from hecompile.common.arrays import Floats, Values

_TINY = 2.0**-40
_LEAST_GAIN = 32.0  # slopes hold only for small noise, so even a flat spot gets some precision


@dataclass(frozen=True)
class Gain:
    """Output error, in allowances, for noise of size 1 on the worst row."""

    value: float
    """For noise added to every element of the result."""
    weights: tuple[float, ...]
    """For noise on one weight of every element, for each term."""
    rounding: tuple[float, ...]
    """For rounding each term's weights to whole numbers: equal weights err alike."""
    mean: Floats
    """The result's mean over the rows."""


def _apply(weights: Weights, x: Floats, transposed: bool = False) -> Floats:
    if isinstance(weights, Map):
        return np.asarray((weights.matrix.T if transposed else weights.matrix) @ x)
    return weights[:, None] * x


def evaluate(network: Network, rows: Values) -> dict[Operation, Floats]:
    """Every operation's `[size, rows]`."""
    values = {h.operation: (rows[name] / h.unit).T.copy() for name, h in network.inputs.items()}
    for operation in network.operations:
        if operation.sources:
            parts = [factor * values[a] * values[b] for a, b, factor in operation.products]
            parts += [_apply(weights, values[source]) for source, weights in operation.terms]
            bias = 0.0 if operation.bias is None else operation.bias[:, None]
            values[operation] = sum(parts[1:], parts[0] + bias)
    return values


def _rounding(weights: Weights, x: Floats, slope: Floats) -> float:
    if not isinstance(weights, Map):
        return _TINY
    errors = weights.matrix.copy()
    errors.data = errors.data * (np.pi * 2**20) % 1 - 0.5
    shifts = np.sum(slope * (errors @ (x - x.mean(axis=1, keepdims=True))), axis=0)
    # Each row gives one draw, and the worst of them is some way out in the tail.
    return float(np.abs(shifts).max()) / 2 + _TINY


def gains(network: Network, rows: Values, allowances: Values) -> dict[Operation, Gain]:
    values, random = evaluate(network, rows), np.random.default_rng(0)
    slopes: dict[Operation, Floats] = {}

    def add(operation: Operation, slope: Floats) -> None:
        slopes[operation] = slopes[operation] + slope if operation in slopes else slope

    # Random signs make one pass measure the mean square over all outputs.
    for name, held in network.outputs.items():
        signs = random.choice((-1.0, 1.0), values[held.operation].shape)
        add(held.operation, signs * held.unit[:, None] / allowances[name] / np.sqrt(len(signs)))
    found = {}
    for operation in reversed(network.operations):
        slope = slopes.pop(operation, 0 * values[operation])
        for a, b, factor in operation.products:
            add(a, factor * slope * values[b])
            add(b, factor * slope * values[a])
        for source, weights in operation.terms:
            add(source, _apply(weights, slope, transposed=True))
        energy = np.maximum(np.sum(slope**2, axis=0), _LEAST_GAIN**2)
        inputs = [np.mean(values[source] ** 2, axis=0) for source, _ in operation.terms]
        sizes = [float(np.sqrt(np.max(energy * factor))) + _TINY for factor in (1, *inputs)]
        rounding = tuple(_rounding(w, values[source], slope) for source, w in operation.terms)
        found[operation] = Gain(
            sizes[0], tuple(sizes[1:]), rounding, values[operation].mean(axis=1)
        )
    return found
