"""Every secret, error term and seed of the lattice cryptography.

Each call reads AES-256-CTR under a new key from `secrets`. No state outlives a call, so neither
threads nor forked processes can share any, and no caller can choose a seed.
"""

import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types, uint64
from numpy.typing import NDArray

from hecompile.common.arrays import Floats, Indices
from hecompile.crypto.ring.cpu.keystream import KEY_BYTES, KeyStream
from hecompile.crypto.ring.cpu.simd import count_ones, load_word, row
from hecompile.crypto.ring.cpu.team import array, routine
from hecompile.errors import OptionError

LARGEST_ERROR = 21
"""An error is the heads among twice this many coins, less this many: SEAL's centred binomial."""

_ERROR_BYTES = -(-2 * LARGEST_ERROR // 8)


def seed() -> bytes:
    """A fresh key for AES-256."""
    return secrets.token_bytes(KEY_BYTES)


def _fresh_stream() -> Callable[[int], NDArray[np.uint8]]:
    return KeyStream(seed()).read


@routine(types.float64[::1], array(1, types.uint8))
def _count_heads(out: Any, coins: Any) -> None:
    start, mask = row(coins, (0,)), uint64((1 << 2 * LARGEST_ERROR) - 1)
    for i in range(len(out)):
        out[i] = count_ones(load_word(start + _ERROR_BYTES * i) & mask) - LARGEST_ERROR


def errors(count: int) -> Floats:
    """Ring-LWE error terms, of variance 10.5."""
    out = np.empty(count)
    _count_heads()(out, _fresh_stream()(_ERROR_BYTES * count + 8))  # The last load is a whole word.
    return out


def uniform(bound: int, count: int) -> Indices:
    """Integers from 0 to `bound - 1`, for a bound of up to 2**63.

    A word too large to be reduced without bias is rejected.
    """
    if not 0 < bound <= 2**63:
        raise OptionError(f"cannot draw integers below {bound}")
    word = np.min_scalar_type(bound).type
    size, read = np.dtype(word).itemsize, _fresh_stream()
    fairest = word(256**size // bound * bound - 1)
    kept = np.empty(0, word)
    while missing := count - len(kept):
        words = read(size * missing).view(word)
        kept = np.concatenate([kept, words[words <= fairest]])
    # numpy divides by a constant many times faster than it takes a remainder.
    return np.asarray(kept - kept // word(bound) * word(bound), np.int64)


def ternary(count: int) -> Floats:
    """Values of -1, 0 and 1, equally likely."""
    return uniform(3, count) - 1.0


def sparse_ternary(count: int, weight: int) -> Floats:
    """Zeros, but for `weight` random signs in random places."""
    if not 0 <= weight <= count:
        raise OptionError(f"cannot place {weight} signs among {count} values")
    places = set[int]()
    while missing := weight - len(places):
        places.update(uniform(count, missing).tolist())
    values = np.zeros(count)
    values[sorted(places)] = 2 * uniform(2, weight) - 1
    return values
