"""Comparisons of shared numbers, and what is made of them: ReLU, clamping and maxima.

All rest on the millionaires' protocol of Rathee et al., "CrypTFlow2" (2020), with digits of four
bits. Each digit takes a 1-of-16 transfer, made from four by Naor and Pinkas, "Oblivious transfer
and polynomial evaluation" (1999). Comparing `b` bits takes `2 + log2(b / 4)` one-way trips.
"""

from typing import Any

import numpy as np
from numba import types, uint8, uint32, uint64
from numpy.typing import ArrayLike

from hecompile.crypto.ring.cpu.team import routine
from hecompile.crypto.twoparty.arithmetic import as_numbers, drop_low_bits, select, truncate
from hecompile.crypto.twoparty.party import Party
from hecompile.crypto.twoparty.transfers import and_bits
from hecompile.crypto.twoparty.words import (
    Bits,
    Words,
    as_words,
    bit_at,
    dense,
    low_bits,
    random_bytes,
)

_DIGIT = 4
_BATCH = 1 << 17
_HAVING_BIT = (0xAAAAAAAA, 0xCCCCCCCC, 0xF0F0F0F0, 0xFF00FF00)
"""The places, in two tables of 16 bits, of the digits that have each bit."""


@routine(dense(1), dense(1), dense(3, types.uint32), dense(2, types.uint8), dense(2, types.uint32))
def _offer_digits(own: Any, flips: Any, pads: Any, shares: Any, out: Any) -> None:
    """For each value of the other's digit: whether ours is greater, and whether it is equal."""
    for digit in range(len(out)):
        tables, kept = out[digit], shares[digit]
        for i in range(len(own)):
            place = uint64(1) << (own[i] >> uint64(_DIGIT * digit) & uint64(15))
            masks = uint64((kept[i] & 1) * 0xFFFF | (kept[i] >> 1) * 0xFFFF0000)
            tables[i] = (place - uint64(1) | place << uint64(16)) ^ masks
        for bit in range(_DIGIT):
            plane, having = _DIGIT * digit + bit, uint32(_HAVING_BIT[bit])
            first, second = pads[0, plane], pads[1, plane]
            for i in range(len(own)):
                flip = uint32(uint64(0) - (flips[i] >> uint64(plane) & uint64(1)))
                tables[i] ^= first[i] ^ (first[i] ^ second[i]) & (having ^ flip)


@routine(dense(1), dense(2, types.uint8))
def _flip(own: Any, choices: Any) -> None:
    for plane in range(len(choices)):
        row = choices[plane]
        for i in range(len(own)):
            own[i] ^= uint64(row[i]) << uint64(plane)


@routine(dense(1), dense(2, types.uint32), dense(2, types.uint32), dense(2, types.uint8))
def _read_digits(own: Any, tables: Any, pads: Any, out: Any) -> None:
    for digit in range(len(out)):
        at, shares, offered = _DIGIT * digit, out[digit], tables[digit]
        a, b, c, d = pads[at], pads[at + 1], pads[at + 2], pads[at + 3]
        for i in range(len(own)):
            table = uint64(offered[i] ^ a[i] ^ b[i] ^ c[i] ^ d[i])
            table >>= own[i] >> uint64(at) & uint64(15)
            shares[i] = uint8(table & uint64(1) | table >> uint64(15) & uint64(2))


def compare_private(party: Party, own: Words, bits: int) -> tuple[Bits, Bits]:
    """Shares of whether party 0's `own` unsigned numbers exceed party 1's, and equal them."""
    flat = low_bits(own, bits).ravel()
    out = np.empty(len(flat), np.uint8)
    for start in range(0, len(flat), _BATCH):
        state = _compare_digits(party, flat[start : start + _BATCH], max(1, -(-bits // _DIGIT)))
        while (paired := len(state) // 2 * 2) > 0:
            low, high = state[:paired:2], state[1:paired:2]
            merged = and_bits(party, high >> np.uint8(1), low, 2) ^ high & np.uint8(1)
            state = np.concatenate([merged, state[paired:]])
        out[start : start + _BATCH] = state[0]
    out = out.reshape(own.shape)
    return out & np.uint8(1), out >> np.uint8(1)


def _compare_digits(party: Party, own: Words, digits: int) -> Bits:
    """`[digits, n]`: shares of "greater" in the first bit, and of "equal" in the second."""
    n, planes = len(own), _DIGIT * digits
    if party.index:
        choices, pads = party.receiver.take(planes * n, np.uint32)
        flips, shares = own.copy(), np.empty((digits, n), np.uint8)
        _flip()(flips, choices.reshape(planes, n))
        party.send(flips, planes)
        tables = party.channel.receive_array(np.uint32, digits * n).reshape(digits, n)
        _read_digits()(own, tables, pads.reshape(planes, n), shares)
        return shares
    pads = party.sender.take(planes * n, np.uint32).reshape(2, planes, n)
    shares = random_bytes(digits * n).reshape(digits, n) & np.uint8(3)
    tables = np.empty((digits, n), np.uint32)
    _offer_digits()(own, party.receive([n], planes), pads, shares, tables)
    party.channel.send(tables)
    return shares


def _carries(party: Party, x: Words, bits: int) -> Bits:
    """Shares of whether the sum of the low `bits` of the two shares overflows."""
    return compare_private(party, ~x if party.index else x, bits)[0]


def is_negative(party: Party, x: Words, bits: int) -> Bits:
    """Shares of the sign bit of `x`, for any `x`. Cheapest if `bits - 1` is a multiple of 4."""
    return _carries(party, x, bits - 1) ^ bit_at(x, bits - 1)


def is_zero(party: Party, x: Words, bits: int) -> Bits:
    return compare_private(party, -x if party.index else x, bits)[1]


def floor_divide(party: Party, x: Words, shift: int, bits: int) -> Words:
    """Exactly `x >> shift`, shared modulo `bits - shift`. Rathee et al., "SIRNN" (2021), TR."""
    return (x >> np.uint64(shift)) + as_numbers(party, _carries(party, x, shift), bits - shift)


def relu(party: Party, x: Words, bits: int, shift: int = 0, out_bits: int | None = None) -> Words:
    """`max(x, 0) / 2**shift`, rounded down or up, and shared modulo `out_bits` or else `bits`.

    `x` must be at most `2**(bits - 1) - 2**shift`.
    """
    x, kept = drop_low_bits(party, x, shift), bits - shift
    positive = select(party, party.negated(is_negative(party, x, kept)), x, kept)
    return truncate(party, positive, 0, kept, out_bits or bits, is_signed=False)


def clamp(
    party: Party, x: Words, low: ArrayLike, high: ArrayLike, bits: int, slack_bits: int = 0
) -> tuple[Words, Bits, Bits]:
    """`x` brought between public bounds, and shares of whether it was below and above them.

    Its distances from both bounds must fit `bits`, with their signs. With `slack_bits`, that many
    low bits are not compared, and a value less than `2**slack_bits` out may be left as it is.
    """
    margins = np.stack([x - party.constant(low), party.constant(high) - x])
    outside = is_negative(party, drop_low_bits(party, margins, slack_bits), bits - slack_bits)
    excess = select(party, outside, margins, bits)
    return x - excess[0] + excess[1], outside[0], outside[1]


def maximum(party: Party, x: Words, bits: int) -> Words:
    """The greatest along the last axis. Differences must fit `bits`, with their signs."""
    return best(party, x[..., None], bits)[..., 0]


def argmax(party: Party, x: Words, bits: int) -> Words:
    """The place of the first greatest along the last axis, which must fit `bits` too."""
    places = np.broadcast_to(party.constant(as_words(np.arange(x.shape[-1]))), x.shape)
    return best(party, np.stack([x, places], axis=-1), bits)[..., 1]


def best(party: Party, records: Words, bits: int, key_bits: int | None = None) -> Words:
    """Of `records[..., count, fields]`, the first whose first field is greatest, by tournament.

    The first field may be shared modulo fewer `key_bits` than the others' `bits`.
    """
    while (paired := records.shape[-2] // 2 * 2) > 0:
        first, second = records[..., :paired:2, :], records[..., 1:paired:2, :]
        lead = first - second
        loses = is_negative(party, lead[..., 0], key_bits or bits)
        winners = first - select(party, loses, lead, bits)
        records = np.concatenate([winners, records[..., paired:, :]], axis=-2)
    return records[..., 0, :]
