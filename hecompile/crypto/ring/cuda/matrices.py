"""Exact products of an integer matrix with a stack, by float64 matrix multiplication.

A sum is exact in any order while its terms' sizes add up to less than 2**53. Where a row's
weights are too large for that, each residue is split into pieces that are multiplied apart.
"""

from typing import Any, NamedTuple

import numpy as np

from hecompile.common.arrays import Floats
from hecompile.crypto.ring.cuda.kernel import FLOATS, STACK, Array, kernel, place
from hecompile.crypto.ring.cuda.view import View
from hecompile.crypto.ring.matrix import IntegerMatrix
from hecompile.crypto.ring.modular import fma, multiply, nearest, reduce

_MOST_ZEROS_PER_WEIGHT = 64  # about where cuBLAS should stop paying, by counting instructions
_MOST_ZEROS = 1 << 26


class Dense(NamedTuple):
    weights: View  # [rows, columns]
    pieces: int
    radix: float


class Sparse(NamedTuple):
    """A matrix in the terms of `Device.accumulate`, with a one-value plaintext for each weight."""

    weights: View
    starts: View
    products: View


def densified(matrix: IntegerMatrix) -> Floats | None:
    """The matrix in full, or `None` if it is nearly all zeros, as a large convolution is."""
    counts, width = np.diff(matrix.starts), int(matrix.columns.max(initial=0)) + 1
    zeros = len(counts) * width - len(matrix.weights)
    if zeros > min(_MOST_ZEROS_PER_WEIGHT * len(matrix.weights), _MOST_ZEROS):
        return None
    dense = np.zeros((len(counts), width))
    dense[np.repeat(np.arange(len(counts)), counts), matrix.columns] = matrix.weights
    return dense


def exact_split(weights: Floats, prime: int) -> tuple[int, float]:
    """How many pieces a residue needs, and their radix. A piece is at most half the radix."""
    bits = 54 - int(np.abs(weights).sum(axis=1).max()).bit_length()
    return -(-prime.bit_length() // bits), 2.0**bits


@kernel(STACK, STACK, int, float)
def split(out: Any, x: Any, pieces: int, radix: float) -> None:
    """Split each part of `x` into `pieces` parts of `out`, the most significant first."""
    item, part, limb, k = place(x.shape[1])
    value = x[item, part, limb, k]
    for piece in range(pieces - 1, 0, -1):
        rest = nearest(value, 1.0 / radix)
        out[item, part * pieces + piece, limb, k], value = fma(rest, -radix, value), rest
    out[item, part * pieces, limb, k] = value


@kernel(STACK, STACK, int, float, Array(2), FLOATS)
def join(out: Any, sums: Any, pieces: int, radix: float, biases: Any, primes: Any) -> None:
    """Undo `split`, add the biases, and reduce. With one piece, `out` may be `sums`."""
    item, part, limb, k = place(out.shape[1])
    p = primes[limb]
    inverse, total = 1.0 / p, 0.0
    for piece in range(pieces):
        value = reduce(sums[item, part * pieces + piece, limb, k], p, inverse)
        total = reduce(multiply(total, radix, p, inverse) + value, p, inverse)
    if part == 0 and len(biases):
        total = reduce(total + biases[limb, item], p, inverse)
    out[item, part, limb, k] = total
