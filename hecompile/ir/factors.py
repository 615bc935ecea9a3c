"""The three kinds of linear map. Each acts on flat rows, `[rows, input_size]`."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from scipy import sparse

from hecompile.common.arrays import Floats, Indices

Matrix = Any
"""A `scipy.sparse.csr_array` of float64, `[output_size, input_size]`."""

_PATCH_ELEMENTS = 1 << 18


@dataclass(frozen=True, eq=False)
class Dense:
    """`weight[outputs, inputs]`, applied to each of `repeat` consecutive blocks of a row."""

    weight: Floats
    repeat: int = 1

    @property
    def input_size(self) -> int:
        return int(self.repeat * self.weight.shape[1])

    @property
    def output_size(self) -> int:
        return int(self.repeat * self.weight.shape[0])

    def apply(self, rows: Floats) -> Floats:
        blocks = rows.reshape(-1, self.weight.shape[1])
        return (blocks @ self.weight.T).reshape(len(rows), self.output_size)

    def matrix(self) -> Matrix:
        block = sparse.csr_array(self.weight)
        return sparse.csr_array(sparse.block_diag([block] * self.repeat, format="csr"))


@dataclass(frozen=True, eq=False)
class Convolution:
    """ONNX's Conv on one `[channels, *spatial]` tensor, with zero padding."""

    weight: Floats  # [output channels, input channels / groups, *kernel]
    input_shape: tuple[int, ...]
    strides: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]  # (before, after) for each spatial axis
    dilations: tuple[int, ...]
    groups: int = 1

    @cached_property
    def output_shape(self) -> tuple[int, ...]:
        sizes = zip(self.input_shape[1:], self.weight.shape[2:], self.pads, strict=True)
        spatial = (
            (size + sum(pad) - dilation * (kernel - 1) - 1) // stride + 1
            for (size, kernel, pad), stride, dilation in zip(
                sizes, self.strides, self.dilations, strict=True
            )
        )
        return (len(self.weight), *spatial)

    @property
    def input_size(self) -> int:
        return prod(self.input_shape)

    @property
    def output_size(self) -> int:
        return prod(self.output_shape)

    @cached_property
    def windows(self) -> Indices:
        """The input element that each `[group, tap, output pixel]` reads, or -1 in the padding."""
        rank = len(self.strides)
        elements = np.arange(self.input_size).reshape(self.input_shape)
        padded = np.pad(elements, ((0, 0), *self.pads), constant_values=-1)
        taps = np.indices(self.weight.shape[2:]).reshape(rank, -1, 1)
        pixels = np.indices(self.output_shape[1:]).reshape(rank, 1, -1)
        at = (taps[i] * self.dilations[i] + pixels[i] * self.strides[i] for i in range(rank))
        return padded[(slice(None), *at)].reshape(self.groups, -1, pixels.shape[-1])

    def patches(self, rows: Floats) -> Floats:
        """`[rows, group, tap, output pixel]`: what each filter is multiplied by."""
        padded = np.concatenate([rows, np.zeros((len(rows), 1), rows.dtype)], axis=1)
        return np.take(padded, self.windows, axis=1)

    def apply(self, rows: Floats) -> Floats:
        filters = self.weight.reshape(self.groups, len(self.weight) // self.groups, -1)
        result = np.empty((len(rows), self.output_size))
        step = max(1, _PATCH_ELEMENTS // self.windows.size)
        for start in range(0, len(rows), step):
            products = filters @ self.patches(rows[start : start + step])
            result[start : start + step] = products.reshape(len(products), -1)
        return result

    def matrix(self) -> Matrix:
        filters = self.weight.reshape(self.groups, len(self.weight) // self.groups, 1, -1)
        windows = self.windows.astype(np.int32).transpose(0, 2, 1)[:, None]
        columns, values = np.broadcast_arrays(windows, filters)
        kept = (columns >= 0) & (values != 0)
        starts = np.concatenate([[0], np.cumsum(kept.sum(axis=-1))]).astype(np.int32)
        shape = (self.output_size, self.input_size)
        return sparse.csr_array((values[kept], columns[kept], starts), shape=shape)


@dataclass(frozen=True, eq=False)
class Gather:
    """Each output is a weighted sum of a few inputs: data movement, scaling and reductions."""

    weight: Matrix

    @classmethod
    def select(cls, indices: Indices, input_size: int) -> "Gather":
        """Output `i` is input `indices[i]`, or zero where that is negative."""
        flat = np.ravel(indices)
        rows = np.flatnonzero(flat >= 0)
        entries = (np.ones(len(rows)), (rows, flat[rows]))
        return cls(sparse.csr_array(entries, shape=(len(flat), input_size)))

    @classmethod
    def scale(cls, factors: Floats) -> "Gather":
        return cls(sparse.diags_array(np.ravel(factors).astype(np.float64), format="csr"))

    @property
    def input_size(self) -> int:
        return int(self.weight.shape[1])

    @property
    def output_size(self) -> int:
        return int(self.weight.shape[0])

    def apply(self, rows: Floats) -> Floats:
        return np.ascontiguousarray((self.weight @ rows.T).T)

    def matrix(self) -> Matrix:
        return self.weight


Factor = Dense | Convolution | Gather
