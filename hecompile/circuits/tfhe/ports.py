"""How a client turns rows into a TFHE circuit's integers, and its integers into outputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hecompile.common.arrays import Floats, Indices, Values

INPUT_BITS = 20
MOST_RESULT_BITS = 20


@dataclass(frozen=True, eq=False)
class InputPort:
    """A circuit input. From `low` to `low + span` it is the integers from 0 to `2**INPUT_BITS`."""

    name: str
    low: Floats
    span: Floats

    def __post_init__(self) -> None:
        _check_scaling(self.low, self.span, "an input's range")

    def integers(self, rows: Floats) -> tuple[Indices, Any]:
        """The rows as integers, and which of the rows lie within the bounds."""
        scaled = (rows - self.low) / self.span
        # The client lets through what rounds to a bound in float32.
        inside = (np.abs(scaled - 0.5) <= 0.501).all(axis=1)
        return np.rint(np.nan_to_num(scaled).clip(0, 1) * 2**INPUT_BITS).astype(np.int64), inside


@dataclass(frozen=True, eq=False)
class OutputPort:
    """A circuit output. Column `i` is `(integer + first[i]) * step[i]`, for integers of `bits`."""

    name: str
    bits: int
    first: Floats
    step: Floats

    def __post_init__(self) -> None:
        _check_scaling(self.first, self.step, "an output's offset or unit")
        require(1 <= self.bits <= MOST_RESULT_BITS, "the width of an output")


@dataclass(frozen=True, eq=False)
class Ports:
    """All that a client knows of the circuit."""

    inputs: tuple[InputPort, ...]
    outputs: tuple[OutputPort, ...]
    alarm_bits: int
    """The width of one more result, which is zero unless a value left its table; 0 for none."""

    def __post_init__(self) -> None:
        for ports in (self.inputs, self.outputs):
            require(0 < len(ports) == len({port.name for port in ports}), "the list of ports")
        require(0 <= self.alarm_bits <= MOST_RESULT_BITS, "the width of the alarm")

    @property
    def input_sizes(self) -> list[int]:
        return [len(port.low) for port in self.inputs]

    @property
    def results(self) -> list[tuple[int, int]]:
        """The bits and the size of each encrypted result: the outputs, and then the alarm."""
        alarm = [(self.alarm_bits, 1)] if self.alarm_bits else []
        return [(port.bits, len(port.step)) for port in self.outputs] + alarm

    def decode(self, results: list[Indices], trusted: Any = True) -> Values:
        """The outputs behind `results`, each `[rows, size]`. A row with an alarm is NaN."""
        if self.alarm_bits:
            trusted = trusted & (results[-1][:, 0] == 0)
        return {
            port.name: np.where(np.c_[trusted], (result + port.first) * port.step, np.nan)
            for port, result in zip(self.outputs, results, strict=False)
        }


def require(condition: Any, part: str) -> None:
    """Refuse a part of a circuit, which may have come from someone else's file."""
    if not condition:
        raise ValueError(f"{part} is malformed")


def _check_scaling(offset: Floats, unit: Floats, part: str) -> None:
    require(offset.ndim == 1 and offset.size and offset.shape == unit.shape, part)
    require(all(a.dtype.kind == "f" and np.isfinite(a).all() for a in (offset, unit)), part)
    require((unit > 0).all(), part)
