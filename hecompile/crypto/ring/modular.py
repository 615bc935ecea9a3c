"""Exact modular arithmetic on float64, for the kernels of every device.

A residue is an integer held in a float64, centred in (-p/2, p/2), with p below 2**48. The
functions take scalars or the CPU's vectors alike. `inverse` is always `1 / p`.
"""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, TypeVar

from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_PRIME_BITS = 48
"""Leaves room for a whole transform, which grows values to 13 p, with no reduction inside."""

_ROUNDER = 1.5 * 2.0**52

SUM_ORIGIN = 1.5 * 2.0**100
"""Where the high half of a sum of products starts, so that it keeps one exponent."""
SUM_TERMS = 30
"""The most products that `add_product` may gather before `close_sum`."""


def subroutine(function: Function) -> Function:
    """Make a function callable from Python and from any device's kernels."""
    register_jitable(function)
    return function


def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` with one rounding. Compiled code replaces it by the machine's instruction."""
    return float(Fraction(a) * Fraction(b) + Fraction(c))


@subroutine
def nearest(a: Any, factor: Any) -> Any:
    """The integer nearest to `a * factor`, which must be below 2**51."""
    return fma(a, factor, _ROUNDER) - _ROUNDER


@subroutine
def reduce(a: Any, p: Any, inverse: Any) -> Any:
    """A small integer congruent to `a`: the centred residue itself if `|a| < 2**52`."""
    return fma(nearest(a, inverse), -p, a)


@subroutine
def multiply(a: Any, b: Any, p: Any, inverse: Any) -> Any:
    """`a * b` modulo p, at most `p * (1/2 + |a| / 2**53)` in size if `b` is centred."""
    high = a * b
    return reduce(high, p, inverse) + fma(a, b, -high)


@subroutine
def add_product(high: Any, low: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Add `a * b` to the sum `high + low` exactly, at half the cost of a modular product."""
    rounded = fma(a, b, high)
    return rounded, low + fma(a, b, high - rounded)


@subroutine
def close_sum(high: Any, low: Any, p: Any, inverse: Any) -> Any:
    """The centred residue of a sum whose halves began as `SUM_ORIGIN` and a residue."""
    return reduce(reduce(high - SUM_ORIGIN, p, inverse) + low, p, inverse)


@subroutine
def butterfly(a: Any, b: Any, twiddle: Any, p: Any, inverse: Any) -> tuple[Any, Any]:
    product = multiply(b, twiddle, p, inverse)
    return a + product, a - product


@subroutine
def inverse_butterfly(a: Any, b: Any, twiddle: Any, p: Any, inverse: Any) -> tuple[Any, Any]:
    return a + b, multiply(a - b, twiddle, p, inverse)
