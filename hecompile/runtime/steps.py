"""What the client computes in the clear: the head before encrypting, the tail after decrypting.

Every step works on flat rows, `[rows, size]`. None holds a learned constant.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.errors import FileError, InputError
from hecompile.runtime.arrays import Arrays, Floats, Indices, Values
from hecompile.runtime.functions import BLOCK_FUNCTIONS, FUNCTIONS

Bounds = tuple[Floats, Floats]
"""The least and the greatest value of each element."""


@dataclass(frozen=True)
class ModelInput:
    name: str
    shape: tuple[int, ...]
    """The shape of one row: the model's, without its batch axis."""
    dtype: str
    tokens: tuple[int, int] | None = None
    """The least and the greatest id, where the model looks every element up in a table."""
    missing: bool = False
    """Whether NaN may stand for a missing value."""
    columns: tuple[str, ...] = ()
    """The folded name of each element, if the calibration rows had a header."""

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True, eq=False)
class Copy:
    """The circuit input `name` is the model's input `source`, as it is."""

    name: str
    source: str
    optional: tuple[int, ...] = ()
    """The columns that may be NaN. They are then sent as zero."""

    def encode(self, rows: Floats) -> Floats:
        if not self.optional:
            return rows
        absent = np.isnan(rows)
        if required := sorted(
            set(np.flatnonzero(absent.any(axis=0)).tolist()) - set(self.optional)
        ):
            raise InputError(
                f"input {self.source!r} is NaN in columns {required}, for which the model has no "
                "replacement; fill them in"
            )
        return np.where(absent, 0.0, rows)

    def bounds(self, low: Floats, high: Floats) -> Bounds:
        optional = np.isin(np.arange(len(low)), self.optional)
        return np.where(optional, np.minimum(low, 0), low), np.where(
            optional, np.maximum(high, 0), high
        )


@dataclass(frozen=True, eq=False)
class OneHot:
    """For each of the `columns` of `source`, a flag for each of `values`."""

    name: str
    source: str
    columns: Indices
    values: Floats
    strict: bool
    """Whether a row that holds any other value is refused."""
    cast: str = "float64"
    """The type in which the model compares."""

    def encode(self, rows: Floats) -> Floats:
        with np.errstate(invalid="ignore"):
            flags = rows[:, self.columns, None].astype(self.cast) == self.values
        unknown = np.argwhere(~flags.any(axis=2))
        if self.strict and len(unknown):
            found = rows[unknown[0, 0], self.columns[unknown[0, 1]]]
            raise InputError(
                f"input {self.source!r} holds {found:g}, which is none of the model's "
                f"{len(self.values)} ids from {self.values.min():g} to {self.values.max():g}; "
                "map unknown tokens to a known id"
            )
        return _flat(flags)

    def bounds(self, low: Floats, high: Floats) -> Bounds:
        return _flags(len(self.columns) * len(self.values))


@dataclass(frozen=True, eq=False)
class Missing:
    """For each of the `columns` of `source`, whether it is NaN."""

    name: str
    source: str
    columns: Indices

    def encode(self, rows: Floats) -> Floats:
        return _flat(np.isnan(rows[:, self.columns]))

    def bounds(self, low: Floats, high: Floats) -> Bounds:
        return _flags(len(self.columns))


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
        return _flat(flags)

    def bounds(self, low: Floats, high: Floats) -> Bounds:
        return _flags(len(self.columns) * self.digits * self.base)


def _flat(flags: NDArray[Any]) -> Floats:
    return flags.reshape(len(flags), prod(flags.shape[1:])).astype(np.float64)


def _flags(count: int) -> Bounds:
    return np.zeros(count), np.ones(count)


HeadStep = Copy | OneHot | Missing | Compare


@dataclass(frozen=True, eq=False)
class Select:
    """The elements `indices` of `sources` and then `literals`, laid side by side."""

    name: str
    sources: tuple[str, ...]
    literals: Floats
    indices: Indices

    def apply(self, *sources: Floats) -> Floats:
        literals = np.broadcast_to(self.literals, (len(sources[0]), len(self.literals)))
        return np.asarray(np.concatenate([*sources, literals], axis=1)[:, self.indices])


@dataclass(frozen=True, eq=False)
class Apply:
    """An elementwise function. `literals` has a number for each operand that is no source."""

    name: str
    sources: tuple[str, ...]
    function: str
    literals: tuple[float | None, ...]

    def apply(self, *sources: Floats) -> Floats:
        remaining = iter(sources)
        operands = (next(remaining) if number is None else number for number in self.literals)
        return np.asarray(FUNCTIONS[self.function](*operands), np.float64)


@dataclass(frozen=True, eq=False)
class Blockwise:
    """A function of each run of `width` elements: softmax, argmax, a sum."""

    name: str
    sources: tuple[str]
    function: str
    width: int

    def apply(self, *sources: Floats) -> Floats:
        rows, size = sources[0].shape
        result = BLOCK_FUNCTIONS[self.function](sources[0].reshape(rows, size // self.width, -1))
        return np.asarray(result, np.float64).reshape(rows, -1)


@dataclass(frozen=True, eq=False)
class Lookup:
    """Replace each of `keys` by its label in `labels`, and anything else by `default`."""

    name: str
    sources: tuple[str]
    keys: Floats  # ascending
    labels: Floats
    default: float

    def apply(self, *sources: Floats) -> Floats:
        at = np.minimum(np.searchsorted(self.keys, sources[0]), len(self.keys) - 1)
        return np.where(self.keys[at] == sources[0], self.labels[at], self.default)


TailStep = Select | Apply | Blockwise | Lookup


@dataclass(frozen=True)
class ModelOutput:
    name: str
    source: str
    """A circuit output or a tail step."""
    shape: tuple[int, ...]
    dtype: str
    """A numpy dtype; `object` for text, whose values index `Interface.texts`."""
    columns: tuple[str, ...] = ()
    """The class behind each column, where the model returns a map from class to score."""


@dataclass(frozen=True)
class Interface:
    """How the model's inputs become the circuit's, and the circuit's outputs the model's."""

    inputs: tuple[ModelInput, ...]
    head: tuple[HeadStep, ...]
    """One step for each circuit input. A model input may have several, or none."""
    tail: tuple[TailStep, ...]
    outputs: tuple[ModelOutput, ...]
    texts: tuple[str, ...] = ()

    def encode(self, rows: Arrays) -> Values:
        """The circuit inputs that derive from the given model inputs, which may be only some."""
        flat = {
            spec.name: np.asarray(rows[spec.name], np.float64).reshape(-1, spec.size)
            for spec in self.inputs
            if spec.name in rows
        }
        return {s.name: s.encode(flat[s.source]) for s in self.head if s.source in flat}

    def bounds(self, ranges: Mapping[str, Bounds]) -> dict[str, Bounds]:
        """The bounds of the circuit's inputs, given the flat bounds of the model's."""
        return {step.name: step.bounds(*ranges[step.source]) for step in self.head}

    def finish(self, outputs: Values) -> dict[str, NDArray[Any]]:
        """The model's outputs, each `[rows, *shape]`.

        A row with a NaN has diverged. It is NaN in every output, so whole-number outputs then
        come as floats; in an output of text it is empty.
        """
        diverged = np.any([np.isnan(value).any(axis=1) for value in outputs.values()], axis=0)
        if not len(diverged):
            return {spec.name: np.empty((0, *spec.shape), spec.dtype) for spec in self.outputs}
        values = dict(outputs)
        try:
            with np.errstate(all="ignore"):
                for step in self.tail:
                    values[step.name] = step.apply(*(values[name] for name in step.sources))
                return {o.name: self._typed(o, values[o.source], diverged) for o in self.outputs}
        except (LookupError, StopIteration, TypeError, ValueError) as error:
            raise FileError(
                f"the client's steps do not fit the circuit ({error!r}); compile the model again"
            ) from error

    def _typed(self, spec: ModelOutput, flat: Floats, diverged: NDArray[Any]) -> NDArray[Any]:
        value: Floats = np.where(diverged[:, None], np.nan, flat).reshape(len(flat), *spec.shape)
        kind = np.dtype(spec.dtype).kind
        if kind == "O":
            codes = np.nan_to_num(value, nan=-1).astype(np.int64)
            return np.asarray(np.array([*self.texts, ""], object)[codes])
        if kind == "f":
            return value.astype(spec.dtype)
        return np.rint(value) if diverged.any() else np.rint(value).astype(spec.dtype)
