"""Conditions on one feature, and the two functions that stand for trees in an imported graph.

Every node mode is a condition, and so is every run of nodes along a path that read one feature.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf, isnan
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Floats, Indices

MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
"""In the order of TreeEnsemble's codes."""


class Cut(NamedTuple):
    """A place between numbers. What lies below it is `x < value`, or `x <= value` if closed."""

    value: float
    closed: bool


class Condition(NamedTuple):
    """It is `first` below the lowest of its cuts, and flips at each."""

    first: bool
    cuts: tuple[Cut, ...]
    missing: bool
    """What it is for NaN."""

    @classmethod
    def of(cls, mode: str, values: Iterable[float], tracks_missing: bool) -> "Condition":
        sides = {"LEQ": [True], "GT": [True], "LT": [False], "GTE": [False]}.get(
            mode, [False, True]
        )
        cuts = tuple(sorted({Cut(v, side) for v in values if not isnan(v) for side in sides}))
        first = mode == "NEQ" or (mode in ("LEQ", "LT") and bool(cuts))
        return cls(first, cuts, tracks_missing or mode == "NEQ")

    @property
    def last(self) -> bool:
        return self.first != len(self.cuts) % 2

    def comparisons(self, prefers_missing_below: bool) -> list[tuple[Cut, bool, int]]:
        """Each cut, whether NaN counts as below it, and a sign.

        The condition is `last`, plus the signs of the cuts that a value is below.
        """
        if not self.cuts:
            return [(Cut(-inf, False), True, self.missing - self.last)] * (
                self.missing != self.last
            )
        if self.missing == self.first and prefers_missing_below:
            above = 0
        else:
            above = len(self.cuts) - (self.missing != self.last)
        return [
            (cut, at >= above, 1 if self.first != at % 2 else -1)
            for at, cut in enumerate(self.cuts)
        ]

    def __invert__(self) -> "Condition":
        return Condition(not self.first, self.cuts, not self.missing)

    def __and__(self, other: "Condition") -> "Condition":
        ours, theirs, cuts = self.first, other.first, []
        our_cuts, their_cuts = set(self.cuts), set(other.cuts)
        for cut in sorted(our_cuts | their_cuts):
            before = ours and theirs
            ours, theirs = ours != (cut in our_cuts), theirs != (cut in their_cuts)
            if (ours and theirs) != before:
                cuts.append(cut)
        return Condition(self.first and other.first, tuple(cuts), self.missing and other.missing)


ALWAYS = Condition(True, (), True)
NEVER = ~ALWAYS


@dataclass(frozen=True, eq=False)
class Comparisons:
    """An elementwise function: 1 where a value is below its column's threshold, else 0."""

    thresholds: Floats
    closed: NDArray[np.bool_]
    """Whether the threshold itself counts as below."""
    if_missing: NDArray[np.bool_]
    """Whether NaN does."""
    dtype: str = "float32"
    """The type in which the model compares."""
    has_missing_branch: bool = False
    """Whether the model was made to take NaN."""

    def __call__(self, rows: Floats) -> Floats:
        return self.below(rows, slice(None)).astype(np.float64)

    def below(self, values: Floats, columns: Indices | slice) -> NDArray[np.bool_]:
        with np.errstate(over="ignore"):
            x, limits = values.astype(self.dtype), self.thresholds[columns].astype(self.dtype)
        is_tied = (x == limits) & self.closed[columns]
        return np.asarray((x < limits) | is_tied | (np.isnan(x) & self.if_missing[columns]))


def none_fails(failures: Floats) -> Floats:
    """Whether a rule holds, given how many of its conditions fail.

    A `Function` node with this function reads a `Linear` whose one factor has a -1 for each of a
    rule's conditions, and whose bias is their number.
    """
    return (failures < 0.5).astype(np.float64)
