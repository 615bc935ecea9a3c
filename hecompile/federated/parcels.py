"""Ciphertexts, keys and shares as fields of a message. The receiver knows their sizes."""

import numpy as np

from hecompile.common.arrays import Arrays
from hecompile.common.disk import Bytes
from hecompile.crypto.ring.context import Context
from hecompile.crypto.ring.packed import Packed, packed_bytes
from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.ring.ring import Primes
from hecompile.crypto.rlwe import wire
from hecompile.crypto.rlwe.ciphertext import Ciphertext
from hecompile.crypto.rlwe.threshold import share_wire
from hecompile.federated.messages import Record, as_bytes, as_words


class Parcel(Record, frozen=True):
    """A `Packed` stack of pairs of polynomials."""

    body: memoryview
    seed: bytes | None = None

    @classmethod
    def of(cls, content: Packed | Ciphertext) -> "Parcel":
        packed = content if isinstance(content, Packed) else wire.pack(content)
        return cls(as_bytes(packed.body), packed.seed)

    def packed(self, context: Context, count: int, primes: Primes) -> Packed:
        arrays: Arrays = {".body": as_words(self.body)}
        if self.seed is not None:
            arrays = {**arrays, ".seed": np.frombuffer(self.seed, np.uint8)}
        return Packed.read(arrays, "", count, context.ring.degree, primes, context.ring.degree)

    def ciphertext(self, context: Context, count: int, limbs: int) -> Ciphertext:
        return wire.unpack(context, self.packed(context, count, context.ring.basis(limbs)))


def packed(polynomials: Polynomials) -> memoryview:
    return as_bytes(share_wire.pack(polynomials))


def unpacked(context: Context, content: Bytes, count: int, primes: Primes) -> Polynomials:
    return share_wire.unpack(context, as_words(content), count, primes)


def size(context: Context, count: int, limbs: int) -> int:
    """At least the bytes of `count` polynomials of this many limbs, special ones included."""
    return packed_bytes(count, context.ring.degree, (max(context.ring.every_prime),) * limbs)
