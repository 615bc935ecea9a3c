"""Weights as integers that are small enough for exact products in float64."""

from math import ceil, log2

import numpy as np

from hecompile.backends.ckks.maps import Map, Weights
from hecompile.runtime.arrays import Floats
from hecompile.runtime.ckks.circuit import IntegerMatrix

LONG_SUMS, SHORT_SUMS = 32, 4
"""Products between two reductions: enough to hide them, and enough to beat modular products."""


def exact_bits(weights: Weights) -> float:
    """The scale at which all weights are integers, if that is a modest one."""
    grains = Map.of(weights).grains if isinstance(weights, Map) or np.ptp(weights) == 0 else None
    return np.inf if grains is None else -log2(grains[grains > 0].min(initial=1))


def spare_bits(weights: Map, terms: int) -> float:
    """What the weights' scale and a prime may take together, in sums of this many `terms`."""
    mean, largest = weights.magnitudes
    return min(53 - log2(terms * mean), 52.8 - log2(largest))


def exact_scale(weights: Map, available: float, least_bits: float, prime: int) -> float | None:
    """`available`, or a whole fraction of it if that is too fine. None if no scale will do."""
    widest = 2**30 / weights.magnitudes[1]
    long, short = (
        min(2 ** spare_bits(weights, n) / prime, widest) for n in (LONG_SUMS, SHORT_SUMS)
    )
    fractions = [available / ceil(available / finest) for finest in (long, short)]
    return next((s for s in fractions if s == available or s >= 2**least_bits), None)


def rounded(weights: Map, scale: float) -> IntegerMatrix:
    matrix = weights.matrix
    values = np.rint(matrix.data * scale).astype(np.int32)
    return IntegerMatrix(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), values)


def sketch(weights: Map, scale: float) -> IntegerMatrix:
    """As many weights, of the same mean size."""
    values = np.broadcast_to(weights.magnitudes[0] * scale, weights.matrix.nnz)
    return IntegerMatrix(weights.matrix.indptr, weights.matrix.indices, values)


def loss(weights: Map, scale: float, x: Floats) -> Floats:
    """What rounding the weights takes from their product with `x`."""
    errors = weights.matrix.copy()
    errors.data -= np.rint(errors.data * scale) / scale
    return np.asarray(errors @ x)
