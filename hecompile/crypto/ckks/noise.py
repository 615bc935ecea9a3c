"""The noise model that the planner and the simulator share.

Each function gives the standard deviation of the real part of a slot's noise, before division by
the scale.
"""

from math import prod, sqrt

from hecompile.crypto.ring.ring import Ring

_ERROR_VARIANCE = 10.5  # the centred binomial of 21 coin pairs
_ROUNDING_VARIANCE = 1 / 12


def rounding(degree: int) -> float:
    """Of a rescale. It rounds both parts, and the secret multiplies the second's error."""
    return sqrt(degree / 2 * _ROUNDING_VARIANCE * (1 + 2 * degree / 3))


def fresh(degree: int, public_key: bool) -> float:
    """Of an encryption."""
    if public_key:
        return rounding(degree)
    return sqrt(degree / 2 * (_ERROR_VARIANCE + 2 * _ROUNDING_VARIANCE))


def switching(degree: int, digits: float) -> float:
    """Of a key switch with this many digits, each as large as the special modulus."""
    return sqrt(degree / 2 * degree * _ERROR_VARIANCE * _ROUNDING_VARIANCE * digits)


def switching_in(ring: Ring, limbs: int, special: int, slack: int = 0) -> float:
    """Of a key switch with the digits that a ring gives these limbs."""
    modulus = prod(ring.special[:special])
    sizes = [
        prod(ring.primes[start:stop]) / modulus
        for start, stop in ring.digits(limbs, special, slack)
    ]
    return switching(ring.degree, sum(size**2 for size in sizes))


def plaintext(period: int, stride: int) -> float:
    """Of encoding values with this period, each of which takes `stride` slots."""
    return sqrt(_ROUNDING_VARIANCE * (1 if period == 1 else 2 * period * stride))


def diagonals(period: int, stride: int, products: float, conjugate: bool) -> float:
    """Of a sum of `products` of encoded diagonals with values of size 1.

    Every slot of every diagonal is rounded, the zeros too. A conjugation doubles the real part.
    """
    return plaintext(period, stride) * sqrt(products) * (2 if conjugate else 1)


def after_averaging(period: int, features: int) -> float:
    """The share of a slot's own noise that is left after decoding.

    A value that repeats with `period` among a row's `features` is decoded as the mean of its
    copies. `period` is the longest that the value has on its way to an output.
    """
    return sqrt(min(1, period / features))
