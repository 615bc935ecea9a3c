"""The noise that a member adds to a decryption share, to hide the ciphertext's own.

A ciphertext's noise depends on the secret key. Li, Micciancio, Schultz and Sorrell (2022) hide it
with a Gaussian of the deviation that `Flooding` gives. Here each coefficient is instead a sum of
six uniform integers. That is drawn exactly at any width, with no floating point, and is bounded, so
an exact result never fails to decode. It is made wide enough to hide a shift as well as the
Gaussian does, by Fisher's information.
"""

from dataclasses import dataclass
from math import ceil, inf, sqrt

from hecompile.crypto.ring.context import Context
from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.ring.ring import Primes
from hecompile.crypto.rlwe import sampling
from hecompile.crypto.rlwe.threshold import uniform
from hecompile.errors import OptionError

STATISTICAL_BITS = 40
TERMS = 6
WIDENING = 1.02
"""How much wider than the Gaussian a sum of `TERMS` uniform integers has to be."""

_ERROR_VARIANCE = sampling.LARGEST_ERROR / 2
_SECRET_VARIANCE = 2 / 3


@dataclass(frozen=True)
class Flooding:
    """How much noise each decryption share carries."""

    noise: float
    """A bound on the root mean square of the noise in the coefficients that are opened."""
    coefficients: int
    """How many a member will ever open under one key. Its ledger holds it to that."""
    bits: int = STATISTICAL_BITS

    def __post_init__(self) -> None:
        if not (1 <= self.noise < inf and self.coefficients >= 1 and self.bits >= 0):
            raise OptionError("flooding needs a noise of at least 1, and a number of coefficients")

    @property
    def deviation(self) -> float:
        """The standard deviation of one share's noise, in each coefficient."""
        return WIDENING * self.noise * sqrt(2.0**self.bits * 12 * self.coefficients)

    @property
    def largest(self) -> int:
        """No coefficient of one share's noise is larger."""
        return TERMS * (self._bound + (self._bound >> 19) + 1)

    @property
    def _bound(self) -> int:
        return ceil(self.deviation * sqrt(3 / TERMS)) + 1

    def draw(self, context: Context, count: int, primes: Primes) -> Polynomials:
        return uniform.bounded(context, self._bound, count, primes, TERMS)


def encryption_noise(degree: int, members: int) -> float:
    """The deviation of a coefficient's noise under a joint public key with no special prime."""
    return sqrt(_ERROR_VARIANCE * (1 + 2 * degree * members * _SECRET_VARIANCE))
