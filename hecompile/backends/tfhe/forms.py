"""Values as affine forms of ciphertexts. Linear maps cost nothing until a lookup reads them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from hecompile.common.arrays import Bounds, Floats, Indices
from hecompile.ir.factors import Matrix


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


@dataclass(frozen=True, eq=False)
class Form:
    terms: Mapping[Wire, Matrix]
    bias: Floats

    @classmethod
    def of(cls, wire: Wire) -> "Form":
        size = len(wire.span)
        return cls({wire: sparse.eye_array(size, format="csr")}, np.zeros(size))

    @classmethod
    def stacked(cls, forms: Sequence["Form"]) -> "Form":
        ends = np.cumsum([form.size for form in forms])
        placed = [
            form.mapped(sparse.eye_array(ends[-1], form.size, k=form.size - end, format="csr"))
            for form, end in zip(forms, ends, strict=True)
        ]
        return sum(placed[1:], placed[0])

    @property
    def size(self) -> int:
        return len(self.bias)

    @property
    def depth(self) -> int:
        return max(wire.depth for wire in self.terms)

    @cached_property
    def samples(self) -> Floats:
        """`[rows, size]`."""
        total = self.bias[:, None]
        for wire, matrix in self.terms.items():
            is_dense = 8 * matrix.nnz > np.prod(matrix.shape)
            total = total + (matrix.toarray() if is_dense else matrix) @ wire.samples
        return total.T

    def bounds(self) -> Bounds:
        """Bounds that hold for every row that raises no alarm."""
        centre, radius = self.bias, np.zeros(self.size)
        for wire, matrix in self.terms.items():
            centre = centre + matrix @ wire.span / 2
            radius = radius + abs(matrix) @ wire.span / 2
        return centre - radius, centre + radius

    def mapped(self, matrix: Matrix) -> "Form":
        terms = {wire: sparse.csr_array(matrix @ old) for wire, old in self.terms.items()}
        return Form(terms, matrix @ self.bias)

    def __getitem__(self, elements: Indices) -> "Form":
        return Form({wire: m[elements] for wire, m in self.terms.items()}, self.bias[elements])

    def __mul__(self, factor: Floats | float) -> "Form":
        return self.mapped(sparse.diags_array(np.full(self.size, factor, float), format="csr"))

    def __add__(self, other: "Form | Floats | float") -> "Form":
        if not isinstance(other, Form):
            return Form(self.terms, self.bias + other)
        terms = dict(self.terms)
        for wire, matrix in other.terms.items():
            terms[wire] = terms[wire] + matrix if wire in terms else matrix
        return Form(terms, self.bias + other.bias)

    def __sub__(self, other: "Form | Floats | float") -> "Form":
        return self + other * -1
