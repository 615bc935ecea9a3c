"""A stack of ciphertexts as it travels: bit-packed, with a seed for a uniform second part.

The body lists each part's limbs in turn. A limb lists tile after tile, and a tile lists every
ciphertext's residues there, each as `residue + p // 2` in `p.bit_length()` bits, little-endian.

A seeded limb takes its `i`-th residue in that order from the `i`-th little-endian 64-bit word
of AES-256-CTR under the seed, modulo p. The counter block is, big-endian, the attempt (32 bits),
the limb (32) and `i // 2` (64). A word too large to reduce without bias is replaced by the same
word of the next attempt.
"""

import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Arrays
from hecompile.errors import FileError, OptionError

SEED_BYTES = 32
Words = NDArray[np.uint64]


def counter_block(attempt: int, limb: int, word: int) -> bytes:
    return struct.pack(">IIQ", attempt, limb, word // 2)


def largest_fair_word(prime: int) -> int:
    return 2**64 // prime * prime - 1


def packed_bytes(count: int, degree: int, primes: tuple[int, ...]) -> int:
    """The packed size of one part of `count` ciphertexts."""
    return count * degree // 8 * sum(prime.bit_length() for prime in primes)


@dataclass(frozen=True, eq=False)
class Packed:
    """`count` pairs of polynomials. With a seed, the body holds only the first of each."""

    count: int
    degree: int
    primes: tuple[int, ...]
    tile: int
    body: Words
    seed: bytes | None

    @classmethod
    def blank(
        cls, count: int, degree: int, primes: tuple[int, ...], tile: int, seed: bytes | None
    ) -> "Packed":
        """A body that is still to be written."""
        if tile % 64 or degree % tile:
            raise OptionError(f"a tile is a multiple of 64 that divides the degree, not {tile}")
        words = packed_bytes(count, degree, primes) // 8 * (2 if seed is None else 1)
        return cls(count, degree, primes, tile, np.empty(words, np.uint64), seed)

    @classmethod
    def read(
        cls, arrays: Arrays, name: str, count: int, degree: int, primes: tuple[int, ...], tile: int
    ) -> "Packed":
        """The stack that `arrays(name)` stored. Kernels trust their sizes, so it is checked."""
        body, seed = arrays.get(f"{name}.body"), arrays.get(f"{name}.seed")
        words = packed_bytes(count, degree, primes) // 8 * (2 if seed is None else 1)
        if body is None or body.dtype != np.uint64 or body.shape != (words,):
            raise FileError("the encrypted data has the wrong size for this program")
        if seed is not None and seed.nbytes != SEED_BYTES:
            raise FileError("the encrypted data has a seed of the wrong size")
        seed_bytes = None if seed is None else seed.tobytes()
        return cls(count, degree, primes, tile, np.ascontiguousarray(body), seed_bytes)

    def arrays(self, name: str) -> Arrays:
        seed = {} if self.seed is None else {f"{name}.seed": np.frombuffer(self.seed, np.uint8)}
        return {f"{name}.body": self.body, **seed}

    def words(self, part: int, limb: int, start: int, stop: int) -> Words:
        """The packed residues at positions `start` to `stop`, which are multiples of the tile."""
        earlier = self.primes * part + self.primes[:limb]
        before = sum(map(int.bit_length, earlier)) * self.degree
        bits = self.primes[limb].bit_length()
        first, last = (self.count * (before + bits * at) // 64 for at in (start, stop))
        return self.body[first:last]
