"""Evenly spaced numbers: their spacing, and a function of them as sums of narrow tables."""

from dataclasses import dataclass
from fractions import Fraction
from math import lcm

import numpy as np

from hecompile.common.arrays import Floats, Indices

_MOST_DIVISIONS = 1024
_FLOAT32_ERROR = 2.0**-22


class NotExact(Exception):
    """The graph has a value that is not one of a few evenly spaced numbers."""


def spacing(numbers: Floats) -> float:
    """The largest step of which all the numbers are whole multiples; 1 if all are zero."""
    sizes = np.unique(np.abs(numbers[numbers != 0]))
    if not len(sizes):
        return 1.0
    if not sizes[-1] < 2.0**53:
        raise NotExact
    if (sizes == np.rint(sizes)).all():
        return float(np.gcd.reduce(sizes.astype(np.int64)))
    divisions = 1
    for ratio in (sizes / sizes[0]).tolist():
        fraction = Fraction(ratio).limit_denominator(_MOST_DIVISIONS)
        divisions = lcm(divisions, fraction.denominator)
        if divisions > _MOST_DIVISIONS or abs(fraction - ratio) > _FLOAT32_ERROR * ratio:
            raise NotExact
    return float(sizes[0] / divisions)


@dataclass(frozen=True, eq=False)
class Expansion:
    """A function of `x + shift == 2**low_bits * high + low`, as a sum of tables of `high`.

    Table `i` counts negatively when an odd number of the bits `subsets[i]` are set in `low`. This
    is the Walsh-Hadamard transform over the low bits, and a lookup negates for free.
    """

    shift: int
    low_bits: int
    subsets: Indices
    tables: Floats  # [cells, subsets]

    @property
    def lookups(self) -> int:
        """One to find each low bit, and one for each table."""
        return self.low_bits + len(self.subsets)


def expand(values: Floats, cells: int) -> Expansion:
    """For the function whose whole `values`, which are not on one line, are those at 0, 1, 2..."""
    bend = int(np.flatnonzero(np.diff(values, 2))[0]) + 2
    least = max(0, (len(values) - 1).bit_length() - (cells.bit_length() - 1))
    # If its first bend starts a block, a comparison is one table, and a ReLU one for each bit.
    choices = {(0, least), (-bend % 2**least, least), (-bend % 2 ** (least + 1), least + 1)}
    fitting = sorted((shift, n) for shift, n in choices if shift + len(values) <= cells << n)
    return min((_transformed(values, cells, *choice) for choice in fitting), key=_cost)


def _cost(expansion: Expansion) -> int:
    return expansion.lookups


def _transformed(values: Floats, cells: int, shift: int, low_bits: int) -> Expansion:
    after = (cells << low_bits) - shift - len(values)
    below = values[0] - (values[1] - values[0]) * np.arange(shift, 0, -1)
    above = values[-1] + (values[-1] - values[-2]) * np.arange(1, after + 1)
    table = np.concatenate([below, values, above])
    for bit in range(low_bits):
        clear, set_ = table.reshape(-1, 2, 1 << bit).transpose(1, 0, 2)
        table = np.stack([clear + set_, clear - set_], axis=1) / 2
    table = table.reshape(cells, -1)
    subsets = np.flatnonzero(table.any(axis=0))
    return Expansion(shift, low_bits, subsets, table[:, subsets])
