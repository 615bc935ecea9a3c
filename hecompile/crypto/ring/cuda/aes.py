"""AES-256 by tables. Its only keys are public seeds, so its timing has nothing to leak.

A block is four columns, each a little-endian 32-bit word held in a wider integer.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.crypto.ring.modular import subroutine

ROUNDS = 14
KEY_WORDS = 4 * (ROUNDS + 1)
TABLE_WORDS = 2 * 4 * 256


def _doubled(byte: int) -> int:
    return byte << 1 ^ 0x11B * (byte >> 7)


@cache
def _substitution() -> bytes:
    """AES's S-box: the inverse in the field, which 3 generates, and then an affine map."""
    powers = [1]
    while len(powers) < 255:
        powers.append(powers[-1] ^ _doubled(powers[-1]))
    inverses = {0: 0} | {power: powers[-index] for index, power in enumerate(powers)}
    spread = (b ^ b << 1 ^ b << 2 ^ b << 3 ^ b << 4 for _, b in sorted(inverses.items()))
    return bytes(value & 0xFF ^ value >> 8 ^ 0x63 for value in spread)


def tables() -> NDArray[np.uint32]:
    """AES's round tables: what a byte in each row gives its column, in inner and last rounds."""
    mixed = np.array([(_doubled(s), s, s, _doubled(s) ^ s) for s in _substitution()], np.uint8)
    unmixed = np.array([(s, 0, 0, 0) for s in _substitution()], np.uint8)
    rows = [np.roll(table, row, axis=1) for table in (mixed, unmixed) for row in range(4)]
    return np.concatenate(rows).view(np.uint32).ravel()


def round_keys(key: bytes) -> NDArray[np.uint32]:
    words = [int.from_bytes(key[i : i + 4], "little") for i in range(0, 32, 4)]
    for index in range(8, KEY_WORDS):
        word = words[-1]
        if index % 4 == 0:
            word = int.from_bytes(word.to_bytes(4, "little").translate(_substitution()), "little")
        if index % 8 == 0:
            word = (word >> 8 | (word & 0xFF) << 24) ^ 1 << index // 8 - 1
        words.append(words[-8] ^ word)
    return np.array(words, np.uint32)


@subroutine
def _column(table: Any, start: int, key: Any, a: int, b: int, c: int, d: int) -> Any:
    upper = table[start + (a & 0xFF)] ^ table[start + 256 + (b >> 8 & 0xFF)]
    lower = table[start + 512 + (c >> 16 & 0xFF)] ^ table[start + 768 + (d >> 24 & 0xFF)]
    return np.int64(upper ^ lower ^ key)


@subroutine
def encrypt(table: Any, keys: Any, a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any, Any, Any]:
    a, b = a ^ np.int64(keys[0]), b ^ np.int64(keys[1])
    c, d = c ^ np.int64(keys[2]), d ^ np.int64(keys[3])
    for turn in range(1, ROUNDS + 1):
        start = TABLE_WORDS // 2 if turn == ROUNDS else 0
        a, b, c, d = (
            _column(table, start, keys[4 * turn], a, b, c, d),
            _column(table, start, keys[4 * turn + 1], b, c, d, a),
            _column(table, start, keys[4 * turn + 2], c, d, a, b),
            _column(table, start, keys[4 * turn + 3], d, a, b, c),
        )
    return a, b, c, d
