"""The best split of each node, found on shares.

A side with sums G and H has the weight `G / (H + lambda)`, and gains G times that, as in Chen and
Guestrin, "XGBoost" (2016). The division scales both terms until the divisor is near 1, and reads
its reciprocal from a table, as in Rathee et al., "SIRNN" (2021).
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from hecompile.boosting.settings import FRACTION_BITS, ONE, STEP_BITS, Settings, Widths
from hecompile.crypto.twoparty.arithmetic import drop_low_bits, multiply, select, truncate
from hecompile.crypto.twoparty.comparison import best, is_negative
from hecompile.crypto.twoparty.party import Party
from hecompile.crypto.twoparty.tables import interpolate, lines_through
from hecompile.crypto.twoparty.transfers import and_bits
from hecompile.crypto.twoparty.words import Bits, Words, as_words

_UNSEEN_BITS = 8
"""Comparisons of sums leave out this many low bits, and lambda is at least that large."""
_QUOTIENT_FRACTION = 20
_RATE_FRACTION = 24
_TABLE_BITS, _FINE_BITS, _TABLE_START = 16, 9, 1 << 14  # from 1/4 to 5/4, in 128 lines
_RECIPROCAL_FRACTION = 26
_LEAST_GAIN = 2  # units, by which a split must beat leaving the node whole


@dataclass(frozen=True)
class Choice:
    """Shares, for each node, of its best candidate."""

    names: Words
    """The name that the caller gave it, modulo `NAME_BITS`."""
    weights: Words
    """`[nodes, 2]`, for `leaves`."""


NAME_BITS = 29


def choose(
    party: Party, lefts: Words, totals: Words, names: Words, settings: Settings, widths: Widths
) -> Choice:
    """`lefts[nodes, candidates, 2]` and `totals[nodes, 1, 2]` are sums of gradients and Hessians.

    The first candidate must send every row right. It alone may leave a side too light.
    """
    wide = truncate(party, np.concatenate([totals, lefts], axis=1), 0, widths.sums, 64)
    sides = np.stack([wide[:, 1:], wide[:, :1] - wide[:, 1:]])
    sums, hessians = sides[..., 0], sides[..., 1]

    spare = hessians - party.constant(round(settings.min_child_weight * ONE))
    is_heavy = party.negated(_is_below_zero(party, spare, _UNSEEN_BITS, widths.sums))
    is_allowed = and_bits(party, is_heavy[0], is_heavy[1])
    is_allowed[:, 0] = party.index

    penalty = party.constant(max(round(settings.reg_lambda * ONE), 1 << _UNSEEN_BITS))
    weights, fraction = _divide(party, sums, hessians + penalty, widths), _weight_fraction(widths)
    gains = multiply(party, weights, sums, 64, _weight_bits(widths)).sum(axis=0)
    gains = drop_low_bits(party, gains, fraction) + party.constant(ONE)  # Forbidden ones get 0.
    gains[:, 0] += party.constant(_LEAST_GAIN)
    bits = widths.largest_sum + STEP_BITS + 3
    fields = select(party, is_allowed, gains, bits), np.broadcast_to(names, gains.shape), *weights
    winners = best(party, np.stack(fields, axis=-1), bits)
    return Choice(winners[:, 1], winners[:, 2:])


def leaves(party: Party, weights: Words, settings: Settings, widths: Widths) -> Words:
    """What rows add to their scores, modulo 2**64, from the weights of the deepest choices."""
    wide = truncate(party, weights.ravel(), 0, _weight_bits(widths), 64)
    steps = wide * as_words(-round(settings.learning_rate * 2**_RATE_FRACTION))
    return truncate(party, steps, _weight_fraction(widths) + _RATE_FRACTION - FRACTION_BITS, 64, 64)


def _weight_fraction(widths: Widths) -> int:
    """As many bits as let a weight times a sum fit 64."""
    return min(_QUOTIENT_FRACTION, 60 - STEP_BITS - widths.largest_sum)


def _weight_bits(widths: Widths) -> int:
    return _weight_fraction(widths) + STEP_BITS + 3


def _is_below_zero(party: Party, x: Words, unseen_bits: int, bits: int) -> Bits:
    return is_negative(party, drop_low_bits(party, x, unseen_bits), bits - unseen_bits)


@cache
def _reciprocal_lines() -> Words:
    x = (np.arange(1 << _TABLE_BITS) + _TABLE_START) / (1 << _TABLE_BITS)
    return lines_through(2**_RECIPROCAL_FRACTION / x[None, :, None], _FINE_BITS)


def _divide(party: Party, x: Words, y: Words, widths: Widths) -> Words:
    """`x / y` to one part in 10,000, held to about `2**STEP_BITS` so that nothing can overflow."""
    top, bits = widths.largest_sum, widths.largest_sum + STEP_BITS + 4
    limit = y << np.uint64(STEP_BITS)
    margins = np.stack([limit + x, limit - x])
    excess = select(party, _is_below_zero(party, margins, _UNSEEN_BITS, bits - 2), margins, bits)
    pairs = np.stack([x - excess[0] + excess[1], y], axis=-1)

    # Each step looks at three bits below its threshold, so `y` ends above 7/16 of `2**top`.
    for level in reversed(range((top - _UNSEEN_BITS - 1).bit_length())):
        step = 1 << level
        room = pairs[..., 1] - party.constant(1 << top - step)
        is_small = _is_below_zero(party, room, top - step - 3, top + 1)
        pairs = pairs + select(party, is_small, pairs * np.uint64(2**step - 1), bits)

    places = drop_low_bits(party, pairs[..., 1], top - _TABLE_BITS) - party.constant(_TABLE_START)
    reciprocals = interpolate(
        party, _reciprocal_lines(), places, _FINE_BITS, _RECIPROCAL_FRACTION + 4
    )
    reciprocals = drop_low_bits(
        party, reciprocals[..., 0], _RECIPROCAL_FRACTION - _QUOTIENT_FRACTION
    )
    product_bits = 2 * _QUOTIENT_FRACTION + STEP_BITS + 3
    scaled = truncate(party, pairs[..., 0], top - _QUOTIENT_FRACTION, bits, product_bits)
    quotients = multiply(party, reciprocals, scaled, product_bits, _QUOTIENT_FRACTION + 4)
    return drop_low_bits(party, quotients, 2 * _QUOTIENT_FRACTION - _weight_fraction(widths))
