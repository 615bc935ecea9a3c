"""Products of one party's bits with the other's values, from which all arithmetic is built.

These are the correlated transfers of Asharov, Lindell, Schneider and Zohner (2013), made from
random ones as in Beaver's "Precomputing oblivious transfer" (1995). The chooser sends how its bit
differs from a random choice while the other sends its masked value, so they take one round.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types, uint64
from numpy.typing import NDArray

from hecompile.crypto.ring.cpu.team import routine
from hecompile.crypto.twoparty.extension import KEY
from hecompile.crypto.twoparty.party import Party
from hecompile.crypto.twoparty.permutations import Permutation
from hecompile.crypto.twoparty.words import Bits, Words, dense, pack, packed_words, unpack

_BATCH_VALUES = 1 << 21
_BITS = dense(1, types.uint8)


@routine(dense(2), dense(2), _BITS, _BITS)
def _chooser_shares(out: Any, masked: Any, random_choices: Any, flips: Any) -> None:
    """`out` comes holding the chosen messages."""
    for i in range(len(out)):
        chose, flip = uint64(0) - uint64(random_choices[i]), uint64(0) - uint64(flips[i])
        for k in range(out.shape[1]):
            out[i, k] = (out[i, k] + (masked[i, k] & chose) ^ flip) - flip


@routine(dense(2), dense(2), _BITS)
def _holder_shares(out: Any, values: Any, flips: Any) -> None:
    """`out` comes holding the first message of each pair."""
    for i in range(len(out)):
        flip = uint64(0) - uint64(flips[i])
        for k in range(out.shape[1]):
            out[i, k] = (values[i, k] & flip) + (out[i, k] ^ ~flip) - ~flip


def bit_products(
    party: Party, choices: Bits, values: Words, widths: Sequence[int]
) -> tuple[Words, Words]:
    """Shares of this party's `choices[planes, n]` times the other's values, `[planes, n, k]`, and
    of the other's choices times this party's `values[planes, m, k]`. Either `n` or `m` may be 0.

    Each plane is computed modulo two to the power of its width.
    """
    planes, _, k = values.shape
    step, count = max(1, _BATCH_VALUES // (planes * k)), max(choices.shape[1], values.shape[1])
    if count <= step:
        return _batch(party, choices, values, widths)
    chosen, offered = np.empty((*choices.shape, k), np.uint64), np.empty(values.shape, np.uint64)
    for start in range(0, count, step):
        some = np.s_[:, start : start + step]
        chosen[some], offered[some] = _batch(party, choices[some], values[some], widths)
    return chosen, offered


def _batch(
    party: Party, choices: Bits, values: Words, widths: Sequence[int]
) -> tuple[Words, Words]:
    (planes, n), (_, m, k) = choices.shape, values.shape
    values = np.ascontiguousarray(values, np.uint64).reshape(planes * m, k)
    kind, permutation = KEY if k > 1 else np.uint64, next(party.permutations) if k > 2 else None
    random_choices, chosen = party.receiver.take(planes * n, kind)
    chosen, pads = (_pads(x, k, permutation) for x in (chosen, party.sender.take(planes * m, kind)))
    flips = np.asarray(choices.ravel() ^ random_choices, np.uint8)
    masked = pack(values + pads[0] - pads[1], widths)
    party.channel.send(masked.tobytes() + np.packbits(flips).tobytes())

    words = packed_words(n * k, widths)
    message = party.channel.receive_array(np.uint8, 8 * words + -(-planes * m // 8))
    masked = unpack(message[: 8 * words].view(np.uint64), n * k, widths)
    _chooser_shares()(chosen, masked.reshape(chosen.shape), random_choices, flips)
    _holder_shares()(pads[0], values, np.unpackbits(message[8 * words :]))
    return chosen.reshape(planes, n, k), pads[0].reshape(planes, m, k)


def _pads(messages: NDArray[Any], k: int, permutation: Permutation | None) -> Words:
    words = messages.view(np.uint64).reshape(*messages.shape, min(k, 2))
    return np.ascontiguousarray(permutation.stretch(words, k)) if permutation else words


def and_bits(party: Party, x: Bits, y: Bits, width: int = 1) -> Bits:
    """Shares of `x & y`, as in Goldreich, Micali and Wigderson. One round.

    With a `width` of up to 7, each `y` holds that many shared bits, and `x` multiplies them all.
    """
    x, y = np.broadcast_arrays(x, y)
    shape, x, y, one = x.shape, x.ravel(), y.ravel(), np.uint8(1)
    random_choices, chosen = party.receiver.take(len(x), np.uint8)
    first, second = party.sender.take(len(x), np.uint8)
    party.send((y ^ first ^ second) * np.uint8(2) | x ^ random_choices, width + 1)
    theirs = party.receive(x.shape, width + 1).astype(np.uint8)
    share = (x ^ theirs & one) * y ^ first ^ chosen ^ random_choices * (theirs >> one)
    return np.asarray(share & np.uint8((1 << width) - 1)).reshape(shape)


def or_bits(party: Party, x: Bits, y: Bits) -> Bits:
    return and_bits(party, x, y) ^ x ^ y
