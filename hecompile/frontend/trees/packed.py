"""Exact comparisons for a few rows at a time, with one row's comparisons side by side in slots.

Each digit of a rank gives a sign: 1 if the feature's digit is below the threshold's, 0 if they are
equal, and -1 if it is above. The first sign that is not 0 is the answer.
"""

from collections.abc import Sequence

import numpy as np

from hecompile.common.arrays import Indices
from hecompile.frontend.trees.conjunctions import zero_test
from hecompile.frontend.trees.nodes import BIT, SIGN, Nodes, by_input
from hecompile.frontend.trees.placement import (
    BLOCK,
    Placement,
    in_turns,
    place_by_demand,
    place_evenly,
)
from hecompile.frontend.trees.rules import RuleSet
from hecompile.frontend.trees.thresholds import BELOW
from hecompile.ir.affine import AffineForm
from hecompile.runtime.interface.grid import BASE, DIGIT_BITS, RankDigits, digit_of, rank_bits
from hecompile.runtime.interface.steps import Interface

_Signed = tuple[str, int]
"""A node, and 1 or -1: what to multiply it by for the value that is meant."""


def packed_rules(nodes: Nodes, interface: Interface, rules: RuleSet) -> AffineForm[str]:
    """Whether each rule holds."""
    failures = rules.failures
    if not len(rules.thresholds):
        return zero_test(nodes, failures, rules.longest)
    columns, features = np.unique(rules.thresholds.columns, return_inverse=True)
    others = dict(failures.matrices)
    reads = others.pop(BELOW)
    # Dealing the digits out anew costs a level, which does not pay within one ciphertext.
    placement = place_evenly(reads, features) if rules.count < BLOCK else None
    if placement is None or placement.size > BLOCK:
        placement = place_by_demand(reads, features)

    tables = _tables(nodes, interface, columns, placement.pattern, rules.dtype)
    sign = _Comparator(nodes, rules, placement, tables).first_sign(range(len(tables)), 1)
    below = (nodes.whole(sign) + 1.0) * 0.5
    failures = below.mapped(placement.reads) + AffineForm(others, failures.bias)
    placed = failures.scattered(placement.rules, placement.size)
    return zero_test(nodes, placed, rules.longest)[placement.rules]


def _tables(
    nodes: Nodes, interface: Interface, columns: Indices, pattern: Indices, dtype: str
) -> list[str]:
    """For each digit, a node with its flags `[BASE, pattern]`."""
    places, width = tuple(range(rank_bits(dtype) // DIGIT_BITS)), len(pattern)
    turns = np.resize(in_turns(len(columns)), width)
    inputs = list(by_input(interface, columns[turns]))

    def send(source: str, own: Indices, digits: tuple[int, ...]) -> str:
        step = RankDigits(nodes.name(f"{source}.digits"), source, own, digits, dtype)
        return nodes.sent(step, (len(digits), BASE, width), BIT)

    if len(inputs) == 1:
        sent = [(send(*inputs[0], (place,)), 0) for place in places]
        if np.array_equal(turns, pattern):
            return [name for name, _ in sent]
    else:
        # Each input fills only its own turns. One step for all its digits keeps requests small.
        joined = nodes.total([send(*each, places) for each in inputs], BIT)
        sent = [(joined, place * BASE * width) for place in places]
    distances = np.abs(np.arange(width)[:, None] - np.arange(width))
    nearest = np.where(pattern[:, None] == turns, distances, width).argmin(axis=1)
    flags = (np.arange(BASE)[:, None] * width + nearest).ravel()
    return [nodes.linear(nodes.picked(name, first + flags), BIT) for name, first in sent]


class _Comparator:
    def __init__(
        self, nodes: Nodes, rules: RuleSet, placement: Placement, tables: Sequence[str]
    ) -> None:
        self._nodes, self._tables, self._dtype = nodes, tables, rules.dtype
        self._thresholds = rules.thresholds[placement.thresholds]  # Empty slots take any.
        self._width = len(placement.pattern)
        self._turns = np.arange(placement.size) % self._width
        self._signs: dict[int, str] = {}
        self._ties: dict[range, _Signed] = {}

    def first_sign(self, places: range, polarity: int) -> str:
        """`polarity` times the first sign among these digits that is not 0."""
        if len(places) == 1:
            self._signs[places[0]] = self._nodes.linear(self._sign(places[0]) * polarity, SIGN)
            return self._signs[places[0]]
        high, low = _halves(places)
        first = self.first_sign(high, polarity)
        tied, factor = self._tied(high)
        later = self._nodes.product(tied, self.first_sign(low, polarity * factor))
        return self._nodes.total([later, first], SIGN)

    def _tied(self, places: range) -> _Signed:
        """Whether all of these digits are equal. Negating a node would cost a level."""
        if places not in self._ties:
            if len(places) == 1:
                square = self._nodes.product(self._signs[places[0]], self._signs[places[0]], BIT)
                self._ties[places] = self._nodes.shifted(square, -1, SIGN), -1
            else:
                (high, a), (low, b) = map(self._tied, _halves(places))
                self._ties[places] = self._nodes.product(high, low, SIGN), a * b
        return self._ties[places]

    def _sign(self, place: int) -> AffineForm[str]:
        digits = digit_of(self._thresholds.edges, place, self._dtype)

        def below(limits: Indices) -> AffineForm[str]:
            flags = np.where(limits > 0, (limits - 1) * self._width + self._turns, -1)
            return self._nodes.picked(self._tables[place], flags)

        # A rank that equals the edge to the last digit is not below it.
        sign = below(digits) + below(digits + (place + 1 < len(self._tables))) - 1.0
        if place:
            return sign
        # NaN sets no flag, which reads as above.
        is_low = self._thresholds.if_missing
        return sign + (below(BASE * is_low) * -1 + is_low * 1.0) * 2


def _halves(places: range) -> tuple[range, range]:
    return places[: len(places) // 2], places[len(places) // 2 :]
