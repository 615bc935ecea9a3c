"""The joint relinearization key, in two rounds among all the members whose secrets make the key.

With the joint secret s, the sum u of ephemeral secrets, common masks a and the gadget g, round one
makes h0 = s g - u a and h1 = s a. Round two makes s h0 + (u - s) h1, which is s^2 g - s h1.
"""

import hmac
from collections.abc import Sequence
from math import prod, sqrt

import numpy as np

from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.rlwe import wire
from hecompile.crypto.rlwe.ciphertext import Ciphertext
from hecompile.crypto.rlwe.keys import SecretKey, SwitchingKey
from hecompile.crypto.rlwe.samples import errors
from hecompile.crypto.rlwe.switching import SQUARE, SizedKey
from hecompile.crypto.rlwe.threshold import uniform
from hecompile.crypto.rlwe.threshold.ledger import RefusalError
from hecompile.crypto.rlwe.threshold.sharing import total
from hecompile.errors import OptionError


class RelinearizationRounds:
    """One member's side. It publishes `first`, and then `second` of everybody's `first`."""

    def __init__(self, secret: SecretKey, sized: SizedKey, seed: bytes) -> None:
        """A common `seed` serves one attempt: after a failure, agree on another."""
        context, ring = secret.context, secret.context.ring
        if sized.key.purpose != SQUARE or not sized.fits(ring):
            raise OptionError(f"{sized} is no relinearization key of this ring")
        primes, digits = sized.basis(ring), sized.digits(ring)
        own = self._secret = secret.polynomial.modulo(primes)
        ephemeral = SecretKey(context).polynomial.modulo(primes)
        self._ephemeral: Polynomials | None = ephemeral
        name = repr((SQUARE, primes, digits)).encode()
        masks = uniform.from_seed(context, hmac.digest(seed, name, "sha256"), len(digits), primes)
        special = prod(primes[sized.limbs :])
        units = [_unit(prod(primes[start:stop]), prod(primes)) for start, stop in digits]
        gadget = np.concatenate([(own * (special * unit)).stack for unit in units])
        h0 = errors(context, len(digits), primes) + Polynomials(context, primes, gadget)
        h0.add_product(masks, -ephemeral)
        h1 = errors(context, len(digits), primes)
        h1.add_product(masks, own)
        self.first = Ciphertext.of(h0, h1)

    def second(self, joined: Ciphertext) -> Polynomials:
        """The answer to `join_first` of all the members' first messages. It is given once."""
        ephemeral, self._ephemeral = self._ephemeral, None
        if ephemeral is None:
            raise RefusalError("a second answer in this round would reveal the member's secret")
        h0, h1 = joined.parts
        answer = total(errors(h0.context, len(h0), h0.primes) for _ in range(2))
        answer.add_product(h0, self._secret)
        answer.add_product(h1, ephemeral - self._secret)
        return answer


def join_first(messages: Sequence[Ciphertext]) -> Ciphertext:
    return sum(messages[1:], messages[0])


def join_second(
    sized: SizedKey, joined: Ciphertext, answers: Sequence[Polynomials]
) -> SwitchingKey:
    samples = Ciphertext.of(total(answers), joined.parts[1])
    return SwitchingKey(joined.context, wire.pack(samples), sized)


def error_growth(degree: int, members: int) -> float:
    """The deviation of the joint key's errors, over that of a key with one owner."""
    return sqrt(4 / 3 * degree * members**2 + 2 * members)


def _unit(digit: int, modulus: int) -> int:
    """The integer that is 1 modulo `digit`, and 0 modulo the rest of `modulus`."""
    return modulus // digit * pow(modulus // digit, -1, digit)
