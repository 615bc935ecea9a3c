"""Real values as affine forms of ciphertexts. A linear map is free until a lookup reads it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from hecompile.common.arrays import Bounds, Floats
from hecompile.ir.affine import AffineForm


@dataclass(eq=False)
class Wire:
    """A vector of ciphertexts, whose real values lie from 0 to `span` unless an alarm is raised."""

    span: Floats
    samples: Floats  # [size, rows], as sparse products want them
    depth: int
    unit: Floats
    """The cells of a lookup that a value of 1 takes up. Weights are whole multiples of it.

    It is NaN until something reads the element. Later readers may divide it further.
    """
    coarsest: Floats | None = None
    """The largest unit allowed. None where the unit is fixed."""

    @cached_property
    def mean(self) -> Floats:
        return np.asarray(self.samples.mean(axis=1))


class WireForm(AffineForm[Wire]):
    """An affine form of wires, which knows its values on the sample rows and its bounds."""

    @classmethod
    def reading(cls, wire: Wire) -> Self:
        return cls.of(wire, len(wire.span))

    @property
    def depth(self) -> int:
        """The longest chain of lookups behind the form."""
        return max(wire.depth for wire in self.matrices)

    @cached_property
    def samples(self) -> Floats:
        """`[rows, size]`."""
        total = self.bias[:, None]
        for wire, matrix in self.matrices.items():
            is_dense = 8 * matrix.nnz > np.prod(matrix.shape)
            total = total + (matrix.toarray() if is_dense else matrix) @ wire.samples
        return total.T

    def bounds(self) -> Bounds:
        """Bounds that hold for every row that raises no alarm."""
        centre, radius = self.bias, np.zeros(self.size)
        for wire, matrix in self.matrices.items():
            centre = centre + matrix @ wire.span / 2
            radius = radius + abs(matrix) @ wire.span / 2
        return centre - radius, centre + radius
