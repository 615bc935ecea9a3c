"""The names and sizes of key-switching keys."""

from dataclasses import dataclass

from hecompile.crypto.ring.ring import Ring

SQUARE, TO_SPARSE, FROM_SPARSE = "square", "to sparse", "from sparse"
ROTATE, CONJUGATE = "rotate", "conjugate"


@dataclass(frozen=True, order=True)
class Key:
    """Names a key-switching key by what it does and by its gadget decomposition."""

    purpose: str
    special: int
    """How many of the ring's special primes it uses."""
    step: int = 0
    """Of a rotation, in slots."""
    slack: int = 0
    """As in `Ring.digits`."""


@dataclass(frozen=True)
class SizedKey:
    """A key-switching key that serves ciphertexts of up to `limbs` limbs."""

    key: Key
    limbs: int

    def digits(self, ring: Ring) -> list[tuple[int, int]]:
        return ring.digits(self.limbs, self.key.special, self.key.slack)

    def basis(self, ring: Ring) -> tuple[int, ...]:
        return ring.basis(self.limbs, self.key.special)
