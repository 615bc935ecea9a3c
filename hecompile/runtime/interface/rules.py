"""The rules that a row must keep to be answered, each with the message for rows that break it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Bounds, Floats
from hecompile.runtime.interface.head import Copy, HeadStep, OneHot
from hecompile.runtime.interface.steps import ModelInput

Flags = NDArray[np.bool_]


class Rule(Protocol):
    def broken_by(self, flat: NDArray[Any]) -> Flags:
        """Which of the rows, `[rows, size]`, break the rule."""

    def explain(self, named_rows: str, first: int, values: NDArray[Any]) -> str:
        """The cause and the way out, given the first such row's number and flat values."""


def rules_for(spec: ModelInput, steps: Sequence[HeadStep], accepted: Bounds) -> list[Rule]:
    """An input's rules, given the steps that read it. A row is blamed for the first it breaks."""
    required = np.full(spec.size, not spec.missing)
    for step in steps:
        if isinstance(step, Copy) and step.optional:
            required = ~np.isin(np.arange(spec.size), step.optional)
    rules: list[Rule] = [_Present(spec, required)]
    if np.dtype(spec.dtype).kind in "biu":
        rules.append(_Whole(spec))
    rules += [_Known(spec, step) for step in steps if isinstance(step, OneHot) and step.strict]
    return [*rules, _Within(spec, *accepted)]


def _place(spec: ModelInput, element: int) -> str:
    if spec.columns:
        return f" in column {spec.columns[element]!r}"
    return f" at element {element}" if spec.size > 1 else ""


@dataclass(frozen=True, eq=False)
class _Present:
    spec: ModelInput
    required: Flags

    def broken_by(self, flat: NDArray[Any]) -> Flags:
        if flat.dtype.kind != "f" or not np.isnan(flat.min()):
            return np.zeros(len(flat), bool)
        return np.asarray((np.isnan(flat) & self.required).any(axis=1))

    def explain(self, named_rows: str, first: int, values: NDArray[Any]) -> str:
        place = _place(self.spec, int((np.isnan(values) & self.required).argmax()))
        return (
            f"input {self.spec.name!r} is NaN or empty in {named_rows}: row {first} has no value"
            f"{place}, and the model has no replacement for it; fill in or drop those rows"
        )


@dataclass(frozen=True, eq=False)
class _Whole:
    spec: ModelInput

    def broken_by(self, flat: NDArray[Any]) -> Flags:
        if flat.dtype.kind != "f":
            return np.zeros(len(flat), bool)
        return np.asarray((np.floor(flat) < flat).any(axis=1))

    def explain(self, named_rows: str, first: int, values: NDArray[Any]) -> str:
        at = int((np.floor(values) < values).argmax())
        return (
            f"input {self.spec.name!r} takes whole numbers, but has fractions in {named_rows}: "
            f"row {first} holds {values[at]}{_place(self.spec, at)}"
        )


@dataclass(frozen=True, eq=False)
class _Known:
    spec: ModelInput
    step: OneHot

    def _unknown(self, flat: NDArray[Any]) -> Flags:
        return ~np.isin(self.step.compared(flat), self.step.values)

    def broken_by(self, flat: NDArray[Any]) -> Flags:
        return np.asarray(self._unknown(flat).any(axis=1))

    def explain(self, named_rows: str, first: int, values: NDArray[Any]) -> str:
        at, known = int(self.step.columns[self._unknown(values[None]).argmax()]), self.step.values
        return (
            f"input {self.spec.name!r} has an unknown id in {named_rows}: row {first} holds "
            f"{values[at]:g}{_place(self.spec, at)}, which is none of the model's {len(known)} "
            f"ids from {known.min():g} to {known.max():g}; map unknown tokens to a known id"
        )


@dataclass(frozen=True, eq=False)
class _Within:
    spec: ModelInput
    low: Floats
    high: Floats

    def _limits(self) -> Bounds:
        # The model sees 0.1 as a float32, which must not put it outside a range that ends at 0.1.
        slack = 1e-6 * np.maximum(np.abs(self.low), np.abs(self.high))
        return self.low - slack, self.high + slack

    def broken_by(self, flat: NDArray[Any]) -> Flags:
        low, high = self._limits()
        if ((flat.min(axis=0) >= low) & (flat.max(axis=0) <= high)).all():
            return np.zeros(len(flat), bool)
        return np.asarray(((flat < low) | (flat > high)).any(axis=1))

    def explain(self, named_rows: str, first: int, values: NDArray[Any]) -> str:
        low, high = self._limits()
        at = int(np.nanargmax(np.maximum(low - values, values - high)))
        least, most = (np.broadcast_to(bound, len(values))[at] for bound in (self.low, self.high))
        return (
            f"input {self.spec.name!r} is outside the compiled range in {named_rows}: row {first} "
            f"holds {values[at]:g}{_place(self.spec, at)}, which may be {least:g} to {most:g}. "
            "Scale the rows as the training data was scaled (--divide-by can), or compile again "
            "with --calibration or --input-range that covers them"
        )
