"""Shares, which are single polynomials, in the packed form of a ciphertext's part."""

from hecompile.crypto.ring.context import Context
from hecompile.crypto.ring.cpu import bit_packing
from hecompile.crypto.ring.packed import Packed, Words, packed_bytes
from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.ring.ring import Primes
from hecompile.errors import FileError

_ONE_PART = b""  # With any seed, a body holds the first part alone.


def pack(polynomials: Polynomials) -> Words:
    degree = polynomials.context.ring.degree
    packed = Packed.blank(len(polynomials), degree, polynomials.primes, degree, _ONE_PART)
    for limb in range(len(polynomials.primes)):
        polynomials.context.device.pack_limb(packed, 0, limb, polynomials.stack[:, 0, limb])
    return packed.body


def unpack(
    context: Context, words: Words, count: int, primes: Primes, some: slice = slice(None)
) -> Polynomials:
    """`some` consecutive ones of the `count` polynomials in `words`."""
    degree = context.ring.degree
    if words.dtype != "<u8" or words.shape != (packed_bytes(count, degree, primes) // 8,):
        raise FileError("the polynomials have the wrong size")
    packed = Packed(count, degree, primes, degree, words, _ONE_PART)
    stack = context.device.empty(len(range(count)[some]), 1, len(primes), degree)
    for limb, p in enumerate(primes):
        own = packed.words(0, limb, 0, degree).reshape(count, -1)[some].ravel()
        bit_packing.unpack()(stack[:, 0, limb], own, degree, p.bit_length(), p)
    return Polynomials(context, primes, stack)
