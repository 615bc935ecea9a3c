"""The client step that places features on a grid, for tree ensembles."""

from dataclasses import dataclass

import numpy as np

from hecompile.common.arrays import Bounds, Floats, Indices
from hecompile.runtime.interface.flags import flag_bounds, flat_flags


@dataclass(frozen=True, eq=False)
class Compare:
    """For each of the `columns` of `source`, the cell of a uniform grid that it falls in.

    A cell's number has `digits` digits in base `base`, and each digit `d` is sent as the flags
    `d < 1`, ..., `d < base`. A missing value sets no flag.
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
