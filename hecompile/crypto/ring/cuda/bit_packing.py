"""Between one limb of a stack, `[count, positions]`, and its wire forms.

Words are signed here, because numba and numpy disagree on how unsigned ones mix with others.
"""

from typing import Any

import numpy as np
from numba import cuda

from hecompile.crypto.ring.cuda.aes import TABLE_WORDS, encrypt
from hecompile.crypto.ring.cuda.kernel import INTEGERS, Array, kernel, place
from hecompile.crypto.ring.modular import multiply, reduce, subroutine


@subroutine
def _wire_index(item: int, position: int, count: int, tile: int) -> int:
    within = position & tile - 1
    return (position - within) * count + item * tile + within


@subroutine
def _low_bits(word: int, bits: int) -> int:
    return word & (1 << bits) - 1


@kernel(INTEGERS, Array(2), int, int)
def pack(words: Any, x: Any, bits: int, p: int) -> None:
    """Pack residues into words, with a thread for each word."""
    item, _, _, index = place(1)
    word = np.int64(0)
    for k in range(64 * index // bits, (64 * index + 63) // bits + 1):
        value, shift = np.int64(x[item, k]) + p // 2, k * bits - 64 * index
        word |= value << shift if shift >= 0 else value >> -shift
    words[item * (x.shape[1] * bits // 64) + index] = word


@kernel(Array(2), INTEGERS, int, int, int)
def unpack(x: Any, words: Any, tile: int, bits: int, p: int) -> None:
    item, _, _, k = place(1)
    start = _wire_index(item, k, len(x), tile) * bits
    index, offset = start >> 6, start & 63
    taken = min(bits, 64 - offset)
    value = _low_bits(words[index] >> offset, taken)
    if taken < bits:
        value |= _low_bits(words[index + 1], bits - taken) << taken
    x[item, k] = value - p // 2


@subroutine
def _big_endian(word: int) -> int:
    return (word & 0xFF) << 24 | (word & 0xFF00) << 8 | word >> 8 & 0xFF00 | word >> 24 & 0xFF


@kernel(Array(2), Array(1, np.uint32), Array(1, np.uint32), int, int, int, int, int, float)
def expand(
    x: Any,
    tables: Any,
    keys: Any,
    limb: int,
    start: int,
    tile: int,
    limit_high: int,
    limit_low: int,
    p: float,
) -> None:
    """Expand a seed from position `start` on. A thread turns one AES block into two residues."""
    table = cuda.shared.array(TABLE_WORDS, np.uint32)
    for index in range(cuda.threadIdx.x, TABLE_WORDS, cuda.blockDim.x):
        table[index] = tables[index]
    cuda.syncthreads()
    item, _, _, pair = place(1)
    block = _wire_index(item, start + 2 * pair, len(x), tile) >> 1
    nonce, upper, lower = _big_endian(limb), _big_endian(block >> 32), _big_endian(block)
    inverse = 1.0 / p
    shift, attempt, missing = reduce(2.0**32, p, inverse), 0, 0b11
    while missing:
        columns = encrypt(table, keys, _big_endian(attempt), nonce, upper, lower)
        for half in range(2):
            low, high = columns[2 * half], columns[2 * half + 1]
            is_fair = high < limit_high or (high == limit_high and low <= limit_low)
            if is_fair and missing >> half & 1:
                value = multiply(float(high), shift, p, inverse) + float(low)
                x[item, 2 * pair + half] = reduce(value, p, inverse)
                missing ^= 1 << half
        attempt += 1
