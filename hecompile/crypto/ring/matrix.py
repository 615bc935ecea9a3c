"""Integer matrices, which combine the items of a stack without any rotation."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

LARGEST_WEIGHT = 2**30
"""The largest entry of an `IntegerMatrix` whose products every device computes exactly."""


@dataclass(frozen=True, eq=False)
class IntegerMatrix:
    """A matrix in compressed sparse rows."""

    starts: NDArray[Any]
    columns: NDArray[Any]
    weights: NDArray[Any]
