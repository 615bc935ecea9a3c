"""Joint refresh: a quorum gives a ciphertext its primes back, in one round and with no bootstrap.

Each member subtracts a secret blind in a decryption share, and adds it back in an encryption share
modulo more primes. The plaintext, its scale and its noise stay as they were.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.ring.ring import MAX_TERMS, Primes
from hecompile.crypto.rlwe.ciphertext import Ciphertext
from hecompile.crypto.rlwe.samples import errors
from hecompile.crypto.rlwe.threshold import share_wire, uniform
from hecompile.crypto.rlwe.threshold.flooding import STATISTICAL_BITS
from hecompile.crypto.rlwe.threshold.ledger import names_of
from hecompile.crypto.rlwe.threshold.sharing import KeyShare, total
from hecompile.errors import OptionError


@dataclass(frozen=True, eq=False)
class RefreshShare:
    """One member's part of a refresh. Anyone may see it."""

    decrypting: Polynomials
    """Modulo the old primes."""
    encrypting: Polynomials
    """Modulo the new primes."""


def modulus_bits_needed(value_bits: int, threshold: int) -> int:
    """The least modulus from which coefficients below `2 ** value_bits` can be refreshed."""
    return value_bits + STATISTICAL_BITS + threshold.bit_length() + 2


def refresh_share(
    key: KeyShare, masks: Polynomials, quorum: Sequence[int], value_bits: int, limbs: int
) -> RefreshShare:
    """A share that brings ciphertexts whose second parts are `masks` to `limbs` primes.

    The plaintexts' coefficients, with their noise, must be below `2 ** value_bits`.
    """
    context, ring, count = masks.context, masks.context.ring, len(masks)
    old, new = masks.primes, ring.basis(limbs)
    if old != new[: len(old)] or len(old) > MAX_TERMS or limbs > len(ring.primes):
        raise OptionError(f"a ciphertext of these primes cannot be refreshed to {limbs}")
    if masks.modulus.bit_length() < (needed := modulus_bits_needed(value_bits, key.threshold)):
        raise OptionError(
            f"a refresh of {value_bits}-bit values needs a modulus of {needed} bits, and the "
            f"ciphertext has {masks.modulus.bit_length()} left; refresh it sooner"
        )
    summand = key.summand(quorum, new)
    key.ledger.claim(names_of(masks), 0)
    blind = uniform.bounded(context, 1 << value_bits + STATISTICAL_BITS, count, new)
    decrypting = errors(context, count, old) - blind.modulo(old)
    decrypting.add_product(masks, summand.modulo(old))
    encrypting = errors(context, count, new) + blind
    encrypting.add_product(_new_masks(masks, new), -summand)
    return RefreshShare(decrypting, encrypting)


def refreshed(ciphertext: Ciphertext, shares: Sequence[RefreshShare]) -> Ciphertext:
    """The ciphertext modulo the new primes, from the shares of a whole quorum."""
    bodies, masks = ciphertext.parts
    encrypting = total(share.encrypting for share in shares)
    blinded = bodies + total(share.decrypting for share in shares)
    new = encrypting.primes
    return Ciphertext.of(_lifted(blinded, new) + encrypting, _new_masks(masks, new))


def _new_masks(masks: Polynomials, primes: Primes) -> Polynomials:
    """Derived from the old ones, so that nobody chooses them and none serves twice."""
    seed = hashlib.sha256(b"refresh" + share_wire.pack(masks).tobytes()).digest()
    return uniform.from_seed(masks.context, seed, len(masks), primes)


def _lifted(x: Polynomials, primes: Primes) -> Polynomials:
    """The centred coefficients of `x`, modulo more primes."""
    math, device = x.context.arithmetic, x.context.device
    scaling, conversion = math.tables.extension(x.primes, ((0, 0, len(x.primes)),), primes)
    stack = device.empty(len(x), 1, len(primes), x.context.ring.degree)
    device.convert(stack, math.coefficients(x.stack, scaling, x.primes), x.stack, conversion)
    return Polynomials(x.context, primes, stack)
