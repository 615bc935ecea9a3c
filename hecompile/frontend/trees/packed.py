"""Exact comparisons for a few rows at a time, with one row's comparisons side by side in slots.

The client sends a table of flags for each digit of a rank, and each slot picks those of its own
threshold's digit. The first digit that differs from the threshold's decides.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hecompile.common.arrays import Indices
from hecompile.frontend.trees.conjunctions import zero_test
from hecompile.frontend.trees.nodes import BIT, SIGN, Nodes, by_input
from hecompile.frontend.trees.placement import BLOCK, Placement, place_by_demand, place_evenly
from hecompile.frontend.trees.rules import RuleSet
from hecompile.frontend.trees.thresholds import BELOW, Thresholds
from hecompile.ir.affine import AffineForm
from hecompile.runtime.interface.grid import BASE, DIGIT_BITS, RankDigits, digit_of, rank_bits
from hecompile.runtime.interface.steps import Interface

_FEW_SLOTS = BLOCK // 4
"""Up to this many in a batch, digits cost less side by side than apart."""
_TRACE = 1e-12
"""A weight that changes no answer. A power of two would pass for the unit of exact weights."""
_Signed = tuple[str, int]
"""A node, and 1 or -1: what to multiply it by for the value that is meant."""


def packed_rules(
    nodes: Nodes, interface: Interface, rules: RuleSet, batch_size: int
) -> AffineForm[str]:
    """Whether each rule holds."""
    failures = rules.failures
    if not len(rules.thresholds):
        return zero_test(nodes, failures, rules.longest)
    columns, features = np.unique(rules.thresholds.columns, return_inverse=True)
    others = dict(failures.matrices)
    reads = others.pop(BELOW)
    # Dealing the turns out anew costs a level, which does not pay within one ciphertext.
    placement = place_evenly(reads, features) if rules.count < BLOCK else None
    if placement is None or placement.size > BLOCK:
        placement = place_by_demand(reads, features)

    thresholds = _in_slots(rules, placement)
    comparator = _Comparator(nodes, interface, columns[placement.sent], thresholds, rules.dtype)
    is_dealt = (placement.taken != np.arange(placement.width)).any()
    if placement.size * batch_size <= _FEW_SLOTS and not is_dealt:
        below = comparator.digits_side_by_side()
    else:
        below = comparator.digits_apart(placement.taken if is_dealt else None)
    failures = below.mapped(placement.reads) + AffineForm(others, failures.bias)
    placed = failures.scattered(placement.rules, placement.size)
    # A rule that nothing reads fills the band, so that the keys do not depend on the trees' shapes.
    placed += (below[np.arange(placement.band)] * _TRACE).scattered(
        np.zeros(placement.band, np.int64), placement.size
    )
    return zero_test(nodes, placed, rules.longest)[placement.rules]


def _in_slots(rules: RuleSet, placement: Placement) -> Thresholds:
    """Each slot's threshold. Empty slots get all sorts, which fills every digit's diagonals."""
    held = rules.thresholds[placement.thresholds]
    others = np.random.default_rng(0).integers(
        1 << rank_bits(rules.dtype), size=len(held), dtype=np.uint64
    )
    return replace(held, edges=np.where(placement.thresholds < 0, others, held.edges))


class _Comparator:
    """Computes whether each slot's feature, one of `columns` in turns, is below its threshold."""

    def __init__(
        self, nodes: Nodes, interface: Interface, columns: Indices, slots: Thresholds, dtype: str
    ) -> None:
        self._nodes, self._slots, self._dtype = nodes, slots, dtype
        self._inputs, self._width = list(by_input(interface, columns)), len(columns)
        self._places = range(rank_bits(dtype) // DIGIT_BITS)
        self._table = BASE * len(columns)
        self._signs: dict[int, str] = {}
        self._ties: dict[range, _Signed] = {}

    def digits_side_by_side(self) -> AffineForm[str]:
        """For few slots: one vector, with a copy of them for each digit, and few products.

        A rank is below another if, at one place, its digit is lower and all before are the same.
        """
        nodes, size, count = self._nodes, len(self._slots), len(self._places)
        tables = self._sent(np.repeat(self._places, size // self._table).tolist())
        starts = np.arange(count * size).reshape(count, size) // self._table * self._table
        lower, same = zip(*map(self._digit, self._places, [tables] * count, starts), strict=True)
        flags = nodes.linear(AffineForm.stacked([*lower, *same]), BIT)
        fails = [
            nodes.picked(flags, at) * -1 + 1.0
            for at in np.arange(2 * count * size).reshape(-1, size)
        ]
        failures = [sum(fails[count : count + place], fails[place]) for place in self._places]
        firsts = zero_test(nodes, AffineForm.stacked(failures), count)
        return firsts.scattered(np.tile(np.arange(size), count), size)

    def digits_apart(self, taken: Indices | None) -> AffineForm[str]:
        """For many slots: a vector for each digit, after the server has `taken` other turns.

        Each has signs: 1 if the feature's digit is lower, 0 if it is the same, and else -1.
        """
        nodes, signs = self._nodes, []
        # One step for all of an input's digits keeps requests small where there are many inputs.
        joined = self._sent(self._places) if len(self._inputs) > 1 else None
        for place in self._places:
            table = joined or self._sent([place])
            if joined or taken is not None:
                turns = np.arange(self._width) if taken is None else taken
                flags = (np.arange(0, self._table, self._width)[:, None] + turns).ravel()
                first = place * self._table * bool(joined)
                table = nodes.linear(nodes.picked(table, first + flags), BIT)
            lower, same = self._digit(place, table, 0)
            # A rank that equals the edge to the last digit is not below it.
            signs.append(lower * 2 - 1.0 + (0.0 if place == self._places[-1] else same))
        return (nodes.whole(self._first_sign(signs, self._places, 1)) + 1.0) * 0.5

    def _sent(self, places: Sequence[int]) -> str:
        """The tables of these digits, `[places, BASE, turns]`. Each input fills its own turns."""
        nodes, shape = self._nodes, (len(places), BASE, self._width)
        steps = (
            RankDigits(nodes.name(f"{source}.digits"), source, own, tuple(places), self._dtype)
            for source, own in self._inputs
        )
        return nodes.total([nodes.sent(step, shape, BIT) for step in steps], BIT)

    def _digit(
        self, place: int, table: str, start: Indices | int
    ) -> tuple[AffineForm[str], AffineForm[str]]:
        """Whether the feature's digit is lower than the threshold's, and whether it is the same."""
        digits = digit_of(self._slots.edges, place, self._dtype)
        turns = start + np.arange(len(digits)) % self._width

        def below(limits: Indices) -> AffineForm[str]:
            flags = np.where(limits > 0, (limits - 1) * self._width + turns, -1)
            return self._nodes.picked(table, flags)

        # NaN sets no flag, which reads as higher.
        is_low = self._slots.if_missing & (place == 0)
        missing = below(BASE * is_low) * -1 + is_low * 1.0
        return below(digits) + missing, below(digits + 1) - below(digits)

    def _first_sign(self, signs: Sequence[AffineForm[str]], places: range, polarity: int) -> str:
        """`polarity` times the first of the signs at these places that is not 0."""
        if len(places) == 1:
            self._signs[places[0]] = self._nodes.linear(signs[places[0]] * polarity, SIGN)
            return self._signs[places[0]]
        high, low = _halves(places)
        first = self._first_sign(signs, high, polarity)
        tied, factor = self._tied(high)
        later = self._nodes.product(tied, self._first_sign(signs, low, polarity * factor))
        return self._nodes.total([later, first], SIGN)

    def _tied(self, places: range) -> _Signed:
        """Whether the signs at these places are all 0. Negating a node would cost a level."""
        if places not in self._ties:
            if len(places) == 1:
                square = self._nodes.product(self._signs[places[0]], self._signs[places[0]], BIT)
                self._ties[places] = self._nodes.shifted(square, -1, SIGN), -1
            else:
                (high, a), (low, b) = map(self._tied, _halves(places))
                self._ties[places] = self._nodes.product(high, low, SIGN), a * b
        return self._ties[places]


def _halves(places: range) -> tuple[range, range]:
    return places[: len(places) // 2], places[len(places) // 2 :]
