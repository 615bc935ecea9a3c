"""Vectors that are affine in other vectors: a sparse matrix on each source, plus a bias."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import numpy as np
from scipy import sparse

from hecompile.common.arrays import Floats, Indices
from hecompile.ir.factors import Matrix
from hecompile.ir.graph import Linear

Source = TypeVar("Source", bound=Hashable)


@dataclass(frozen=True, eq=False)
class AffineForm(Generic[Source]):
    """`sum(matrices[source] @ source) + bias`. Whoever makes the form says what a source is."""

    matrices: Mapping[Source, Matrix]
    bias: Floats

    @classmethod
    def of(cls, source: Source, size: int) -> Self:
        return cls({source: sparse.eye_array(size, format="csr")}, np.zeros(size))

    @classmethod
    def stacked(cls, forms: Sequence[Self]) -> Self:
        ends = np.cumsum([form.size for form in forms])
        placed = [
            form.mapped(sparse.eye_array(ends[-1], form.size, k=form.size - end, format="csr"))
            for form, end in zip(forms, ends, strict=True)
        ]
        return sum(placed[1:], placed[0])

    @property
    def size(self) -> int:
        return len(self.bias)

    def mapped(self, matrix: Matrix) -> Self:
        matrices = {source: sparse.csr_array(matrix @ m) for source, m in self.matrices.items()}
        return type(self)(matrices, matrix @ self.bias)

    def through(self, node: Linear) -> Self:
        """The value of `node`, if this form is the value of its source."""
        form = self
        for factor in node.factors:
            form = form.mapped(factor.matrix())
        return form + node.bias

    def scattered(self, places: Indices, size: int) -> Self:
        """A vector of `size` zeros, with this one's elements added at `places`."""
        entries = np.ones(self.size), (places, np.arange(self.size))
        return self.mapped(sparse.csr_array(entries, (size, self.size)))

    def __getitem__(self, elements: Indices) -> Self:
        matrices = {source: matrix[elements] for source, matrix in self.matrices.items()}
        return type(self)(matrices, self.bias[elements])

    def __mul__(self, factor: Floats | float) -> Self:
        return self.mapped(sparse.diags_array(np.full(self.size, factor, float), format="csr"))

    def __add__(self, other: Self | Floats | float) -> Self:
        if not isinstance(other, AffineForm):
            return type(self)(self.matrices, self.bias + other)
        matrices = dict(self.matrices)
        for source, matrix in other.matrices.items():
            matrices[source] = matrices[source] + matrix if source in matrices else matrix
        return type(self)(matrices, self.bias + other.bias)

    def __sub__(self, other: Self | Floats | float) -> Self:
        return self + other * -1
