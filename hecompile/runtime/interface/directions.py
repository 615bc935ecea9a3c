"""The client's step for a model that divides its input by the input's own norm."""

from dataclasses import dataclass

import numpy as np

from hecompile.common.arrays import Bounds, Floats, Indices


@dataclass(frozen=True, eq=False)
class Direction:
    """Each vector of `columns[vectors, width]` over its norm, then a flag if it is all zeros."""

    name: str
    source: str
    columns: Indices
    order: int
    """Of the norm: 1 or 2."""

    def __post_init__(self) -> None:
        if self.columns.ndim != 2:
            raise ValueError(f"the step {self.name!r} does not list vectors")

    def encode(self, rows: Floats) -> Floats:
        vectors = rows[:, self.columns]
        norms = np.linalg.norm(vectors, self.order, axis=2, keepdims=True)
        values: Floats = np.concatenate([vectors / np.where(norms, norms, 1), norms == 0], axis=2)
        return values.reshape(len(rows), self.columns.size + len(self.columns))

    def bounds(self, low: Floats, high: Floats) -> Bounds:
        ones = np.ones(self.columns.size + len(self.columns))
        return -ones, ones
