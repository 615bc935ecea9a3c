"""The client steps that spell features out in digits, for a server to compare with its thresholds.

Each digit `d` in base `b` is sent as the flags `d < 1`, ..., `d < b`. A missing value sets no flag.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Bounds, Floats, Indices
from hecompile.runtime.interface.flags import flag_bounds, flat_flags

DIGIT_BITS = 4
BASE = 1 << DIGIT_BITS
"""Of the digits of a rank."""

Ranks = NDArray[np.uint64]


def rank_bits(dtype: str) -> int:
    return 8 * np.dtype(dtype).itemsize


def ranks_of(values: Floats, dtype: str) -> Ranks:
    """Whole numbers in the order of the values, once those are rounded to the float type `dtype`.

    A rank is the float's own bits, with the sign flipped, and the rest too if it is negative.
    """
    sign = np.uint64(1 << rank_bits(dtype) - 1)
    with np.errstate(over="ignore"):
        rounded = values.astype(dtype)
    sizes = np.abs(rounded).view(f"u{rounded.itemsize}").astype(np.uint64)
    return np.where(rounded < 0, sign - np.uint64(1) - sizes, sign + sizes)


def values_of(ranks: Ranks, dtype: str) -> Floats:
    """The inverse of `ranks_of`."""
    sign = np.uint64(1 << rank_bits(dtype) - 1)
    sizes = np.where(ranks < sign, sign - np.uint64(1) - ranks, ranks - sign)
    values = sizes.astype(f"u{np.dtype(dtype).itemsize}").view(dtype).astype(np.float64)
    return np.where(ranks < sign, -values, values)


def digit_of(ranks: Ranks, place: int, dtype: str) -> Indices:
    """Place 0 is the most significant."""
    shift = np.uint64(rank_bits(dtype) - DIGIT_BITS * (place + 1))
    return (ranks >> shift & np.uint64(BASE - 1)).astype(np.int64)


@dataclass(frozen=True, eq=False)
class RankDigits:
    """Digits of the ranks of the `columns` of `source`, as flags `[places, BASE, columns]`.

    Nothing here depends on a threshold, and comparing ranks is exactly comparing the values.
    """

    name: str
    source: str
    columns: Indices
    """They may repeat. A column of -1 sets no flag."""
    places: tuple[int, ...]
    dtype: str

    def __post_init__(self) -> None:
        if self.dtype not in ("float32", "float64"):
            raise ValueError(f"{self.dtype!r} has no ranks")
        if not all(0 <= DIGIT_BITS * place < rank_bits(self.dtype) for place in self.places):
            raise ValueError(f"a rank lacks some of the digits {self.places}")

    def encode(self, rows: Floats) -> Floats:
        values = rows[:, self.columns]
        ranks = ranks_of(values, self.dtype)
        digits = np.stack([digit_of(ranks, place, self.dtype) for place in self.places], axis=1)
        digits = np.where((np.isnan(values) | (self.columns < 0))[:, None], BASE, digits)
        return flat_flags(digits[:, :, None] <= np.arange(BASE)[:, None])

    def bounds(self, low: Floats, high: Floats) -> Bounds:
        return flag_bounds(len(self.places) * BASE * len(self.columns))


@dataclass(frozen=True, eq=False)
class Compare:
    """For each of the `columns` of `source`, the cell of a uniform grid that it falls in.

    A cell's number has `digits` digits in base `base`. The flags are `[columns, digits, base]`.
    """

    name: str
    source: str
    columns: Indices
    start: Floats
    step: Floats
    base: int
    digits: int

    def cells(self, values: Floats, at: Indices | slice) -> Floats:
        """The cell of each value, on the grids of `columns[at]`."""
        with np.errstate(over="ignore"):
            rounded = values.astype(np.float32)  # as tree operators see them
        cells = np.floor((rounded - self.start[at]) / self.step[at])
        return np.asarray(cells.clip(0, self.base**self.digits - 1))

    def encode(self, rows: Floats) -> Floats:
        cells = self.cells(rows[:, self.columns], slice(None))
        places = float(self.base) ** np.arange(self.digits)[::-1]
        flags = (cells[..., None] // places % self.base)[..., None] < np.arange(1, self.base + 1)
        return flat_flags(flags)

    def bounds(self, low: Floats, high: Floats) -> Bounds:
        return flag_bounds(len(self.columns) * self.digits * self.base)


GridStep = Compare | RankDigits
