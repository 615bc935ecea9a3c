"""Standard deviations of the real part of a slot's noise, before division by the scale."""

from math import prod, sqrt

from hecompile.crypto.ring.ring import Ring

_ERROR_VARIANCE = 10.5  # SEAL's centred binomial of 21 coin pairs
_ROUNDING_VARIANCE = 1 / 12


def rounding(degree: int) -> float:
    """A division rounds both parts, and the secret multiplies the second's error."""
    return sqrt(degree / 2 * _ROUNDING_VARIANCE * (1 + 2 * degree / 3))


def fresh(degree: int, public_key: bool) -> float:
    if public_key:
        return rounding(degree)
    return sqrt(degree / 2 * (_ERROR_VARIANCE + 2 * _ROUNDING_VARIANCE))


def switching(degree: int, digits: float) -> float:
    """For this many digits, each as large as the special modulus."""
    return sqrt(degree / 2 * degree * _ERROR_VARIANCE * _ROUNDING_VARIANCE * digits)


def switching_in(ring: Ring, limbs: int, special: int, slack: int = 0) -> float:
    modulus = prod(ring.special[:special])
    sizes = [
        prod(ring.primes[start:stop]) / modulus
        for start, stop in ring.digits(limbs, special, slack)
    ]
    return switching(ring.degree, sum(size**2 for size in sizes))


def plaintext(period: int, stride: int) -> float:
    return sqrt(_ROUNDING_VARIANCE * (1 if period == 1 else 2 * period * stride))
