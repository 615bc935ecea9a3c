"""Ciphertexts, and the operations on them that need no key."""

from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import zip_longest
from operator import add
from typing import Self

import numpy as np

from hecompile.common.arrays import Floats
from hecompile.crypto.ring.context import Context
from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.ring.ring import MAX_TERMS, Primes
from hecompile.errors import OptionError


@dataclass(frozen=True, eq=False)
class Ciphertext:
    """One or more ring-LWE ciphertexts of one shape.

    Under the secret `s`, parts `c` decrypt to `c[0] + c[1] * s + c[2] * s**2`: the plaintext plus
    noise. What the plaintext stands for, and at which scale, is the caller's to remember.
    """

    context: Context
    primes: Primes
    stack: Floats = field(repr=False)
    """`[count, parts, limbs, degree]`"""

    @classmethod
    def of(cls, *parts: Polynomials) -> Self:
        if len(parts) < 2 or len({part.primes for part in parts}) > 1:
            raise OptionError("a ciphertext has two or more parts, modulo the same primes")
        stacks = np.broadcast_arrays(*(part.stack for part in parts))
        stack = np.ascontiguousarray(np.concatenate(stacks, axis=1))
        return cls(parts[0].context, parts[0].primes, stack)

    @property
    def parts(self) -> list[Polynomials]:
        stacks = (self.stack[:, i : i + 1] for i in range(self.stack.shape[1]))
        return [Polynomials(self.context, self.primes, stack) for stack in stacks]

    def __len__(self) -> int:
        return len(self.stack)

    def __getitem__(self, some: slice) -> Self:
        return replace(self, stack=self.stack[some])

    def __neg__(self) -> Self:
        return replace(self, stack=-self.stack)

    def __add__(self, other: "Ciphertext | Polynomials") -> Self:
        pairs = zip_longest(self.parts, _parts(other))
        return self.of(*(reduce(add, (p for p in pair if p is not None)) for pair in pairs))

    def __sub__(self, other: "Ciphertext | Polynomials") -> Self:
        return self + -other

    def __mul__(self, other: "Ciphertext | Polynomials | int") -> Self:
        """A product of two ciphertexts has three parts, until it is relinearized."""
        if not isinstance(other, Ciphertext):
            return self.of(*(part * other for part in self.parts))
        if (len(self.parts), len(other.parts)) != (2, 2):
            raise OptionError("relinearize a product before multiplying it by a ciphertext")
        (a0, a1), (b0, b1) = self.parts, other.parts
        middle = a0 * b1
        middle.add_product(a1, b0)
        return self.of(a0 * b0, middle, a1 * b1)

    def modulo(self, primes: Primes) -> Self:
        """The same plaintexts, at the same scale, modulo fewer primes."""
        return self.of(*(part.modulo(primes) for part in self.parts))

    def rescaled(self, primes: int = 1) -> Self:
        """Divided, with its plaintext and noise, by this many of its last primes."""
        ring, kept = self.context.ring, len(self.primes) - primes
        special = len(set(self.primes) & set(ring.special))
        if kept < 1 or not 0 < primes <= MAX_TERMS:
            raise OptionError(f"cannot divide away {primes} of {len(self.primes)} primes")
        if self.primes != ring.basis(len(self.primes) - special, special):
            raise OptionError("only a ciphertext modulo the ring's first primes can be rescaled")
        stack = self.context.arithmetic.divide(self.stack, special, kept)
        return replace(self, primes=self.primes[:kept], stack=stack)


def _parts(operand: Ciphertext | Polynomials) -> list[Polynomials]:
    return operand.parts if isinstance(operand, Ciphertext) else [operand]
