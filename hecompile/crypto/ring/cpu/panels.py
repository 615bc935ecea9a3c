"""Exact products of an integer matrix with a stack of ciphertexts.

Residues are cut into pieces of at most 16 bits, because a core multiplies four times as many of
those as of float64. Neighbouring columns go in pairs. The matrix is cut into panels of six rows
and the pairs that they use, each light enough that its sums fit 32 bits. That serves dense layers
and convolutions alike.
"""

from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from hecompile.common.arrays import Floats, Indices
from hecompile.crypto.ring.cpu.simd import (
    LANES,
    SUM_MIDDLE,
    VECTOR_BYTES,
    add_pair_products,
    load,
    load_high_halves,
    load_low_halves,
    load_one,
    load_pairs,
    new_sums,
    prefetch_far,
    row,
    scratch,
    store,
    store_fields,
    store_sums,
)
from hecompile.crypto.ring.cpu.team import array, inlined, kernel, next_job
from hecompile.crypto.ring.matrix import IntegerMatrix
from hecompile.crypto.ring.modular import MAX_PRIME_BITS, fma, multiply, reduce

LARGEST_DIGIT = 2**15 - 1
"""A larger weight is written as two digits, and takes twice the time."""

_RADIX = 2 * LARGEST_DIGIT + 1
_FEWEST_ROWS, _PANEL_ROWS = 4, 6
_STRIP = 2 * LANES  # positions
_SUMS_BYTES = _PANEL_ROWS * VECTOR_BYTES
_WIDTHS = range(10, 17)
_CLOSING = 14  # what it costs to turn one piece of a sum into a residue, in products


class Panels(NamedTuple):
    """An integer matrix in the form that `product` reads."""

    width: int  # the most bits in a piece
    starts: Indices  # where each panel's pairs start
    rows: Indices  # [panels, rows]; -1 where a panel is short
    totals: Floats  # [panels, rows]: the sum of each row's digits
    factors: Floats  # of each panel's digits; 0 for the first to write its rows, whose factor is 1
    pairs: NDArray[np.int32]
    weights: NDArray[np.int16]  # [pairs, rows, 2]


def best_width(entries: int, rows: int, weight: float, primes: Sequence[int]) -> tuple[float, int]:
    """The work for each position, in 16-bit products, and the width of piece that takes least.

    `weight` is the sum of the sizes of all digits. Narrow pieces are more, but close less often.
    """

    def work(width: int) -> float:
        pieces = sum(-(-prime.bit_length() // width) for prime in primes)
        return pieces * (entries + _CLOSING * (rows + weight / 2 ** (31.5 - width)))

    return min((work(width), width) for width in _WIDTHS)


def _groups(matrix: IntegerMatrix) -> Iterator[Indices]:
    """The rows of each panel. A panel ends early rather than mix rows that read other columns."""
    ends = np.append(matrix.columns, 0)
    is_filled = np.diff(matrix.starts) > 0
    lowest = np.where(is_filled, ends[matrix.starts[:-1]], -1)
    # The heaviest row decides where a panel is cut, so rows of like weight go together.
    heft = np.diff(np.append(0, np.abs(matrix.weights).cumsum())[matrix.starts])
    order = np.lexsort((heft, ends[matrix.starts[1:] - 1], lowest))
    first, reach = 0, lowest[order].tolist()
    while first < len(order):
        last = min(first + _PANEL_ROWS, len(order))
        alike = bisect(reach, reach[first], first, last) - first
        last = first + alike if alike >= _FEWEST_ROWS else last
        yield order[first:last]
        first = last


def _gathered(matrix: IntegerMatrix, rows: Indices) -> tuple[Indices, Indices]:
    """The pairs of columns that `rows` use, and their weights."""
    spans = [slice(matrix.starts[r], matrix.starts[r + 1]) for r in rows]
    columns = np.concatenate([matrix.columns[span] for span in spans])
    pairs, places = np.unique(columns >> 1, return_inverse=True)
    lanes = np.repeat(np.arange(len(rows)), [span.stop - span.start for span in spans])
    weights = np.zeros((len(pairs), _PANEL_ROWS, 2), np.int64)
    weights[places, lanes, columns & 1] = np.concatenate([matrix.weights[span] for span in spans])
    return pairs, weights


def _cuts(digits: Indices, heaviest: int) -> list[int]:
    """Where to cut a panel's pairs of columns, so that each row weighs less than `heaviest`."""
    totals, cuts = np.abs(digits).sum(axis=2).cumsum(axis=0), [0]
    while len(cuts) == 1 or cuts[-1] < len(digits):
        before = totals[cuts[-1] - 1] if cuts[-1] else 0
        cuts.append(int(np.count_nonzero((totals < before + heaviest).all(axis=1))))
    return cuts


def cut_into_panels(matrix: IntegerMatrix, primes: Sequence[int]) -> Panels:
    weight = float(np.minimum(np.abs(matrix.weights), LARGEST_DIGIT).sum())
    _, width = best_width(len(matrix.weights), len(matrix.starts) - 1, weight, primes)
    panels = []
    for rows in _groups(matrix):
        pairs, weights = _gathered(matrix, rows)
        high = (weights + LARGEST_DIGIT) // _RADIX
        layers = [(1, pairs, weights - high * _RADIX)]
        if (used := high.any(axis=(1, 2))).any():
            layers.append((_RADIX, pairs[used], high[used]))
        for factor, own, digits in layers:
            for start, stop in pairwise(_cuts(digits, 2 ** (32 - width))):
                stored = 0.0 if (factor, start) == (1, 0) else float(factor)
                panels.append((rows, stored, own[start:stop], digits[start:stop].astype(np.int16)))
    row_lists, factors, pair_lists, weight_lists = zip(*panels, strict=True)
    return Panels(
        width,
        np.cumsum([0, *map(len, pair_lists)]),
        np.array([[*rows, *[-1] * (_PANEL_ROWS - len(rows))] for rows in row_lists]),
        np.array([digits.sum(axis=(0, 2)) for digits in weight_lists], np.float64),
        np.array(factors),
        np.concatenate(pair_lists).astype(np.int32),
        np.concatenate(weight_lists),
    )


def space_for(x: Floats, limbs: int, panels: Panels) -> tuple[int, int, int, int]:
    """The shape of a stack that holds one strip of `x` in pieces, for each limb."""
    return limbs, -(-MAX_PRIME_BITS // panels.width), 1, (len(x) + 1) // 2 * LANES


@inlined
def _cut(strip: int, step: int, x: Any, at: Any, pieces: int, width: int) -> None:
    """Cut one strip of every column into pieces, which lie `step` apart."""
    offset = 2.0**52 + (1 << pieces * width - 1)  # 2**52 puts an integer in the mantissa
    stride, count, first = x.strides[0], len(x), row(x, at)
    for column in range(0, count, 2):
        second = first + stride * (column + 1 < count)
        early = load(first) + offset, load(second) + offset
        late = load(first + VECTOR_BYTES) + offset, load(second + VECTOR_BYTES) + offset
        target, start = strip, 0
        while start < pieces * width:
            store_fields(target, early + late, (start, width))
            target, start = target + step, start + width
        first, strip = first + 2 * stride, strip + VECTOR_BYTES


@inlined
def _sum(operands: tuple[int, int, Any, int], rows: int) -> None:
    """Sum the products of one piece of one strip, for each row of a panel."""
    sums, piece, pairs, w = operands
    s0 = s1 = s2 = s3 = s4 = s5 = new_sums()
    for index in range(len(pairs)):
        value = load_pairs(piece + pairs[index] * VECTOR_BYTES)
        s0, s1 = add_pair_products(s0, value, w), add_pair_products(s1, value, w + 4)
        s2, s3 = add_pair_products(s2, value, w + 8), add_pair_products(s3, value, w + 12)
        if rows > 4:
            s4 = add_pair_products(s4, value, w + 16)
        if rows > 5:
            s5 = add_pair_products(s5, value, w + 20)
        w += 4 * _PANEL_ROWS
    for lane, total in enumerate((s0, s1, s2, s3, s4, s5)):
        store_sums(sums + lane * VECTOR_BYTES, total)


@inlined
def _joined(sums: int, pieces: int, radix: float, total: float, p: float, inverse: float) -> Any:
    """The two vectors of one row from their pieces, by Horner's rule, not yet reduced."""
    at, owed = sums + (pieces - 2) * _SUMS_BYTES, total * radix / 2 - SUM_MIDDLE
    early = fma(load_low_halves(at + _SUMS_BYTES, -SUM_MIDDLE), radix, load_low_halves(at, owed))
    late = fma(load_high_halves(at + _SUMS_BYTES, -SUM_MIDDLE), radix, load_high_halves(at, owed))
    while at > sums:
        at -= _SUMS_BYTES
        early = reduce(early * radix, p, inverse) + load_low_halves(at, owed)
        late = reduce(late * radix, p, inverse) + load_high_halves(at, owed)
    return early, late


@kernel(
    *(array(4), array(4), array(4), array(2), array(1), types.int64, types.int64[::1]),
    *(types.int64[:, ::1], types.float64[:, ::1], types.float64[::1]),
    *(types.int32[::1], types.int16[:, :, ::1]),
)
def product(
    board: Any,
    seen: int,
    out: Any,
    x: Any,
    space: Any,
    biases: Any,
    primes: Any,
    widest: int,
    starts: Any,
    rows: Any,
    totals: Any,
    factors: Any,
    pairs: Any,
    weights: Any,
) -> None:
    """Multiply the items of `x` by a matrix in `Panels`, and add the biases."""
    _, parts, limbs, n = out.shape
    limb, sums, step = -1, scratch(), space.strides[1]
    share = -(-len(x) // len(factors))
    while True:
        limb = next_job(board, seen, limbs, limb)
        if limb < 0:
            return
        p, bits, strip = primes[limb], 0, row(space, (limb,))
        while 1 << bits < p:
            bits += 1
        pieces = max(2, -(-bits // widest))
        width = -(-bits // pieces)
        inverse, radix = 1.0 / p, float(1 << width)
        for start in range(0, parts * n, _STRIP):
            at, following = (0, start // n, limb, start % n), start + _STRIP
            ahead = row(x, (0, following // n, limb, following % n))
            _cut(strip, step, x, at, pieces, width)
            for panel in range(len(factors)):
                # The next strip arrives a little at a time, behind the arithmetic.
                for _ in range(share):
                    prefetch_far(ahead)
                    prefetch_far(ahead + VECTOR_BYTES)
                    ahead += x.strides[0]
                own, w = pairs[starts[panel] : starts[panel + 1]], row(weights, (starts[panel],))
                count, factor = _PANEL_ROWS, factors[panel]
                while rows[panel, count - 1] < 0:
                    count -= 1
                for piece in range(pieces):
                    operands = (sums + piece * _SUMS_BYTES, strip + piece * step, own, w)
                    # Each constant gets a loop of its own, with no branch in it.
                    if count == 6:
                        _sum(operands, 6)
                    elif count == 5:
                        _sum(operands, 5)
                    else:
                        _sum(operands, 4)
                for lane in range(count):
                    index, source = rows[panel, lane], sums + lane * VECTOR_BYTES
                    target = row(out, at) + index * out.strides[0]
                    early, late = _joined(source, pieces, radix, totals[panel, lane], p, inverse)
                    if factor > 1:
                        early = multiply(early, factor, p, inverse)
                        late = multiply(late, factor, p, inverse)
                    if factor:
                        early, late = early + load(target), late + load(target + VECTOR_BYTES)
                    elif len(biases) and at[1] == 0:
                        bias = load_one(row(biases, (limb, index)))
                        early, late = early + bias, late + bias
                    store(target, reduce(early, p, inverse))
                    store(target + VECTOR_BYTES, reduce(late, p, inverse))
