"""A hybrid circuit: the plan that both parties know, and the constants that the server keeps.

Registers are numbered: the inputs first, and then one for each step. Each holds `[rows, size]`
whole numbers, shared modulo `2**bits`. A step that is not linear reads its source as signed numbers
of `source_bits`, which the compiler has proven wide enough.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Floats, Indices

Constants = tuple[NDArray[Any], ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Step:
    size: int
    bits: int = 0


@dataclass(frozen=True, eq=False)
class _Unary(_Step):
    source: int

    @property
    def sources(self) -> tuple[int, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False)
class Term:
    """A sparse matrix on a register, by rows. Every row has an entry, if only a zero."""

    source: int
    starts: Indices
    columns: Indices
    weights: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Wire(_Step):
    """A public sum of registers plus the server's bias, over `2**shift`. It sends nothing."""

    terms: tuple[Term, ...]
    shift: int

    @property
    def sources(self) -> tuple[int, ...]:
        return tuple(term.source for term in self.terms)


@dataclass(frozen=True, eq=False)
class Product(_Unary):
    """The server's matrices `[groups, outputs, inputs]` times the source, under encryption."""

    groups: int
    inputs: int
    outputs: int
    weight_bits: int
    taps: Indices
    """For a convolution, the place in a channel that each `[tap, pixel]` reads, or -1 in the
    padding. If it is empty, the matrix applies to each run of `inputs` elements."""

    @property
    def positions(self) -> int:
        """How often each matrix is applied to one row."""
        return self.size // (self.groups * self.outputs)

    def patches(self, x: NDArray[Any]) -> NDArray[Any]:
        """`[groups, rows * positions, inputs]`: what the matrices multiply."""
        if not self.taps.size:
            return x.reshape(1, -1, self.inputs)
        planes = x.reshape(len(x), self.groups, self.inputs // len(self.taps), -1)
        padded = np.concatenate([planes, np.zeros_like(planes[..., :1])], axis=-1)
        taken = padded.take(self.taps, axis=-1).transpose(1, 0, 4, 2, 3)
        return np.reshape(taken, (self.groups, -1, self.inputs))

    def as_rows(self, products: NDArray[Any]) -> NDArray[Any]:
        """`[rows, size]`, from `[groups, rows * positions, outputs]`."""
        if self.taps.size:
            split = products.reshape(self.groups, -1, self.positions, self.outputs)
            products = split.transpose(1, 0, 3, 2)
        return products.reshape(-1, self.size)


@dataclass(frozen=True, eq=False)
class Scale(_Unary):
    """Each element times a weight of the server's, which has `weight_bits` with its sign."""

    weight_bits: int


@dataclass(frozen=True, eq=False)
class Widen(_Unary):
    """The same numbers, shared modulo more bits. They leave one of `source_bits` spare."""

    source_bits: int


@dataclass(frozen=True, eq=False)
class Relu(_Unary):
    """`max(x, 0)`, where an `x` within `2**slack_bits` of 0 may give either `x` or 0."""

    source_bits: int
    slack_bits: int


@dataclass(frozen=True, eq=False)
class IsNegative(_Unary):
    """1 where the source is below 0, and else 0."""

    source_bits: int


@dataclass(frozen=True, eq=False)
class Table(_Unary):
    """A function of numbers from 0 to below `2**source_bits`, from one of the server's tables.

    Its constants are `[tables, 2**source_bits, columns]` and each element's table. With
    `fine_bits`, the columns are the start and the slope of a line that is good for so many bits.
    """

    source_bits: int
    fine_bits: int

    @property
    def columns(self) -> int:
        return 2 if self.fine_bits else 1


@dataclass(frozen=True, eq=False)
class Multiply(_Step):
    """The elementwise product of two registers. `left` leaves one of `left_bits` spare."""

    left: int
    right: int
    left_bits: int
    right_bits: int

    @property
    def sources(self) -> tuple[int, ...]:
        return (self.left, self.right)


Nonlinear = Widen | Relu | IsNegative | Table | Multiply
Step = Wire | Product | Scale | Nonlinear


def source_widths(step: Nonlinear) -> tuple[int, ...]:
    """The bits that hold the whole of each source."""
    return (step.left_bits, step.right_bits) if isinstance(step, Multiply) else (step.source_bits,)


@dataclass(frozen=True, eq=False)
class InputPort:
    """An input becomes `(x - offset) / unit`, rounded. A row beyond `limit` is flagged."""

    name: str
    offset: Floats
    unit: Floats
    limit: Floats

    def encode(self, rows: Floats) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The whole numbers, and whether each row's fit."""
        with np.errstate(over="ignore", invalid="ignore"):
            whole = np.rint((rows - self.offset) / self.unit)
        fits = np.abs(whole) <= self.limit
        return np.where(fits, whole, 0).astype(np.int64), np.asarray(fits.all(axis=1))


@dataclass(frozen=True, eq=False)
class OutputPort:
    """The low `bits` of a register, which the client learns, in multiples of `unit`."""

    name: str
    source: int
    bits: int
    unit: Floats
    classes: int
    """If not 0, each number is the place, from the end, of the best of so many hidden scores."""

    def decode(self, whole: NDArray[np.int64]) -> Floats:
        """The values; or for hidden scores, 1 in place of the best and 0 for the others."""
        if not self.classes:
            return np.asarray(whole * self.unit)
        places = whole[..., None] & (1 << self.bits) - 1
        return np.asarray(places == np.arange(self.classes)[::-1], float).reshape(len(whole), -1)


IN_RANGE = ""
"""The name of the output that is 1 if a row passed every check of range. If not, all are 0."""


@dataclass(frozen=True, eq=False)
class Plan:
    """What both parties know: shapes, wiring and widths."""

    inputs: tuple[InputPort, ...]
    steps: tuple[Step, ...]
    outputs: tuple[OutputPort, ...]
    rows_per_chunk: int
    revealed: tuple[Constants, ...] = ()
    """If the client is to compute all but the linear steps in the clear, what each step needs."""

    def last_uses(self) -> dict[int, int]:
        """For each register that is no output, the last register to be computed from it."""
        first = len(self.inputs)
        uses = {s: at for at, step in enumerate(self.steps, first) for s in step.sources}
        outputs = {port.source for port in self.outputs}
        return {source: at for source, at in uses.items() if source not in outputs}


@dataclass(frozen=True, eq=False)
class Circuit:
    """What the server knows."""

    plan: Plan
    constants: tuple[Constants, ...]
    """For each step."""
