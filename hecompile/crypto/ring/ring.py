"""The ring, its primes, and the security table that bounds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from math import log2, prod
from typing import Self

from hecompile.crypto.ring.modular import MAX_PRIME_BITS
from hecompile.errors import FileError, OptionError

Primes = tuple[int, ...]

DEGREES = tuple(2**bits for bits in range(12, 18))

MAX_MODULUS_BITS = {
    level: dict(zip(DEGREES, limits, strict=True))
    for level, limits in {
        128: (106, 214, 430, 868, 1747, 3523),
        192: (73, 147, 297, 597, 1199, 2411),
        256: (56, 114, 230, 462, 929, 1866),
    }.items()
}
"""For a ternary secret, from the 2024 security guidelines of Bossuat et al."""

SPARSE_DEGREE, SPARSE_WEIGHT = 2**16, 32
"""The ring and weight for which bootstrapping's sparse secret has been analysed."""

MAX_TERMS = 28
"""The most digits in a key, or primes in a digit: their products are summed in one go."""
_DIGIT_MARGIN = 3  # bits, which bring a key switch's noise down to a rescale's


@lru_cache(maxsize=1 << 16)
def is_prime(number: int) -> bool:
    """Miller-Rabin on an odd number above 17. These bases decide it below 3.4e14."""
    twos = ((number - 1) & (1 - number)).bit_length() - 1
    for base in (2, 3, 5, 7, 11, 13, 17):
        power = pow(base, number >> twos, number)
        if power != 1 and all(pow(power, 1 << i, number) != number - 1 for i in range(twos)):
            return False
    return True


@dataclass(frozen=True)
class Ring:
    """Polynomials modulo `X**degree + 1`. A ciphertext uses a prefix of `primes`, its limbs."""

    degree: int
    primes: Primes
    special: Primes
    """Key switching extends a ciphertext by a prefix of these."""

    @classmethod
    def of_bits(cls, degree: int, primes: Sequence[int], special: Sequence[int] = ()) -> Self:
        """The ring whose primes are the largest that have these numbers of bits."""
        found: list[int] = []
        for bits in (*primes, *special):
            candidates = range(2**bits + 1 - 2 * degree, max(2 ** (bits - 1), 17), -2 * degree)
            usable = (n for n in candidates if n not in found and is_prime(n))
            if bits > MAX_PRIME_BITS or not (prime := next(usable, 0)):
                raise OptionError(
                    f"a ring of degree {degree} has too few usable primes of {bits} bits; "
                    f"they may have up to {MAX_PRIME_BITS}"
                )
            found.append(prime)
        return cls(degree, tuple(found[: len(primes)]), tuple(found[len(primes) :]))

    @property
    def every_prime(self) -> Primes:
        return self.primes + self.special

    @property
    def slots(self) -> int:
        return self.degree // 2

    @property
    def modulus_bits(self) -> int:
        return prod(self.every_prime).bit_length()

    def basis(self, limbs: int, special: int = 0) -> Primes:
        return self.primes[:limbs] + self.special[:special]

    def digits(self, limbs: int, special: int, slack: int = 0) -> list[tuple[int, int]]:
        """The gadget digits: runs of limbs, each well below the special modulus or one limb long.

        A switch whose noise is about to be divided away can take `slack` more bits in each.
        """
        starts, room = [], 0.0
        for index, prime in enumerate(self.primes[:limbs]):
            if log2(prime) > room:
                starts.append(index)
                room = log2(prod(self.special[:special])) - _DIGIT_MARGIN + slack
            room -= log2(prime)
        return list(pairwise([*starts, limbs]))

    def flaw(self, security: int) -> str | None:
        """Why the ring is invalid or has less than `security` bits; `None` if it is sound."""
        limit, every = MAX_MODULUS_BITS.get(security, {}).get(self.degree, 0), self.every_prime
        if len(every) > limit or self.modulus_bits > limit:
            return (
                f"parameters (ring degree {self.degree}, {len(every)} primes) do not give "
                f"{max(security, 128)}-bit security"
            )
        usable = (1 < p < 2**MAX_PRIME_BITS and p % (2 * self.degree) == 1 for p in every)
        is_distinct = len(set(every)) == len(every)
        if not (self.primes and all(usable) and all(map(is_prime, every)) and is_distinct):
            return "moduli are not valid primes"
        return None

    def check(self, security: int) -> None:
        """Refuse parameters that a file from another party should not be trusted with."""
        if flaw := self.flaw(security):
            raise FileError(f"the program's {flaw}; ask for it to be compiled again")
