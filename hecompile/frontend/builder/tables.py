"""Lookups on values that the server computes, as elementwise functions that hold their table.

A lookup on a model's input is cheaper and exact through the client's flags; see `head`.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Floats, Indices
from hecompile.frontend.builder.limits import Unsupported
from hecompile.frontend.builder.pointwise import apply, compare
from hecompile.frontend.builder.tensor import Tensor, encrypted, is_whole


@dataclass(frozen=True, eq=False)
class Table:
    """A function that is `values[piece, column]`, on the pieces that `edges` cut the line into."""

    edges: Floats
    values: Floats

    def pieces(self, x: Floats) -> Indices:
        return np.searchsorted(self.edges, x, "right")

    def __call__(self, x: Floats, column: Floats) -> Floats:
        found = self.values[self.pieces(x), column.astype(np.int64)]
        return np.where(np.isnan(x), np.nan, found)


def take(table: NDArray[Any], indices: Tensor) -> Tensor:
    """`table[indices]`, for a table of numbers. Negative indices count from its end."""
    rows = _numbers(table).reshape(len(table), -1)
    edges = np.arange(1 - len(rows), len(rows)) - 0.5
    found = _looked_up(indices, Table(edges, np.concatenate([rows, rows])))
    return _typed(found.reshape((*indices.shape, *table.shape[1:])), table)


def mapped(x: Tensor, keys: NDArray[Any], labels: NDArray[Any], default: Any) -> Tensor:
    """The label of the key that each element equals, or else `default`."""
    order = np.argsort(keys)
    numbers = _numbers(keys)[order]
    spacing = np.spacing(np.abs(numbers).astype(np.float32)).astype(np.float64)
    margin = 0.5 if is_whole(x) and is_whole(keys) else spacing / 4
    values = np.full(2 * len(keys) + 1, float(default))
    values[1::2] = _numbers(labels)[order]
    table = Table(np.c_[numbers - margin, numbers + margin].ravel(), values[:, None])
    result = _typed(_looked_up(x, table)[..., 0], labels)
    return replace(result, whole=result.whole and is_whole(float(default)))


def flags(x: Tensor, values: NDArray[Any]) -> Tensor:
    """`x[..., None] == values`, as floats."""
    return replace(encrypted(compare("Equal", x[..., None], values)).astype(np.float32), whole=True)


def _looked_up(x: Tensor, table: Table) -> Tensor:
    if x.expression is None and x.builder.tail.holds_ranking(x.revealed()):
        raise Unsupported(
            "looks up the nearest training rows, which are too many for the server to rank, and "
            "which the client must not see"
        )
    columns = np.arange(table.values.shape[1], dtype=np.float64)
    if len(columns) == 1:
        return encrypted(apply("Lookup", x, 0.0, function=table))[..., None]
    return encrypted(apply("Lookup", x[..., None], columns, function=table))


def _typed(found: Tensor, values: NDArray[Any]) -> Tensor:
    return replace(found, dtype=values.dtype, whole=is_whole(values))


def _numbers(values: NDArray[Any]) -> Floats:
    if values.dtype.kind in "OU":
        raise Unsupported("looks up text, which only the client can do, at either end of a model")
    return values.astype(np.float64)
