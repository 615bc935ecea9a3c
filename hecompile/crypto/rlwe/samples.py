"""Ring-LWE samples `(m + e - a * s, a)`, of which every key and fresh ciphertext is made.

The error `e` is always fresh. The mask `a` is expanded from a public seed. Two samples with one
mask and one secret would reveal that secret, so a seed serves one call of `samples`.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.crypto.ring.arithmetic import EMBED_BITS
from hecompile.crypto.ring.context import Context
from hecompile.crypto.ring.cpu.seeds import expand
from hecompile.crypto.ring.packed import Packed
from hecompile.crypto.ring.polynomials import Polynomials, largest
from hecompile.crypto.ring.ring import Primes
from hecompile.crypto.rlwe import sampling
from hecompile.errors import InputError

Plaintexts = Polynomials | NDArray[Any]
"""Polynomials, or their coefficients `[count, degree]`. Floats are rounded to whole numbers."""

_BATCH_POSITIONS = 1 << 16


def batches(context: Context, count: int) -> list[slice]:
    """Slices of `count` polynomials, each few enough to be worked on in a core's cache."""
    step = max(1, _BATCH_POSITIONS // context.ring.degree)
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]


def errors(context: Context, count: int, primes: Primes) -> Polynomials:
    return Polynomials.from_integers(context, _error_terms(context, count), primes)


def _error_terms(context: Context, count: int) -> NDArray[Any]:
    return sampling.errors(count * context.ring.degree).reshape(count, -1)


def checked(context: Context, plaintexts: NDArray[Any], primes: Primes) -> tuple[NDArray[Any], int]:
    """Coefficients as rows of whole numbers, and the largest's size. Refuses any that wrap."""
    rows = np.atleast_2d(plaintexts)
    if rows.dtype.kind not in "fiuO" or rows.shape[1:] != (context.ring.degree,):
        raise InputError(f"a plaintext of this ring is {context.ring.degree} real coefficients")
    rows = np.rint(rows, dtype=np.float64) if rows.dtype.kind == "f" else rows
    size, modulus = largest(rows), prod(primes)
    if size > modulus // 2:
        raise InputError(
            f"a plaintext's coefficient of {size.bit_length()} bits does not fit the modulus of "
            f"{modulus.bit_length()} bits"
        )
    return rows, size


def with_errors(context: Context, plaintexts: Plaintexts, primes: Primes) -> Polynomials:
    """`plaintexts` plus fresh errors, exactly: a float's sum could round the errors away."""
    if not isinstance(plaintexts, Polynomials):
        rows, size = checked(context, plaintexts, primes)
        if size + sampling.LARGEST_ERROR <= 1 << EMBED_BITS:
            terms = _error_terms(context, len(rows))
            terms += rows.astype(np.float64, copy=False)
            stack = context.device.empty(len(rows), 1, len(primes), context.ring.degree)
            context.arithmetic.embed(stack, terms, primes)
            return Polynomials(context, primes, stack)
        plaintexts = Polynomials.from_integers(context, rows, primes)
    return plaintexts + errors(context, len(plaintexts), primes)


def samples(
    secret: Polynomials,
    count: int,
    plaintexts: Callable[[slice], Plaintexts],
    seed: bytes,
    tile: int | None = None,
) -> Packed:
    """`count` samples modulo the primes of `secret`. Threads ask for slices of the plaintexts."""
    context, primes, negated = secret.context, secret.primes, -secret
    degree, device = context.ring.degree, context.device
    packed = Packed.blank(count, degree, primes, tile or degree, seed)

    def make(some: slice) -> None:
        body = with_errors(context, plaintexts(some), primes)
        require_count(len(body), some)
        mask = device.empty(len(body), 1, 1, degree)
        starts = np.arange(len(body) + 1)
        pairs = starts[:-1, None] * np.array([1, 0])
        for limb, prime in enumerate(primes):
            own, factor = (x.stack[:, :, limb : limb + 1] for x in (body, negated))
            expand(mask[:, 0, 0], packed, limb, first=some.start)
            basis = context.arithmetic.tables.basis((prime,))
            device.accumulate(own, mask, factor, starts, pairs, False, basis)
            device.pack_limb(packed, 0, limb, own[:, 0, 0], some.start)

    context.map(make, batches(context, count))
    return packed


def require_count(count: int, some: slice) -> None:
    if count != some.stop - some.start:
        raise InputError(f"{some.stop - some.start} plaintexts were asked for, and {count} given")
