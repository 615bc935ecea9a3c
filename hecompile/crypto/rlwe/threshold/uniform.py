"""Uniform polynomials: modulo the primes from a seed, or secret and within a bound of any size."""

import numpy as np

from hecompile.crypto.ring.context import Context
from hecompile.crypto.ring.cpu.seeds import expand
from hecompile.crypto.ring.packed import Packed
from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.ring.ring import Primes
from hecompile.crypto.rlwe import sampling

_DIGIT_BITS = 47  # Eight digits can be added and still be embedded exactly.


def from_seed(context: Context, seed: bytes, count: int, primes: Primes) -> Polynomials:
    """Polynomials that are uniform modulo `primes`, and as secret as `seed` is."""
    degree = context.ring.degree
    layout = Packed(count, degree, primes, degree, np.empty(0, np.uint64), seed)
    stack = context.device.empty(count, 1, len(primes), degree)
    for limb in range(len(primes)):
        expand(stack[:, 0, limb], layout, limb)
    return Polynomials(context, primes, stack)


def bounded(
    context: Context, bound: int, count: int, primes: Primes, terms: int = 1
) -> Polynomials:
    """Fresh polynomials. Each coefficient is a sum of up to eight `terms`, each of them uniform
    from `-bound` to `bound - 1`. A bound past 2**46 is rounded up, by under one part in 2**20."""
    size = count * context.ring.degree

    def digits(half: int) -> Polynomials:
        total = sum(sampling.uniform(2 * half, size) for _ in range(terms)) - terms * half
        return Polynomials.from_integers(context, np.reshape(total, (count, -1)), primes)

    if bound <= 1 << _DIGIT_BITS - 1:
        return digits(bound)
    low_bits = min(_DIGIT_BITS, bound.bit_length() - 22)
    high = bounded(context, -(-bound >> low_bits), count, primes, terms)
    low = digits(1 << low_bits - 1)
    return high * (1 << low_bits) + low
