"""From the circuit's outputs, chunk by chunk, to what the model returns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Arrays, Floats, Values
from hecompile.errors import DivergenceError
from hecompile.runtime.interface.rows import name_rows
from hecompile.runtime.interface.steps import Interface

Outputs = Any
"""One array, or for a model with several outputs a dict of them by name."""
Flags = NDArray[np.bool_]


def gathered(chunks: Iterable[Values], rows: int) -> dict[str, Floats]:
    """The circuit's outputs for all `rows` rows, from those of each chunk."""
    values: dict[str, Floats] = {}
    start = 0
    for chunk in chunks:
        values = values or {name: np.empty((rows, v.shape[1])) for name, v in chunk.items()}
        for name, value in chunk.items():
            values[name][start : start + len(value)] = value
        start += len(value)
    return values


def unanswered(values: Values) -> Flags:
    """The rows that have a NaN among the circuit's outputs."""
    return np.asarray(np.logical_or.reduce([np.isnan(v).any(axis=1) for v in values.values()]))


@dataclass(frozen=True, eq=False)
class Causes:
    """Why rows have no answer. One that is in neither group diverged by its own values."""

    rejected: Flags
    """The rows that were set aside before encryption. A stand-in was computed for each."""
    rejection: str
    """What was wrong with those, a line for each cause."""
    bystanders: Flags | None = None
    """The rows that may owe their loss to another row of their chunk."""
    remedy: str = ""
    """How to get the bystanders' answers."""


class Results:
    """The model's outputs for some rows, and why any of the rows have none."""

    def __init__(
        self,
        interface: Interface,
        chunks: Iterable[Values],
        rows: int,
        causes: Causes | None = None,
        version: str = "",
    ) -> None:
        values = gathered(chunks, rows)
        self.causes = causes or Causes(np.zeros(rows, bool), "")
        for value in values.values():
            value[self.causes.rejected] = np.nan
        self.interface = interface
        self.version = version
        """The id of the program that answered."""
        self.circuit_outputs: Values = values
        self.by_name: Arrays = interface.finish(values)
        self.diverged = unanswered(values)
        """For each row, whether it has no answer, for whatever cause."""

    @property
    def outputs(self) -> Outputs:
        return dict(self.by_name) if len(self.by_name) > 1 else next(iter(self.by_name.values()))

    def checked(self) -> Outputs:
        """The outputs, unless any row has no answer."""
        if self.diverged.any():
            others = "" if self.diverged.all() else ", and the other rows are good"
            first = f"no answer for {name_rows(self.diverged)}; NaN is in its place{others}:"
            raise DivergenceError(
                "\n".join([first, *self._explanations()]),
                self.outputs,
                np.flatnonzero(self.diverged).tolist(),
            )
        return self.outputs

    def _explanations(self) -> Iterator[str]:
        causes = self.causes
        own = self.diverged & ~causes.rejected
        if causes.rejected.any():
            yield causes.rejection
        if causes.bystanders is not None and causes.bystanders.any():
            own &= ~causes.bystanders
            yield (
                f"{name_rows(causes.bystanders)} shared a ciphertext with at least one row that "
                f"diverged, and which it was cannot be seen; {causes.remedy}"
            )
        if own.any():
            yield (
                f"in {name_rows(own)}, values inside the model left the ranges that the program "
                "was built for; compile again with calibration data that has such rows"
            )
