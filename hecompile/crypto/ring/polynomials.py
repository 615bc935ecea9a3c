"""Polynomials modulo some of a ring's primes, with exact arithmetic by operators."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Floats
from hecompile.crypto.ring.arithmetic import EMBED_BITS
from hecompile.crypto.ring.automorphisms import automorphism
from hecompile.crypto.ring.context import Context
from hecompile.crypto.ring.cpu.scalars import compose
from hecompile.crypto.ring.ring import Primes
from hecompile.crypto.ring.tables import centred
from hecompile.errors import InputError, OptionError

_RADIX = 1 << EMBED_BITS


@dataclass(frozen=True, eq=False)
class Polynomials:
    """Some polynomials, in transformed form. In an operation, one may stand for each of many."""

    context: Context
    primes: Primes
    stack: Floats = field(repr=False)
    """`[count, 1, limbs, degree]`"""

    @classmethod
    def from_integers(cls, context: Context, coefficients: NDArray[Any], primes: Primes) -> Self:
        """From `[count, degree]` whole numbers of any size: floats, or Python's integers."""
        degree = context.ring.degree
        if coefficients.shape[-1] != degree:
            raise InputError(f"a polynomial of this ring has {degree} coefficients")
        rows = coefficients.reshape(-1, degree)
        if largest(rows) > _RADIX:
            # Both digits are exact in floats too, since the radix is a power of two.
            high, low = (
                cls.from_integers(context, a, primes) for a in (rows // _RADIX, rows % _RADIX)
            )
            return high * _RADIX + low
        stack = context.device.empty(len(rows), 1, len(primes), degree)
        context.arithmetic.embed(stack, np.ascontiguousarray(rows, np.float64), primes)
        return cls(context, primes, stack)

    @property
    def modulus(self) -> int:
        return prod(self.primes)

    def floats(self) -> Floats:
        """The centred coefficients `[count, degree]`, to float64's precision."""
        return self._composed()[0]

    def integers(self) -> NDArray[np.object_]:
        """The centred coefficients `[count, degree]`, exactly, as Python's integers."""
        digits = self._composed()[1].astype(np.int64).astype(object)
        radices = np.array([prod(self.primes[:limb]) for limb in range(len(self.primes))], object)
        return np.asarray(radices @ digits)

    def _composed(self) -> tuple[Floats, Floats]:
        """The coefficients, and their digits `[count, limbs, degree]` in the primes' radices."""
        (count, _, limbs, n), primes = self.stack.shape, self.primes
        tables = self.context.arithmetic.tables
        digits, values = np.empty((count, limbs, n)), np.zeros((count, n))
        scaling = tables.residues(pow(n, -1, self.modulus), primes)
        self.context.device.interpolate(digits[:, None], self.stack, scaling, tables.basis(primes))
        inverses = [[centred(pow(p, q - 2, q), q) for q in primes] for p in primes]
        compose()(values, digits, np.array(primes, np.float64), np.array(inverses, np.float64))
        return values, digits

    def modulo(self, primes: Primes) -> Self:
        """The same polynomials modulo some of their primes."""
        if not set(primes) <= set(self.primes):
            raise OptionError("polynomials can be reduced only to primes that they have")
        is_prefix = primes == self.primes[: len(primes)]
        limbs = slice(len(primes)) if is_prefix else list(map(self.primes.index, primes))
        return replace(self, primes=primes, stack=self.stack[:, :, limbs])

    def substituted(self, exponent: int) -> Self:
        """The polynomials with `X ** exponent` in place of `X`, for an odd exponent."""
        sources = automorphism(self.context.ring.degree, exponent)
        return replace(self, stack=np.take(self.stack, sources, axis=3))

    def __len__(self) -> int:
        return len(self.stack)

    def __getitem__(self, some: slice) -> Self:
        return replace(self, stack=self.stack[some])

    def __neg__(self) -> Self:
        return replace(self, stack=-self.stack)

    def __add__(self, other: "Polynomials") -> Self:
        total = self._blank(other)
        total.stack[...] = self.stack
        basis = self.context.arithmetic.tables.basis(self.primes)
        choice = np.arange(len(total)) % len(other)
        self.context.device.add_plain(total.stack, other.stack, choice, basis)
        return total

    def __sub__(self, other: "Polynomials") -> Self:
        return self + -other

    def __mul__(self, other: "Polynomials | int") -> Self:
        if isinstance(other, Polynomials):
            product, factors = self._blank(other), other.stack
        else:  # A constant's transform is that constant at every position.
            residues = np.array([centred(int(other), p) for p in self.primes], np.float64)
            product, factors = self._blank(self), residues[None, None, :, None]
        product._accumulate(self.stack, factors, overwrite=True)
        return product

    def add_product(self, left: "Polynomials", right: "Polynomials") -> None:
        """Add `left * right` to these polynomials, in place."""
        if max(self._count_with(left), self._count_with(right)) > len(self):
            raise OptionError("there are more products than polynomials to add them to")
        self._accumulate(left.stack, right.stack, overwrite=False)

    def _accumulate(self, left: Floats, right: Floats, overwrite: bool) -> None:
        starts = np.arange(len(self) + 1)
        pairs = starts[:-1, None] % np.array([len(left), len(right)])
        basis = self.context.arithmetic.tables.basis(self.primes)
        self.context.device.accumulate(self.stack, left, right, starts, pairs, overwrite, basis)

    def _count_with(self, other: "Polynomials") -> int:
        """The count of a result. Kernels trust their sizes, so operands are checked here."""
        if (self.primes, self.stack.shape[1:]) != (other.primes, other.stack.shape[1:]):
            raise OptionError("the operands have different rings or moduli")
        counts = sorted((len(self), len(other)))
        if counts[0] not in (1, counts[1]):
            raise OptionError(f"cannot pair {len(self)} polynomials with {len(other)}")
        return counts[1]

    def _blank(self, other: "Polynomials") -> Self:
        stack = self.context.device.empty(self._count_with(other), *self.stack.shape[1:])
        return replace(self, stack=stack)


def largest(coefficients: NDArray[Any]) -> int:
    """The size of the largest coefficient. Refuses NaN and infinities."""
    try:
        return max(int(coefficients.max(initial=0)), -int(coefficients.min(initial=0)))
    except (ValueError, OverflowError) as error:
        raise InputError("a plaintext's coefficient is not a finite number") from error
