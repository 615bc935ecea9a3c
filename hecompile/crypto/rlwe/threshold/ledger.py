"""A member's record of what it has opened under one key.

Two shares of one polynomial, with different noise or for different quorums, reveal the member's
share of the key. So a polynomial is entered here before its share exists, and only once.
"""

import hashlib
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from hecompile.common.forking import ForkSafeLock
from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.errors import Error

_WHOLE_BUDGET = 1 + 1e-9
_NAMING_VALUES = 32


class RefusalError(Error):
    """A member will not do what it is asked, since that could reveal a secret."""


class Ledger(Protocol):
    """A key that outlives its process needs a ledger that does too."""

    def claim(self, names: Sequence[bytes], cost: float) -> None:
        """Enter polynomials, and a `cost` as a part of the flooding's budget, or refuse all."""


class MemoryLedger:
    """The ledger of a key that ends with its process."""

    def __init__(self) -> None:
        self._names, self._spent, self._lock = set[bytes](), 0.0, ForkSafeLock()

    def claim(self, names: Sequence[bytes], cost: float) -> None:
        with self._lock:
            check_claim(len(set(names) - self._names) == len(names), self._spent + cost)
            self._names.update(names)
            self._spent += cost


def check_claim(all_are_new: bool, spent: float) -> None:
    if not all_are_new:
        raise RefusalError(
            "a share of this ciphertext has been given, and a second would reveal the key; send "
            "the first again, or start again with new keys"
        )
    if spent > _WHOLE_BUDGET:
        raise RefusalError("this key has opened all that its flooding was sized for; make new keys")


def names_of(masks: Polynomials) -> list[bytes]:
    """A name for each polynomial, which it keeps when negated or stripped of its last primes.

    A few values tell uniform polynomials apart, and a shared name can only cause a refusal.
    """
    sizes = np.abs(masks.stack[:, 0, 0, :_NAMING_VALUES])
    sizes = np.minimum(sizes, np.abs(masks.primes[0] - sizes))
    return [hashlib.sha256(own.tobytes()).digest() for own in sizes]
