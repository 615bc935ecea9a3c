"""Linear maps as sparse matrices, with the structure that layouts need."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hecompile.common.arrays import Floats, Indices
from hecompile.ir.factors import Convolution, Dense, Factor, Gather, Matrix

_EXACT_BITS = 12


@dataclass(frozen=True, eq=False)
class Map:
    """A linear map on flat rows."""

    matrix: Matrix
    anchors: Indices
    """The input that each output lies over. Outputs of one pixel share theirs."""
    taps: Indices | None = None
    """For a convolution of a circuit input, each offset from an anchor that it may read."""

    @classmethod
    def of(cls, weights: "Weights") -> "Map":
        if isinstance(weights, Map):
            return weights
        return cls(Gather.scale(weights).weight, np.arange(len(weights)))

    def scaled(self, rows: Floats | None = None, columns: NDArray[Any] | None = None) -> "Map":
        matrix = self.matrix
        data = matrix.data if columns is None else matrix.data * columns[matrix.indices]
        data = data if rows is None else data * np.repeat(rows, np.diff(matrix.indptr))
        arrays = (data, matrix.indices, matrix.indptr)
        return replace(self, matrix=sparse.csr_array(arrays, shape=matrix.shape))

    def _by_row(self, operation: np.ufunc, values: Floats) -> Floats:
        filled = np.diff(self.matrix.indptr) > 0
        result = np.zeros(len(filled))
        result[filled] = operation.reduceat(values, self.matrix.indptr[:-1][filled])
        return result

    def row_norms(self) -> Floats:
        return np.sqrt(self._by_row(np.add, self.matrix.data**2))

    @cached_property
    def grains(self) -> Floats | None:
        """If each row is small integers times a power of two, those powers; 0 for empty rows."""
        for data in (self.matrix.data[:256], self.matrix.data):
            mantissas, exponents = np.frexp(data)
            integers = np.ldexp(mantissas, _EXACT_BITS)
            if (integers != np.rint(integers)).any():
                return None
        lowest_bits = integers.astype(np.int32) & -integers.astype(np.int32)
        grains = self._by_row(np.minimum, np.ldexp(lowest_bits, exponents - _EXACT_BITS))
        largest = self._by_row(np.maximum, np.abs(self.matrix.data))
        return grains if (largest <= grains * 2**_EXACT_BITS).all() else None

    @cached_property
    def magnitudes(self) -> tuple[float, float]:
        """The mean and the largest size of an entry."""
        sizes = np.abs(self.matrix.data)
        return (float(sizes.mean()), float(sizes.max())) if sizes.any() else (1e-30, 1e-30)


Weights = Map | Floats
"""A linear map, or a vector of one factor for each element."""


def _anchors(factor: Factor) -> Indices:
    match factor:
        case Dense():
            outputs, inputs = factor.weight.shape
            return np.repeat(np.arange(factor.repeat) * inputs, outputs)
        case Convolution():
            (channels, *sizes), (filters, *spatial) = factor.input_shape, factor.output_shape
            first = np.arange(filters) // (filters // factor.groups) * (channels // factor.groups)
            axes = zip(spatial, factor.strides, sizes, strict=True)
            pixels = [np.minimum(np.arange(n) * stride, size - 1) for n, stride, size in axes]
            return np.ravel(np.ravel_multi_index(np.ix_(first, *pixels), factor.input_shape))
        case Gather():
            first = np.append(factor.weight.indices, 0)[factor.weight.indptr[:-1]]
            return np.asarray(first, np.int64)


def _product(matrices: Sequence[Matrix]) -> Matrix:
    result = matrices[-1]
    for matrix in reversed(matrices[:-1]):
        result = result @ matrix
    return sparse.csr_array(result)


def combine(factors: Sequence[Factor], with_taps: bool) -> Weights:
    """A chain of factors, multiplied out."""
    matrix = _product([factor.matrix() for factor in factors]).copy()
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    size = matrix.shape[0]
    if size == matrix.shape[1] and matrix.nnz == np.count_nonzero(matrix.diagonal()):
        return np.asarray(matrix.diagonal())
    anchors = np.arange(matrix.shape[1])
    for factor in factors:
        anchors = anchors[_anchors(factor)]
    kinds = {type(factor) for factor in factors}
    if not with_taps or Convolution not in kinds or Dense in kinds:
        return Map(matrix, anchors)
    # The client learns the taps, so they come from the shapes and not from the weights.
    shapes = [f if isinstance(f, Gather) else replace(f, weight=f.weight * 0 + 1) for f in factors]
    reach = _product([abs(factor.matrix()) for factor in shapes])
    return Map(
        matrix, anchors, np.unique(reach.indices - np.repeat(anchors, np.diff(reach.indptr)))
    )


def split(factors: Sequence[Factor], growth: float) -> list[list[Factor]]:
    """Cut a chain wherever multiplying it out would make it `growth` times the work."""
    pieces = [[factors[0]]]
    for factor in factors[1:]:
        before = _product([f.matrix() for f in pieces[-1]]) if growth < np.inf else None
        if before is not None:
            after = factor.matrix()
            sample = np.linspace(0, after.shape[0] - 1, min(after.shape[0], 257)).astype(int)
            fused = (after[sample] @ before).nnz * after.shape[0] / len(sample)
            if fused > growth * (before.nnz + after.nnz):
                pieces.append([])
        pieces[-1].append(factor)
    return pieces


def most_entries(factors: Sequence[Factor]) -> int:
    """A bound on the entries of a chain that is multiplied out, from its shapes alone."""
    reach = 1.0
    for factor in factors:
        if isinstance(factor, Gather):
            reach *= factor.weight.nnz / factor.output_size
        else:
            reach *= factor.weight[0].size
    return int(factors[-1].output_size * min(reach, factors[0].input_size))
