"""Between one limb of a stack, `[count, positions]`, and its wire forms."""

from typing import Any

from numba import types, uint64

from hecompile.crypto.ring.cpu.simd import (
    VECTOR_BYTES,
    larger,
    load_high_halves,
    load_low_halves,
    load_one,
    load_word,
    row,
    scratch,
    splat,
    store,
    store_one,
    store_word,
)
from hecompile.crypto.ring.cpu.team import array, routine
from hecompile.crypto.ring.modular import multiply, reduce

_WORDS = types.Array(types.uint64, 1, "C", readonly=True)


@routine(array(2), array(3, types.uint64), types.int64, types.int64)
def pack(x: Any, runs: Any, bits: int, p: int) -> None:
    """Write the residues `x` at `bits` bits each into `runs[tiles, count, words]`."""
    tile = x.shape[1] // len(runs)
    for item in range(len(x)):
        for index in range(len(runs)):
            source, target = row(x, (item, index * tile)), row(runs, (index, item))
            word, filled = uint64(0), 0
            for at in range(source, source + 8 * tile, 8):
                value = uint64(int(load_one(at)) + p // 2)
                word |= value << uint64(filled)
                filled += bits
                if filled >= 64:
                    store_word(target, word)
                    target, filled = target + 8, filled - 64
                    word = value >> uint64(bits - filled)


@routine(array(2), _WORDS, types.int64, types.int64, types.int64)
def unpack(x: Any, words: Any, tile: int, bits: int, p: int) -> None:
    """Read residues of `bits` bits each from `words`, tile after tile, into `x`."""
    mask, source = uint64((1 << bits) - 1), row(words, (0,))
    for start in range(0, x.shape[1], tile):
        for item in range(len(x)):
            target = row(x, (item, start))
            # Eight numbers fill whole bytes. The last four are read back from their ends, so
            # that no load passes the end of the words.
            for at in range(target, target + 8 * tile, 64):
                for lane in range(4):
                    value = load_word(source + (lane * bits >> 3)) >> uint64(lane * bits & 7)
                    store_one(at + 8 * lane, float(types.int64(value & mask) - p // 2))
                for lane in range(4, 8):
                    end = (lane + 1) * bits + 7 >> 3
                    value = load_word(source + end - 8) >> uint64(lane * bits + 64 - 8 * end)
                    store_one(at + 8 * lane, float(types.int64(value & mask) - p // 2))
                source += bits


@routine(array(2), _WORDS, types.int64)
def reduce_words(x: Any, words: Any, prime: int) -> float:
    """Reduce 64-bit words modulo `prime`, and return the largest of their high halves."""
    p, inverse, n, largest = float(prime), 1.0 / prime, x.shape[1], splat(0.0)
    shift = reduce(2.0**32, p, inverse)
    for item in range(len(x)):
        target, source = row(x, (item,)), row(words, (item * n,))
        for k in range(0, 8 * n, VECTOR_BYTES):
            high = load_high_halves(source + k, 0)
            largest = larger(largest, high)
            value = multiply(high, shift, p, inverse) + load_low_halves(source + k, 0)
            store(target + k, reduce(value, p, inverse))
    space, result = scratch(), 0.0
    store(space, largest)
    for k in range(0, VECTOR_BYTES, 8):
        result = max(result, load_one(space + k))
    return result
