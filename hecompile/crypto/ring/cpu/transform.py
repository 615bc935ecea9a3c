"""The negacyclic number-theoretic transform of one row, in SEAL's bit-reversed order.

Rows and twiddle tables are addresses. Each pass does two layers; once a block fits the first
cache, all its remaining passes run before the next block's.
"""

from typing import Any

from hecompile.crypto.ring.cpu.simd import (
    LANES,
    VECTOR_BYTES,
    dealers,
    load,
    load_one,
    splat,
    spread_loader,
    store,
)
from hecompile.crypto.ring.cpu.team import inlined, inner
from hecompile.crypto.ring.modular import butterfly, inverse_butterfly, multiply, reduce

_BLOCK = 1024

_deal_fours, _collect_fours = dealers(4)
_deal_ones, _collect_ones = dealers(1)
_by_fours, _even_by_fours, _odd_by_fours = (spread_loader(4, *s) for s in ((1, 0), (2, 0), (2, 1)))
_even, _odd = spread_loader(1, 2, 0), spread_loader(1, 2, 1)


@inlined
def _forward4(x: Any, w: Any, p: float, inverse: float) -> Any:
    a, c = butterfly(x[0], x[2], w[0], p, inverse)
    b, d = butterfly(x[1], x[3], w[0], p, inverse)
    a, b = butterfly(a, b, w[1], p, inverse)
    c, d = butterfly(c, d, w[2], p, inverse)
    return a, b, c, d


@inlined
def _inverse4(x: Any, w: Any, p: float, inverse: float) -> Any:
    a, b = inverse_butterfly(x[0], x[1], w[1], p, inverse)
    c, d = inverse_butterfly(x[2], x[3], w[2], p, inverse)
    a, c = inverse_butterfly(a, c, w[0], p, inverse)
    b, d = inverse_butterfly(b, d, w[0], p, inverse)
    return reduce(a, p, inverse), b, c, d


@inlined
def _twiddles_of_fours(table: int, group: int) -> Any:
    children = table + 16 * group
    return _by_fours(table + 8 * group), _even_by_fours(children), _odd_by_fours(children)


@inlined
def _twiddles_of_ones(table: int, group: int) -> Any:
    return load(table + 8 * group), _even(table + 16 * group), _odd(table + 16 * group)


@inlined
def _pass(x: int, size: int, stride: int, group: int, table: int, p: float, forward: bool) -> None:
    """Two layers of butterflies, whole vectors apart. `group` numbers the first twiddle."""
    inverse, step = 1.0 / p, 8 * stride
    for block in range(x, x + 8 * size, 4 * step):
        children = table + 16 * group
        first = splat(load_one(table + 8 * group))
        w = first, splat(load_one(children)), splat(load_one(children + 8))
        at = block
        while at < block + step:
            four = load(at), load(at + step), load(at + 2 * step), load(at + 3 * step)
            four = _forward4(four, w, p, inverse) if forward else _inverse4(four, w, p, inverse)
            store(at, four[0])
            store(at + step, four[1])
            store(at + 2 * step, four[2])
            store(at + 3 * step, four[3])
            at += VECTOR_BYTES
        group += 1


@inlined
def _largest_stride(n: int) -> int:
    stride = 4
    while 16 * stride <= n:
        stride *= 4
    return stride


@inner
def forward(x: int, n: int, table: int, p: float, addend: int, factor: float) -> None:
    """Transform `x` in place, add `factor` times the row `addend`, and centre the result."""
    inverse, stride = 1.0 / p, _largest_stride(n)
    if 4 * stride < n:
        w = splat(load_one(table + 8))
        for at in range(x, x + 4 * n, VECTOR_BYTES):
            a, b = butterfly(load(at), load(at + 4 * n), w, p, inverse)
            store(at, a)
            store(at + 4 * n, b)
    size = min(n, _BLOCK)
    for start in range(0, n, size):
        block, span = x + 8 * start, 4 * stride
        while span > 16:
            if start & (span - 1) == 0:
                _pass(block, max(span, size), span // 4, (n + start) // span, table, p, True)
            span //= 4
        for i in range(start, start + size, 4 * LANES):
            w = _twiddles_of_fours(table, (n + i) >> 4)
            _collect_fours(x + 8 * i, _forward4(_deal_fours(x + 8 * i), w, p, inverse))
        for i in range(start, start + size, 4 * LANES):
            w = _twiddles_of_ones(table, (n + i) >> 2)
            _collect_ones(x + 8 * i, _forward4(_deal_ones(x + 8 * i), w, p, inverse))
        if factor == 0:
            for at in range(block, block + 8 * size, VECTOR_BYTES):
                store(at, reduce(load(at), p, inverse))
        else:
            for k in range(8 * start, 8 * (start + size), VECTOR_BYTES):
                value = load(x + k) + multiply(load(addend + k), factor, p, inverse)
                store(x + k, reduce(value, p, inverse))


@inner
def backward(x: int, source: int, n: int, table: int, p: float, factor: float) -> None:
    """Write `n * factor` times the coefficients of `source` to `x`, centred."""
    inverse, stride, size = 1.0 / p, _largest_stride(n), min(n, _BLOCK)
    for start in range(0, n, size):
        end = start + size
        for i in range(start, end, 4 * LANES):
            w = _twiddles_of_ones(table, (n + i) >> 2)
            _collect_ones(x + 8 * i, _inverse4(_deal_ones(source + 8 * i), w, p, inverse))
        for i in range(start, end, 4 * LANES):
            w = _twiddles_of_fours(table, (n + i) >> 4)
            _collect_fours(x + 8 * i, _inverse4(_deal_fours(x + 8 * i), w, p, inverse))
        span = 64
        while span <= 4 * stride and end & (span - 1) == 0:
            first = end - max(span, size)
            _pass(x + 8 * first, end - first, span // 4, (n + first) // span, table, p, False)
            span *= 4
    scale, twiddle = splat(factor), splat(load_one(table + 8))
    for at in range(x, x + 4 * n, VECTOR_BYTES):
        a, b = load(at), load(at + 4 * n)
        if 4 * stride < n:
            a, b = inverse_butterfly(a, b, twiddle, p, inverse)
        store(at, reduce(multiply(a, scale, p, inverse), p, inverse))
        store(at + 4 * n, reduce(multiply(b, scale, p, inverse), p, inverse))
