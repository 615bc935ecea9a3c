"""Plaintexts on any device. One whose slots repeat is stored only at its period."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Floats
from hecompile.crypto.ckks.encoding import to_coefficients
from hecompile.crypto.ring.arithmetic import EMBED_BITS, SHORTEST_TRANSFORM, Arithmetic
from hecompile.crypto.ring.device import S
from hecompile.crypto.ring.ring import Primes
from hecompile.crypto.ring.tables import centred

_ENCODE_BYTES = 1 << 20


def plain_length(period: int, stride: int) -> int:
    """The values in each limb of a plaintext whose features have this period."""
    return 1 if period == 1 else max(2 * period * stride, SHORTEST_TRANSFORM)


def scalar_residues(values: Floats, scale: float, primes: Primes, multiplier: int = 1) -> Floats:
    """Constants as `[count, limbs]`. A constant's transform is that constant at every position."""
    integers = [int(value) * multiplier for value in np.rint(values * scale)]
    return np.array([[centred(integer, p) for p in primes] for integer in integers], np.float64)


def encode_periodic(
    arithmetic: Arithmetic[S],
    values: NDArray[Any],
    stride: int,
    scale: float,
    primes: Primes,
    multiplier: int = 1,
    lasting: bool = False,
) -> S:
    """Plaintexts of `values[count, period]`, in which each value takes `stride` slots in a row."""
    (count, period), device = values.shape, arithmetic.device
    n = plain_length(period, stride)
    if period == 1:
        residues = scalar_residues(values[:, 0], scale, primes, multiplier)
        constants: S = device.upload(residues.reshape(count, 1, len(primes), 1))
        return constants
    out = device.empty(count, 1, len(primes), n, lasting=lasting)
    step = max(1, _ENCODE_BYTES // (8 * n))

    def encode_some(first: int) -> None:
        some = values[first : first + step]
        # Bits beyond float64's own are zeros, which the modular product supplies.
        excess = max(0, int(np.frexp(float(np.abs(some).max()) * scale)[1]) - EMBED_BITS)
        coefficients = to_coefficients(some, scale / 2.0**excess, stride, n // 2, dithers=True)
        arithmetic.embed(out[first : first + step], coefficients, primes, multiplier << excess)

    device.each(encode_some, range(0, count, step))
    return out
