"""Comparisons with a ciphertext for each flag, as large batches and TFHE have them.

Every digit after the first costs a product for each threshold, so the client may report only the
cell of a uniform grid that each feature falls in. A threshold then moves to an edge of its cell.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Arrays, Floats, Indices
from hecompile.frontend.trees.nodes import BIT, Nodes, by_input
from hecompile.frontend.trees.rules import RuleSet
from hecompile.frontend.trees.thresholds import Thresholds
from hecompile.ir.affine import AffineForm
from hecompile.runtime.interface.grid import (
    BASE,
    DIGIT_BITS,
    Compare,
    RankDigits,
    digit_of,
    rank_bits,
    values_of,
)
from hecompile.runtime.interface.steps import Interface

_MANY_THRESHOLDS = 8
_UNBOUNDED = 1e30
_ZERO_SHARE = 1e-3
"""Of a cell. A threshold this small is zero, but for rounding."""
_SIDES: Final = ("left", "right")

_Flags = Callable[[Indices, int, Indices], AffineForm[str]]
"""Given columns, a place and limits: whether each column's digit there is below its limit."""


@dataclass(frozen=True)
class Grid:
    """A uniform grid, whose cells' numbers have `digits` digits in base `base`."""

    base: int
    digits: int

    @property
    def levels(self) -> int:
        return int(self.base**self.digits)


def compare_by_digits(
    nodes: Nodes,
    interface: Interface,
    rules: RuleSet,
    grid: Grid | None,
    of_bits: bool,
    rows: Arrays | None,
) -> AffineForm[str]:
    """Whether each feature is below its threshold: exactly, or else on a `grid`.

    `rows`, by model input, only decide which edge of its cell a threshold moves to.
    """
    parts = []
    for source, own in by_input(interface, rules.thresholds.columns):
        at = np.flatnonzero(own >= 0)
        columns, lanes = np.unique(own[at], return_inverse=True)
        thresholds, name = rules.thresholds[at], nodes.name(f"{source}.digits")
        if grid:
            values = _values(thresholds, rules.dtype)
            seen = np.reshape(rows[source], (len(rows[source]), -1)) if rows else None
            step = _uniform(name, source, columns, lanes, values, grid)
            edges = _edges(step, lanes, values, seen)
            places = grid.base ** np.arange(grid.digits)[::-1]
            # The first digit of an edge above every cell is the base itself.
            digits = np.c_[edges // places[0], edges[:, None] // places[1:] % grid.base]
            base, flags = grid.base, _cell_flags(nodes, step)
        else:
            places = np.arange(rank_bits(rules.dtype) // DIGIT_BITS)
            digits = np.transpose([digit_of(thresholds.edges, p, rules.dtype) for p in places])
            ranks = RankDigits(name, source, columns, tuple(places.tolist()), rules.dtype)
            base, flags = BASE, _rank_flags(nodes, ranks)
        table, copies = np.unique(
            np.c_[lanes, thresholds.if_missing, digits], axis=0, return_inverse=True
        )
        lanes, is_low, digits = table[:, 0], table[:, 1], table[:, 2:]
        below = _Digits(nodes, flags, lanes, digits, base, of_bits).below(range(digits.shape[1]))
        below += flags(lanes, 0, base * is_low) * -1 + is_low * 1.0
        if len(below.matrices) > 1:  # Flags join a product at no cost, but not a later sum.
            below = nodes.whole(nodes.linear(below, BIT))
        parts.append(below[copies.ravel()].scattered(at, len(own)))
    return sum(parts[1:], parts[0])


def _cell_flags(nodes: Nodes, step: Compare) -> _Flags:
    nodes.sent(step, (len(step.columns), step.digits, step.base))
    return lambda lanes, place, limits: nodes.picked(
        step.name, np.where(limits > 0, (lanes * step.digits + place) * step.base + limits - 1, -1)
    )


def _rank_flags(nodes: Nodes, step: RankDigits) -> _Flags:
    nodes.sent(step, (len(step.places), BASE, width := len(step.columns)))
    return lambda lanes, place, limits: nodes.picked(
        step.name, np.where(limits > 0, (place * BASE + limits - 1) * width + lanes, -1)
    )


@dataclass(frozen=True, eq=False)
class _Digits:
    """Compares the digits of the columns at `lanes` with `limits[thresholds, places]`."""

    nodes: Nodes
    flags: _Flags
    lanes: Indices
    limits: Indices
    base: int
    in_a_chain: bool
    """Whether to take the fewest products, or else the fewest levels."""

    def below(self, places: range) -> AffineForm[str]:
        """They are below if the first ones are, or if those are the same and the rest are below."""
        if len(places) == 1:
            return self.flags(self.lanes, places[0], self.limits[:, places[0]])
        cut = 1 if self.in_a_chain else len(places) // 2
        rest = self.nodes.linear(self.below(places[cut:]))
        both = self.nodes.product(self._same(places[:cut]), rest, of_bits=True)
        return self.nodes.whole(both) + self.below(places[:cut])

    def _same(self, places: range) -> str:
        if len(places) > 1:
            high, low = places[: len(places) // 2], places[len(places) // 2 :]
            return self.nodes.product(self._same(high), self._same(low), of_bits=True)
        following = np.minimum(self.limits[:, places[0]] + 1, self.base)
        return self.nodes.linear(self.flags(self.lanes, places[0], following) - self.below(places))


def _values(thresholds: Thresholds, dtype: str) -> Floats:
    """For each threshold, the least value that is not below it."""
    return np.where(thresholds.edges > 0, values_of(thresholds.edges, dtype), -np.inf)


def _uniform(
    name: str, source: str, columns: Indices, lanes: Indices, values: Floats, grid: Grid
) -> Compare:
    start, end = np.transpose([_span(values[own]) for own in _by_lane(lanes, values)])
    return Compare(
        name, source, columns, start, (end - start) / grid.levels, grid.base, grid.digits
    )


def _by_lane(lanes: Indices, values: Floats) -> Sequence[Indices]:
    """The thresholds of each column, ascending."""
    order = np.lexsort((values, lanes))
    return np.split(order, np.flatnonzero(np.diff(lanes[order])) + 1)


def _span(thresholds: Floats) -> tuple[float, float]:
    """Round numbers on either side of the thresholds, too coarse to give any of them away."""
    known = np.unique(thresholds[np.abs(thresholds) < _UNBOUNDED])
    if not len(known):
        return -1.0, 1.0
    width = np.ptp(known)
    width = width / 2 if len(known) >= _MANY_THRESHOLDS else max(width, np.abs(known).max())
    # LightGBM writes zero as 1e-35.
    unit = 2.0 ** np.ceil(np.log2(width)) / 2 if width > 1 / _UNBOUNDED else 0.5
    start, end = np.floor(known[0] / unit - 1 / 16), np.ceil(known[-1] / unit + 1 / 16)
    return float(start * unit), float(end * unit)


def _edges(
    step: Compare, lanes: Indices, values: Floats, rows: NDArray[np.generic] | None
) -> Indices:
    """For each threshold, the first cell above it.

    The threshold's own cell goes to the side that most of the `rows` in it are on, and failing
    that to the side of the round number next to the threshold, which data is likely to hit.
    """
    cells, levels = step.cells(values, lanes), step.base**step.digits
    is_zero = np.abs(values) < _ZERO_SHARE * step.step[lanes]
    likely = np.where(is_zero, 0, [_likely_value(value) for value in values.tolist()])
    votes = (likely < values) - 0.5
    edges = np.empty(len(values), np.int64)
    for lane, own in enumerate(_by_lane(lanes, values)):
        if rows is not None:
            seen = np.sort(rows[:, step.columns[lane]].astype(np.float32)).astype(np.float64)
            seen_cells = step.cells(seen, lanes[own[:1]])
            first, end = (np.searchsorted(seen_cells, cells[own], side) for side in _SIDES)
            votes[own] += 2 * np.searchsorted(seen, values[own]) - first - end
        bounded = np.abs(values[own]) < _UNBOUNDED
        moved = np.where(bounded, cells[own] + (votes[own] > 0), levels * (values[own] > 0))
        # Thresholds within one cell have to stay in order, or an interval would count as -1.
        edges[own] = np.maximum.accumulate(moved)
    return edges


def _likely_value(threshold: float) -> float:
    """A number with few digits, as data has, if one lies within rounding of the threshold."""
    short = float(f"{threshold:.5g}")
    is_near = abs(short - threshold) < 1e-6 * abs(threshold)
    return float(np.float32(short)) if is_near and abs(short) < _UNBOUNDED else threshold
