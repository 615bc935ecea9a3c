"""From the circuit's outputs, chunk by chunk, to what the model returns."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Arrays, Floats, Values
from hecompile.errors import DivergenceError
from hecompile.runtime.interface.rows import name_rows
from hecompile.runtime.interface.steps import Interface

Outputs = Any
"""One array, or for a model with several outputs a dict of them by name."""


class Results:
    def __init__(self, interface: Interface, chunks: Iterable[Values], rows: int) -> None:
        values: dict[str, Floats] = {}
        start = 0
        for chunk in chunks:
            values = values or {name: np.empty((rows, v.shape[1])) for name, v in chunk.items()}
            for name, value in chunk.items():
                values[name][start : start + len(value)] = value
            start += len(value)
        self.interface = interface
        self.by_name: Arrays = interface.finish(values)
        self.diverged: NDArray[np.bool_] = np.logical_or.reduce(
            [np.isnan(value).any(axis=1) for value in values.values()]
        )

    @property
    def outputs(self) -> Outputs:
        return dict(self.by_name) if len(self.by_name) > 1 else next(iter(self.by_name.values()))

    def checked(self) -> Outputs:
        """The outputs, unless any row diverged."""
        if self.diverged.any():
            raise DivergenceError(
                f"no answer for {name_rows(self.diverged)}: values left the ranges that the "
                "program was built for, and come back as NaN. Any other rows are good. Send "
                "these again apart from each other, or compile with calibration data like them",
                self.outputs,
                np.flatnonzero(self.diverged).tolist(),
            )
        return self.outputs
