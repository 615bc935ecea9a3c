"""Arrays of 64-bit words: drawing them at random, and packing their low bits for the wire."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numba import types, uint64
from numpy.typing import ArrayLike, NDArray

from hecompile.crypto.ring.cpu.keystream import KeyStream
from hecompile.crypto.ring.cpu.team import routine
from hecompile.crypto.rlwe import sampling
from hecompile.errors import OptionError

Words = NDArray[np.uint64]
Bits = NDArray[np.uint8]


def dense(dimensions: int, element: Any = types.uint64) -> Any:
    """A kernel's type for a contiguous array. Kernels trust their callers to pass no other."""
    return types.Array(element, dimensions, "C")


def as_words(integers: ArrayLike) -> Words:
    """Whole numbers of either sign, modulo 2**64."""
    array = np.asarray(integers)
    return array if array.dtype == np.uint64 else array.astype(np.int64).view(np.uint64)


def low_bits(x: Words, bits: int) -> Words:
    return x & np.uint64((1 << bits) - 1)


def signed(x: Words, bits: int) -> NDArray[np.int64]:
    """The low `bits` of each word, read in two's complement."""
    return (x << np.uint64(64 - bits)).view(np.int64) >> np.int64(64 - bits)


def bit_at(x: Words, place: int) -> Bits:
    return (x >> np.uint64(place)).astype(np.uint8) & np.uint8(1)


def random_bytes(count: int) -> Bits:
    return KeyStream(sampling.seed()).read(count)


def random_words(*shape: int) -> Words:
    return random_bytes(8 * prod(shape)).view(np.uint64).reshape(shape)


@routine(dense(2), dense(1, types.int64), dense(1))
def _pack(rows: Any, widths: Any, out: Any) -> None:
    word, filled, at = uint64(0), 0, uint64(0)
    for index in range(len(rows)):
        width, row = widths[index], rows[index]
        mask = ~uint64(0) >> uint64(64 - width)
        for i in range(len(row)):
            value = row[i] & mask
            word |= value << uint64(filled)
            filled += width
            if filled >= 64:
                out[at] = word
                at, filled = at + uint64(1), filled - 64
                word = value >> uint64(1) >> uint64(width - filled - 1)
    if filled:
        out[at] = word


@routine(dense(1), dense(1, types.int64), dense(2))
def _unpack(packed: Any, widths: Any, rows: Any) -> None:
    place, last = uint64(0), uint64(len(packed) - 1)
    for index in range(len(rows)):
        width, row = uint64(widths[index]), rows[index]
        mask = ~uint64(0) >> (uint64(64) - width)
        for i in range(len(row)):
            at, shift = place >> uint64(6), place & uint64(63)
            high = packed[min(at + uint64(1), last)] << uint64(1) << (uint64(63) - shift)
            row[i] = (packed[at] >> shift | high) & mask
            place += width


def packed_words(count: int, widths: Sequence[int]) -> int:
    """The length of a packing of `count` numbers of each width."""
    if not 0 < min(widths) <= max(widths) <= 64:
        raise OptionError(f"a share has from 1 to 64 bits, not {min(widths)} to {max(widths)}")
    return -(-count * sum(widths) // 64)


def pack(values: NDArray[Any], widths: Sequence[int]) -> Words:
    """The low bits of `values`, which are as many equal runs as there are `widths`."""
    rows = np.ascontiguousarray(values, np.uint64).reshape(len(widths), values.size // len(widths))
    out = np.empty(packed_words(rows.shape[1], widths), np.uint64)
    _pack()(rows, np.array(widths, np.int64), out)
    return out


def unpack(packed: Words, count: int, widths: Sequence[int]) -> Words:
    """`[len(widths), count]`, from `pack`."""
    assert len(packed) == packed_words(count, widths)
    rows = np.empty((len(widths), count), np.uint64)
    _unpack()(packed, np.array(widths, np.int64), rows)
    return rows


def pick(packed: Words, places: Words) -> Words:
    """The 64 bits that start at each of some `places` of a packing."""
    at, shift = (places >> np.uint64(6)).view(np.int64), low_bits(places, 6)
    high = packed.take(at + 1, mode="clip") << np.uint64(1) << (np.uint64(63) - shift)
    return np.asarray(packed[at] >> shift | high)
