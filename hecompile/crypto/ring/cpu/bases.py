"""Kernels that pass through coefficients: the inverse transform, and changes of basis."""

from typing import Any

from numba import types

from hecompile.crypto.ring.cpu import transform
from hecompile.crypto.ring.cpu.simd import VECTOR_BYTES, load, row, splat, store
from hecompile.crypto.ring.cpu.team import array, inlined, kernel, next_job
from hecompile.crypto.ring.modular import (
    SUM_ORIGIN,
    add_product,
    close_sum,
    fma,
    multiply,
    nearest,
)

_IDS = array(1, types.int64)


@kernel(array(4), array(4), array(1), array(1), _IDS, array(3))
def interpolate(
    board: Any, seen: int, out: Any, x: Any, factors: Any, primes: Any, ids: Any, twiddles: Any
) -> None:
    count, parts, limbs, n = out.shape
    job = -1
    while True:
        job = next_job(board, seen, count * parts * limbs, job)
        if job < 0:
            return
        limb = job % limbs
        at = (job // limbs // parts, job // limbs % parts, limb)
        table = row(twiddles, (ids[limb], 1))
        transform.backward(row(out, at), row(x, at), n, table, primes[limb], factors[limb])


@inlined
def _combine(
    target: int, source: int, stride: int, n: int, weights: Any, inverses: Any, p: float
) -> None:
    """Sum the rows at `source` by `weights`, whose last entry is for the multiples of the basis."""
    inverse, terms = 1.0 / p, len(inverses)
    if terms == 1:
        for k in range(0, 8 * n, VECTOR_BYTES):
            store(target + k, multiply(load(source + k), splat(weights[0]), p, inverse))
        return
    for k in range(0, 8 * n, VECTOR_BYTES):
        high, low, wraps = splat(SUM_ORIGIN), splat(0.0), splat(0.0)
        for term in range(terms):
            value = load(source + term * stride + k)
            high, low = add_product(high, low, value, splat(weights[term]))
            wraps = fma(value, inverses[term], wraps)
        high, low = add_product(high, low, nearest(wraps, 1.0), splat(weights[-1]))
        store(target + k, close_sum(high, low, p, inverse))


@kernel(
    *(array(4), array(4), array(4)),
    *(array(2, types.int64), array(3), array(2), array(1)),
    *(array(1), _IDS, array(3)),
)
def convert(
    board: Any,
    seen: int,
    out: Any,
    coefficients: Any,
    addend: Any,
    spans: Any,
    weights: Any,
    factors: Any,
    inverses: Any,
    primes: Any,
    ids: Any,
    twiddles: Any,
) -> None:
    count, groups, limbs, n = out.shape
    job = -1
    while True:
        job = next_job(board, seen, count * groups * limbs, job)
        if job < 0:
            return
        item, limb, group = job // groups // limbs, job // groups % limbs, job % groups
        part, start, stop = spans[group, 0], spans[group, 1], spans[group, 2]
        target, added = row(out, (item, group, limb)), row(addend, (item, part, limb))
        if weights[group, limb, 0] == 0 and factors[group, limb] == 1:
            for k in range(0, 8 * n, VECTOR_BYTES):
                store(target + k, load(added + k))
            continue
        source, stride = row(coefficients, (item, part, start)), coefficients.strides[2]
        p = primes[limb]
        _combine(target, source, stride, n, weights[group, limb], inverses[start:stop], p)
        transform.forward(target, n, row(twiddles, (ids[limb], 0)), p, added, factors[group, limb])
