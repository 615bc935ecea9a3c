"""Ciphertexts to and from the packed form in which they are sent and stored."""

from hecompile.crypto.ring.context import Context
from hecompile.crypto.ring.device import Region
from hecompile.crypto.ring.packed import Packed
from hecompile.crypto.ring.packed import packed_bytes as packed_bytes
from hecompile.crypto.rlwe.ciphertext import Ciphertext
from hecompile.errors import OptionError

INPUT = "input"
"""The name under which an encrypted input's arrays are stored."""


def pack(ciphertext: Ciphertext) -> Packed:
    if len(ciphertext.parts) != 2:
        raise OptionError("only a ciphertext of two parts can be packed; relinearize it first")
    return ciphertext.context.device.pack(ciphertext.stack, ciphertext.primes)


def unpack(context: Context, packed: Packed) -> Ciphertext:
    limbs, degree = len(packed.primes), context.ring.degree
    if packed.degree != degree or not set(packed.primes) <= set(context.ring.every_prime):
        raise OptionError("the packed ciphertext belongs to another ring")
    stack = context.device.empty(packed.count, 2, limbs, degree)
    context.device.unpack(stack, packed, Region(range(limbs), range(degree)))
    return Ciphertext(context, packed.primes, stack)
