"""Exact products of a small-integer matrix with a stack of ciphertexts.

Sums stay below 2**53, so plain fused multiply-adds are exact. The matrix is cut into panels of
six rows and the columns that they use, which serves dense layers and convolutions alike.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from hecompile.runtime.arrays import Floats, Indices
from hecompile.runtime.ckks.circuit import IntegerMatrix
from hecompile.runtime.ckks.cpu.simd import (
    VECTOR_BYTES,
    load,
    load_one,
    prefetch,
    row,
    splat,
    store,
)
from hecompile.runtime.ckks.cpu.team import array, inlined, kernel, next_job
from hecompile.runtime.ckks.modular import fma, reduce

PANEL_ROWS = 6
_PANEL_COLUMNS = 128  # with one vector of each, they stay in the first cache
_SWEEP_ROWS = 192  # and the weights of one sweep in the second


class Panels(NamedTuple):
    sweeps: Indices  # where each run of panels starts
    starts: Indices  # where each panel's columns start
    rows: Indices  # [panels, PANEL_ROWS]; a short panel repeats its last row
    fresh: NDArray[np.bool_]  # whether a panel is the first to write its rows
    columns: Indices
    weights: Floats  # [columns, PANEL_ROWS]
    sums: Floats  # [panels, k]: the most that a row weighs in any of 2**k equal parts


def _groups(first_columns: list[int]) -> Iterator[tuple[int, int]]:
    """A panel ends early rather than take one row that reads other columns than the rest."""
    first = 0
    while first < len(first_columns):
        last = min(first + PANEL_ROWS, len(first_columns))
        if last - first == PANEL_ROWS:
            last -= first_columns[first] == first_columns[last - 2] != first_columns[last - 1]
        yield first, last
        first = last


def _window_sums(weights: Floats) -> list[float]:
    sizes = np.zeros((_PANEL_COLUMNS, PANEL_ROWS))
    sizes[: len(weights)] = np.abs(weights)
    sums = [sizes.max()]
    while len(sizes) > 1:
        sizes = sizes[::2] + sizes[1::2]
        sums.append(sizes.max())
    return sums[::-1]


def cut_into_panels(matrix: IntegerMatrix) -> Panels:
    ends = np.append(matrix.columns, 0)
    is_filled = np.diff(matrix.starts) > 0
    order = np.lexsort((ends[matrix.starts[1:] - 1], ends[matrix.starts[:-1]], is_filled))
    pieces = []
    for first, last in _groups(ends[matrix.starts[order]].tolist()):
        rows = order[np.minimum(np.arange(first, first + PANEL_ROWS), last - 1)]
        spans = [slice(matrix.starts[r], matrix.starts[r + 1]) for r in rows]
        columns = np.unique(np.concatenate([matrix.columns[span] for span in spans]))
        weights = np.zeros((len(columns), PANEL_ROWS))
        for lane, span in enumerate(spans):
            weights[np.searchsorted(columns, matrix.columns[span]), lane] = matrix.weights[span]
        for start in range(0, max(len(columns), 1), _PANEL_COLUMNS):
            some = slice(start, start + _PANEL_COLUMNS)
            pieces.append((first // _SWEEP_ROWS, start, rows, columns[some], weights[some]))
    pieces.sort(key=lambda piece: piece[:2])
    bands, offsets, row_lists, column_lists, weight_lists = zip(*pieces, strict=True)
    changes = np.diff(bands, prepend=-1) | np.diff(offsets, prepend=-1)
    return Panels(
        np.append(np.flatnonzero(changes), len(pieces)),
        np.cumsum([0, *map(len, column_lists)]),
        np.array(row_lists),
        np.array(offsets) == 0,
        np.concatenate(column_lists).astype(np.int64),
        np.concatenate(weight_lists),
        np.array([_window_sums(weights) for weights in weight_lists]),
    )


@inlined
def _splat_at(numbers: int, index: int) -> Any:
    return splat(load_one(numbers + 8 * index))


@inlined
def _panel(out: int, x: int, bias: int, strides: Any, panels: Any, panel: int, p: float) -> None:
    """One vector of six output rows. `bias` is the address of a number for each row, or 0."""
    _, starts, rows, fresh, columns, weights, sums = panels
    out_stride, x_stride = strides
    s0 = s1 = s2 = s3 = s4 = s5 = splat(0.0)
    t0, t1 = out + rows[panel, 0] * out_stride, out + rows[panel, 1] * out_stride
    t2, t3 = out + rows[panel, 2] * out_stride, out + rows[panel, 3] * out_stride
    t4, t5 = out + rows[panel, 4] * out_stride, out + rows[panel, 5] * out_stride
    if not fresh[panel]:
        s0, s1, s2, s3, s4, s5 = load(t0), load(t1), load(t2), load(t3), load(t4), load(t5)
    elif bias:
        s0, s1 = _splat_at(bias, rows[panel, 0]), _splat_at(bias, rows[panel, 1])
        s2, s3 = _splat_at(bias, rows[panel, 2]), _splat_at(bias, rows[panel, 3])
        s4, s5 = _splat_at(bias, rows[panel, 4]), _splat_at(bias, rows[panel, 5])
    # Reduce as seldom as this prime allows.
    inverse, halvings = 1.0 / p, 0
    while (sums[panel, halvings] + 1) * p > 2.0**53:
        halvings += 1
    index, last = starts[panel], starts[panel + 1]
    w = row(weights, (index,))
    while index < last:
        stop = min(index + (_PANEL_COLUMNS >> halvings), last)
        while index < stop:
            at = x + columns[types.uint64(index)] * x_stride
            prefetch(at + VECTOR_BYTES)
            value = load(at)
            s0, s1 = fma(value, load_one(w), s0), fma(value, load_one(w + 8), s1)
            s2, s3 = fma(value, load_one(w + 16), s2), fma(value, load_one(w + 24), s3)
            s4, s5 = fma(value, load_one(w + 32), s4), fma(value, load_one(w + 40), s5)
            index, w = index + 1, w + 8 * PANEL_ROWS
        s0, s1, s2 = reduce(s0, p, inverse), reduce(s1, p, inverse), reduce(s2, p, inverse)
        s3, s4, s5 = reduce(s3, p, inverse), reduce(s4, p, inverse), reduce(s5, p, inverse)
    store(t0, s0)
    store(t1, s1)
    store(t2, s2)
    store(t3, s3)
    store(t4, s4)
    store(t5, s5)


_INDICES = types.int64[::1]


@kernel(
    *(array(4), array(4), array(2), array(1), _INDICES, _INDICES, types.int64[:, ::1]),
    *(types.boolean[::1], _INDICES, types.float64[:, ::1], types.float64[:, ::1]),
)
def product(
    board: Any,
    seen: int,
    out: Any,
    x: Any,
    biases: Any,
    primes: Any,
    sweeps: Any,
    starts: Any,
    rows: Any,
    fresh: Any,
    columns: Any,
    weights: Any,
    sums: Any,
) -> None:
    _, parts, limbs, n = out.shape
    panels, strides = (
        (sweeps, starts, rows, fresh, columns, weights, sums),
        (out.strides[0], x.strides[0]),
    )
    limb = -1
    while True:
        limb = next_job(board, seen, limbs, limb)
        if limb < 0:
            return
        for sweep in range(len(sweeps) - 1):
            for part in range(parts):
                target, source = row(out, (0, part, limb)), row(x, (0, part, limb))
                bias = row(biases, (limb,)) if len(biases) and part == 0 else 0
                for k in range(0, 8 * n, VECTOR_BYTES):
                    for panel in range(sweeps[sweep], sweeps[sweep + 1]):
                        _panel(target + k, source + k, bias, strides, panels, panel, primes[limb])
