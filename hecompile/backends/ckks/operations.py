"""The back end's one kind of node: all that CKKS can do within one level."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hecompile.backends.ckks.maps import Weights
from hecompile.common.arrays import Floats


@dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """`sum(factor * a * b) + sum(weights @ x) + bias`, or with no operands, an input."""

    node: str
    size: int
    products: tuple[tuple["Operation", "Operation", int], ...] = ()
    terms: tuple[tuple["Operation", Weights], ...] = ()
    bias: Floats | None = None
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "depth", max((s.depth + 1 for s in self.sources), default=0))

    @cached_property
    def factors(self) -> tuple["Operation", ...]:
        return tuple(operand for a, b, _ in self.products for operand in (a, b))

    @cached_property
    def sources(self) -> tuple["Operation", ...]:
        return (*self.factors, *(source for source, _ in self.terms))


def in_order(results: Iterable[Operation]) -> list[Operation]:
    """What the results need, sources first, depth first so that few values are alive at once."""
    order: dict[Operation, None] = {}
    pending = [(result, False) for result in reversed(list(results))]
    while pending:
        operation, is_ready = pending.pop()
        if is_ready:
            order[operation] = None
        elif operation not in order:
            sources = sorted(operation.sources, key=lambda source: source.depth)
            pending += [(operation, True), *((source, False) for source in sources)]
    return list(order)


def chebyshev_series(
    x: Operation, node: str, coefficients: Floats, channel: NDArray[np.int64]
) -> Operation:
    """A series of degree below `2**k` in `k` levels, by baby and giant steps.

    Identities: T(a + b) = 2 T(a) T(b) - T(a - b), and so p = q T(g) + r for g a power of two.
    """
    ones, powers = np.ones(x.size), {1: x}
    levels = max(1, (coefficients.shape[1] - 1).bit_length())
    babies = 1 << (levels + 1) // 2

    def power(k: int) -> Operation:
        if k not in powers:
            # Squares are cheaper, and their operands are at one level already.
            a = k // 2 if k % 2 == 0 else 1 << k.bit_length() - 1
            product = ((power(a), power(k - a), 2),)
            if 2 * a == k:
                powers[k] = Operation(node, x.size, product, (), -ones)
            else:
                powers[k] = Operation(node, x.size, product, ((power(2 * a - k), -ones),))
        return powers[k]

    def series(c: Floats, room: int) -> Operation:
        products = []
        while (degree := _degree(c)) > 1 and (degree >= babies or degree > 1 << room - 1):
            giant = 1 << degree.bit_length() - 1
            if degree == giant and degree <= 1 << room - 1:
                break
            quotient, c = 2 * c[:, giant : degree + 1], c[:, :giant].copy()
            quotient[:, 0] /= 2
            c[:, 2 * giant - degree :] -= quotient[:, :0:-1] / 2
            products.append((series(quotient, room - 1), power(giant), 1))
        used = [k for k in range(1, c.shape[1]) if c[:, k].any()]
        terms = tuple((power(k), c[channel, k]) for k in used)
        terms = terms if terms or products else ((x, 0 * ones),)
        return Operation(node, x.size, tuple(products), terms, c[channel, 0])

    return series(coefficients, levels)


def _degree(coefficients: Floats) -> int:
    return int(np.flatnonzero(coefficients.any(axis=0)).max(initial=0))
