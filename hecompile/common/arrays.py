"""Names for the array types that cross module boundaries."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Arrays = Mapping[str, NDArray[Any]]
Values = Mapping[str, Floats]
"""Flat values by name, each `[rows, size]`."""

Bounds = tuple[Floats, Floats]
"""The least and the greatest value of each element."""
