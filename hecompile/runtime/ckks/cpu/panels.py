"""Exact products of a small-integer matrix with a stack of ciphertexts.

Sums stay below 2**53, so plain fused multiply-adds are exact. The matrix is cut into panels of
six rows and the columns that they use, which serves dense layers and convolutions alike.
"""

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
_SWEEP_COLUMNS = 3072  # and the weights of one sweep in the second


class Panels(NamedTuple):
    sweeps: Indices  # where each run of panels starts
    starts: Indices  # where each panel's columns start
    rows: Indices  # [panels, PANEL_ROWS]; a short panel repeats its last row
    fresh: NDArray[np.bool_]  # whether a panel is the first to write its rows
    columns: Indices
    weights: Floats  # [columns, PANEL_ROWS]


def cut_into_panels(matrix: IntegerMatrix, prime: int) -> Panels:
    """Cut so that no panel's sums, on top of a residue, reach 2**52 modulo `prime` or less."""
    counts = np.diff(matrix.starts)
    ends = np.append(matrix.columns, 0)
    order = np.lexsort((ends[matrix.starts[1:] - 1], ends[matrix.starts[:-1]], counts > 0))
    room = 2.0**53 / prime - 1
    pieces = []
    for first in range(0, len(order), PANEL_ROWS):
        rows = order[np.minimum(np.arange(first, first + PANEL_ROWS), len(order) - 1)]
        spans = [slice(matrix.starts[r], matrix.starts[r + 1]) for r in rows]
        columns = np.unique(np.concatenate([matrix.columns[span] for span in spans]))
        weights = np.zeros((len(columns), PANEL_ROWS))
        for lane, span in enumerate(spans):
            weights[np.searchsorted(columns, matrix.columns[span]), lane] = matrix.weights[span]
        start = turn = 0
        while start < len(columns) or not turn:
            totals = np.abs(weights[start : start + _PANEL_COLUMNS]).cumsum(axis=0).max(axis=1)
            stop = start + int(np.searchsorted(totals, room, side="right"))
            if stop == start < len(columns):
                raise ValueError("a weight is too large for an exact product")
            pieces.append((first // 192, turn, rows, columns[start:stop], weights[start:stop]))
            start, turn = stop, turn + 1
    pieces.sort(key=lambda piece: piece[:2])
    _, turns, row_lists, column_lists, weight_lists = zip(*pieces, strict=True)
    starts = np.cumsum([0, *map(len, column_lists)])
    changes = np.diff(starts[:-1] // _SWEEP_COLUMNS, prepend=-1) | np.diff(turns, prepend=-1)
    return Panels(
        np.append(np.flatnonzero(changes), len(pieces)),
        starts,
        np.array(row_lists),
        np.array(turns) == 0,
        np.concatenate(column_lists).astype(np.int64),
        np.concatenate(weight_lists),
    )


@inlined
def _panel(out: int, x: int, strides: Any, panels: Any, panel: int, p: float) -> None:
    """One vector of six output rows."""
    _, starts, rows, fresh, columns, weights = panels
    out_stride, x_stride = strides
    s0 = s1 = s2 = s3 = s4 = s5 = splat(0.0)
    t0, t1 = out + rows[panel, 0] * out_stride, out + rows[panel, 1] * out_stride
    t2, t3 = out + rows[panel, 2] * out_stride, out + rows[panel, 3] * out_stride
    t4, t5 = out + rows[panel, 4] * out_stride, out + rows[panel, 5] * out_stride
    if not fresh[panel]:
        s0, s1, s2, s3, s4, s5 = load(t0), load(t1), load(t2), load(t3), load(t4), load(t5)
    index, last = starts[panel], starts[panel + 1]
    w = row(weights, (index,))
    while index < last:
        at = x + columns[types.uint64(index)] * x_stride
        prefetch(at + VECTOR_BYTES)
        value = load(at)
        s0, s1 = fma(value, load_one(w), s0), fma(value, load_one(w + 8), s1)
        s2, s3 = fma(value, load_one(w + 16), s2), fma(value, load_one(w + 24), s3)
        s4, s5 = fma(value, load_one(w + 32), s4), fma(value, load_one(w + 40), s5)
        index, w = index + 1, w + 8 * PANEL_ROWS
    inverse = 1.0 / p
    store(t0, reduce(s0, p, inverse))
    store(t1, reduce(s1, p, inverse))
    store(t2, reduce(s2, p, inverse))
    store(t3, reduce(s3, p, inverse))
    store(t4, reduce(s4, p, inverse))
    store(t5, reduce(s5, p, inverse))


_INDICES = types.int64[::1]


@kernel(
    *(array(4), array(4), array(1), _INDICES, _INDICES, types.int64[:, ::1]),
    *(types.boolean[::1], _INDICES, types.float64[:, ::1]),
)
def product(
    board: Any,
    seen: int,
    out: Any,
    x: Any,
    primes: Any,
    sweeps: Any,
    starts: Any,
    rows: Any,
    fresh: Any,
    columns: Any,
    weights: Any,
) -> None:
    _, parts, limbs, n = out.shape
    panels, strides = (
        (sweeps, starts, rows, fresh, columns, weights),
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
                for k in range(0, 8 * n, VECTOR_BYTES):
                    for panel in range(sweeps[sweep], sweeps[sweep + 1]):
                        _panel(target + k, source + k, strides, panels, panel, primes[limb])
