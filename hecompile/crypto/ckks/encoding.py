"""Between slots and coefficients, and how rotations move transformed values.

Slot `j` is the polynomial's value at `zeta ** (5 ** j)`. A vector of `n` slots, repeated to fill
the ring, is a polynomial in `X ** (slots / n)` with only `2 n` coefficients.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Floats, Indices

GENERATOR = 5


@cache
def bit_reversal(size: int) -> Indices:
    order = np.zeros(1, np.int64)
    while len(order) < size:
        order = np.concatenate([2 * order, 2 * order + 1])
    return order


@cache
def slot_exponents(slots: int) -> Indices:
    """`5 ** j` modulo `4 * slots`."""
    powers = np.ones(1, np.int64)
    while len(powers) < slots:
        step = pow(GENERATOR, len(powers), 4 * slots)
        powers = np.concatenate([powers, powers * step % (4 * slots)])
    return powers


@cache
def _tables(slots: int) -> tuple[Indices, Indices, NDArray[np.complex128]]:
    frequencies = slot_exponents(slots) // 4
    return frequencies, np.argsort(frequencies), np.exp(-0.5j * np.pi * np.arange(slots) / slots)


@cache
def _features(period: int, stride: int, slots: int) -> Indices:
    return _tables(slots)[1] // stride % period


def to_coefficients(
    values: NDArray[Any], scale: float, stride: int = 1, slots: int | None = None
) -> Floats:
    """`[count, period]` to `[count, 2 * slots]` coefficients, scaled and rounded.

    Each value takes `stride` slots in a row, and the whole repeats to fill `slots`.
    """
    period = values.shape[1]
    slots = slots or period * stride
    halves = np.fft.fft(
        np.take(values.astype(np.complex128), _features(period, stride, slots), axis=1)
    )
    halves *= _tables(slots)[2] * (scale / slots)
    coefficients = np.concatenate([halves.real, halves.imag], axis=1)
    return np.asarray(np.rint(coefficients, out=coefficients))


def to_slots(coefficients: Floats) -> NDArray[np.complex128]:
    n = coefficients.shape[1] // 2
    frequencies, _, twist = _tables(n)
    halves = (coefficients[:, :n] + 1j * coefficients[:, n:]) * twist.conj()
    return np.take(np.fft.ifft(halves, norm="forward"), frequencies, axis=1)


def automorphism(degree: int, exponent: int) -> Indices:
    """Where each transformed value of `a(X ** exponent)` lies in the transform of `a`."""
    order = bit_reversal(degree)
    return order.take((2 * order + 1) * exponent % (2 * degree) // 2)
