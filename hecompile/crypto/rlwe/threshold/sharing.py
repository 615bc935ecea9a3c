"""Shamir's sharing of the joint secret, residue by residue.

Members are numbered from 0, and member `i` holds the sharing polynomial's value at `i + 1`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from math import prod
from operator import add

import numpy as np

from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.ring.ring import Primes
from hecompile.crypto.ring.tables import centred
from hecompile.crypto.rlwe import sampling
from hecompile.crypto.rlwe.keys import SecretKey
from hecompile.crypto.rlwe.threshold import uniform
from hecompile.crypto.rlwe.threshold.ledger import Ledger, MemoryLedger, RefusalError
from hecompile.errors import OptionError


def deal(secret: SecretKey, members: int, threshold: int) -> Polynomials:
    """One share of `secret` for each member. Each must reach its member, and nobody else."""
    context, primes = secret.context, secret.context.ring.primes
    if not 2 <= threshold <= members < min(primes):
        raise OptionError(f"the threshold must be from 2 to the {members} members, not {threshold}")
    terms = uniform.from_seed(context, sampling.seed(), threshold, primes).stack
    terms[0] = secret.polynomial.modulo(primes).stack[0]
    powers = [
        [centred(pow(member + 1, power, p), p) for p in primes]
        for member in range(members)
        for power in range(threshold)
    ]
    products = np.arange(members * threshold)
    shares = context.device.empty(members, *terms.shape[1:])
    context.device.accumulate(
        shares,
        terms,
        np.array(powers, np.float64)[:, None, :, None],
        np.arange(members + 1) * threshold,
        np.stack([products % threshold, products], axis=1),
        True,
        context.arithmetic.tables.basis(primes),
    )
    return Polynomials(context, primes, shares)


def total(parts: Iterable[Polynomials]) -> Polynomials:
    """The sum of what the members sent, which is how every kind of share is joined."""
    return reduce(add, parts)


@dataclass(frozen=True, eq=False)
class KeyShare:
    """What one member holds of the joint secret."""

    member: int
    threshold: int
    polynomial: Polynomials
    """The `total` of the shares that were dealt to this member."""
    ledger: Ledger = field(default_factory=MemoryLedger)

    def summand(self, quorum: Sequence[int], primes: Primes) -> Polynomials:
        """This member's term of the secret, which is the sum of the terms of the `quorum`."""
        is_whole = len(quorum) == len(set(quorum)) == self.threshold
        if not (is_whole and self.member in quorum and 0 <= min(quorum) <= max(quorum) < 1 << 12):
            raise RefusalError(f"a quorum is {self.threshold} members, among them the one asked")
        others = [other for other in quorum if other != self.member]
        inverse = pow(prod(other - self.member for other in others), -1, prod(primes))
        return self.polynomial.modulo(primes) * (prod(other + 1 for other in others) * inverse)
