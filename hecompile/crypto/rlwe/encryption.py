"""Encrypting and decrypting integer polynomials. Encoding anything as one is the caller's job."""

from collections.abc import Callable

import numpy as np

from hecompile.crypto.ring.packed import Packed
from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.ring.ring import Primes
from hecompile.crypto.rlwe import sampling, wire
from hecompile.crypto.rlwe.ciphertext import Ciphertext
from hecompile.crypto.rlwe.keys import PublicKey, SecretKey
from hecompile.crypto.rlwe.samples import (
    Plaintexts,
    batches,
    checked,
    errors,
    require_count,
    samples,
)
from hecompile.errors import OptionError


def encrypt(
    key: SecretKey | PublicKey, plaintexts: Plaintexts, limbs: int | None = None
) -> Ciphertext:
    """Encrypt modulo the ring's first `limbs` primes: by default, all that the plaintexts have."""
    if isinstance(plaintexts, Polynomials):
        limbs = limbs or len(plaintexts.primes)
        plaintexts = plaintexts.modulo(key.context.ring.basis(limbs))
    else:
        limbs, plaintexts = limbs or len(key.context.ring.primes), np.atleast_2d(plaintexts)
    packed = encrypt_packed(key, len(plaintexts), plaintexts.__getitem__, limbs)
    return wire.unpack(key.context, packed)


def encrypt_packed(
    key: SecretKey | PublicKey,
    count: int,
    plaintexts: Callable[[slice], Plaintexts],
    limbs: int,
    tile: int | None = None,
) -> Packed:
    """Encrypt `count` plaintexts straight into the form that is sent, on all threads.

    They are asked for a slice at a time. Under a secret key, half of the result is a seed.
    """
    context, ring = key.context, key.context.ring
    if not 0 < limbs <= len(ring.primes):
        raise OptionError(f"the ring has {len(ring.primes)} primes to encrypt under, not {limbs}")
    primes = ring.basis(limbs)
    if isinstance(key, SecretKey):
        return samples(key.polynomial.modulo(primes), count, plaintexts, sampling.seed(), tile)
    packed = Packed.blank(count, ring.degree, primes, tile or ring.degree, None)
    special = tuple(prime for prime in key.packed.primes if prime in ring.special)
    halves = [part.modulo(primes + special) for part in key.samples.parts]

    def make(some: slice) -> None:
        plain = plaintexts(some)
        if not isinstance(plain, Polynomials):
            plain = Polynomials.from_integers(context, checked(context, plain, primes)[0], primes)
        require_count(len(plain), some)
        first, second = _zeros(halves, len(plain), primes)
        for part, polynomials in enumerate((first + plain, second)):
            for limb in range(limbs):
                own = polynomials.stack[:, 0, limb]
                context.device.pack_limb(packed, part, limb, own, some.start)

    context.map(make, batches(context, count))
    return packed


def _zeros(halves: list[Polynomials], count: int, primes: Primes) -> list[Polynomials]:
    """The parts of fresh encryptions of zero, from the two `halves` of a public key.

    As in SEAL, they are made modulo a special prime too, and dividing by it leaves little noise.
    """
    context, extended = halves[0].context, halves[0].primes
    signs = sampling.ternary(count * context.ring.degree).reshape(count, -1)
    masks, parts = Polynomials.from_integers(context, signs, extended), []
    for half in halves:
        part = errors(context, count, extended)
        part.add_product(masks, half)
        if special := len(extended) - len(primes):
            divided = context.arithmetic.divide(part.stack, special, len(primes))
            part = Polynomials(context, primes, divided)
        parts.append(part)
    return parts


def decrypt(key: SecretKey, ciphertext: Ciphertext) -> Polynomials:
    """The plaintexts plus their noise. Whoever sees these and the ciphertext can find the key."""
    secret = key.polynomial.modulo(ciphertext.primes)
    *lower, total = ciphertext.parts
    for part in reversed(lower):
        total = total * secret + part
    return total
