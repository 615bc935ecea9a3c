"""Conditions on one feature. Every node mode, and every run of them along a path, is one."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import isnan
from typing import NamedTuple

import numpy as np
from scipy import sparse

from hecompile.common.arrays import Floats
from hecompile.ir.factors import Matrix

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
class Conditions:
    """An elementwise function: 1 where the condition of a value's column holds, else 0."""

    each: tuple[Condition, ...]
    has_missing_branch: bool

    @cached_property
    def cuts(self) -> tuple[Floats, Floats]:
        """All the conditions' cuts in one row: their values, and whether they are closed."""
        pairs = np.array([cut for condition in self.each for cut in condition.cuts], np.float64)
        values, closed = pairs.reshape(-1, 2).T
        return values, closed

    @cached_property
    def signs(self) -> Matrix:
        """`[conditions, cuts]`. A condition is `last`, plus the signs of the cuts above a value."""
        counts = [len(condition.cuts) for condition in self.each]
        signs = [
            1.0 if condition.first != at % 2 else -1.0
            for condition in self.each
            for at in range(len(condition.cuts))
        ]
        entries = np.array(signs), np.arange(len(signs)), np.cumsum([0, *counts])
        return sparse.csr_array(entries, shape=(len(counts), len(signs)))

    @cached_property
    def ends(self) -> tuple[Floats, Floats]:
        """Each condition above its cuts, and for NaN."""
        last, missing = np.array([(c.last, c.missing) for c in self.each], np.float64).T
        return last, missing

    def __call__(self, rows: Floats) -> Floats:
        (values, closed), (last, missing) = self.cuts, self.ends
        columns = np.repeat(np.arange(len(last)), np.diff(self.signs.indptr))
        with np.errstate(over="ignore"):
            x, limits = rows.astype(np.float32).T[columns], values.astype(np.float32)[:, None]
        below = np.where(closed[:, None], x <= limits, x < limits)
        return np.where(np.isnan(rows), missing, (self.signs @ below).T + last)
