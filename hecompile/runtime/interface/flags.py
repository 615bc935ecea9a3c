"""Circuit inputs whose elements are all 0 or 1."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Bounds, Floats


def flat_flags(flags: NDArray[Any]) -> Floats:
    return flags.reshape(len(flags), prod(flags.shape[1:])).astype(np.float64)


def flag_bounds(count: int) -> Bounds:
    return np.zeros(count), np.ones(count)
