"""CKKS operations on stacks, written once over any device's kernels.

An extended stack has some special limbs after its own, and holds its value times their product.
Rotations stay extended, so that one division ends a whole linear map.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.circuits.ckks.instructions import Key
from hecompile.common.arrays import Floats
from hecompile.crypto.ckks import encoding
from hecompile.crypto.ring.device import Device, Stack
from hecompile.crypto.ring.ring import Ring
from hecompile.crypto.ring.tables import Primes, Tables, centred

SHORTEST_TRANSFORM = 32
_EXACT_BITS = 50
_ENCODE_BYTES = 1 << 20


def plain_length(period: int, stride: int) -> int:
    """The values in each limb of a plaintext whose features have this period."""
    return 1 if period == 1 else max(2 * period * stride, SHORTEST_TRANSFORM)


def scalar_residues(values: Floats, scale: float, primes: Primes, multiplier: int = 1) -> Floats:
    """`[count, limbs]`. A constant's transform is that constant at every position."""
    integers = [int(value) * multiplier for value in np.rint(values * scale)]
    return np.array([[centred(integer, p) for p in primes] for integer in integers], np.float64)


class Arithmetic:
    def __init__(self, ring: Ring, device: Device) -> None:
        self.ring, self.device, self.tables = ring, device, Tables(ring, device)

    def embed(self, out: Stack, coefficients: Floats, primes: Primes, multiplier: int = 1) -> None:
        """Transform integer polynomials `[count, n]`, times `multiplier`, into `out`."""
        uploaded = self.device.upload(coefficients[:, None, None])
        self.device.convert(out, uploaded, None, self.tables.embedding(primes, multiplier))

    def encode(
        self,
        values: NDArray[Any],
        stride: int,
        scale: float,
        primes: Primes,
        multiplier: int = 1,
        lasting: bool = False,
    ) -> Stack:
        """Plaintexts of `values[count, period]`, the same in every row, stored at their period."""
        count, period = values.shape
        n = plain_length(period, stride)
        if period == 1:
            residues = scalar_residues(values[:, 0], scale, primes, multiplier)
            return self.device.upload(residues.reshape(count, 1, len(primes), 1))
        out = self.device.empty(count, 1, len(primes), n, lasting)
        step = max(1, _ENCODE_BYTES // (8 * n))

        def encode_some(first: int) -> None:
            some = values[first : first + step]
            # Bits beyond float64's own are zeros, which the modular product supplies.
            excess = max(0, int(np.frexp(float(np.abs(some).max()) * scale)[1]) - _EXACT_BITS)
            coefficients = encoding.to_coefficients(some, scale / 2.0**excess, stride, n // 2)
            self.embed(out[first : first + step], coefficients, primes, multiplier << excess)

        self.device.each(encode_some, range(0, count, step))
        return out

    def _coefficients(self, x: Stack, scaling: Any, primes: Primes) -> Stack:
        out = self.device.empty(*x.shape)
        self.device.interpolate(out, x, scaling, self.tables.basis(primes))
        return out

    def _extend(self, x: Stack, spans: tuple[tuple[int, int, int], ...], target: Primes) -> Stack:
        source = target[: x.shape[2]]
        scaling, conversion = self.tables.extension(source, spans, target)
        out = self.device.empty(len(x), len(spans), len(target), x.shape[3])
        self.device.convert(out, self._coefficients(x, scaling, source), x, conversion)
        return out

    def decompose(self, part: Stack, special: int, slack: int = 0) -> Stack:
        """One part's digits, each extended by `special` primes."""
        limbs = part.shape[2]
        spans = self.tables.digit_spans(limbs, special, slack)
        return self._extend(part, spans, self.ring.basis(limbs, special))

    def raise_modulus(self, x: Stack, limbs: int) -> Stack:
        return self._extend(x[:, :, :1], ((0, 0, 1), (1, 0, 1)), self.ring.basis(limbs))

    def divide(self, x: Stack, special: int, limbs: int, out: Stack | None = None) -> Stack:
        """Rounded division by every prime after the first `limbs`; the last ones are special."""
        count, parts, total, n = x.shape
        basis = self.ring.basis(total - special, special)
        scaling, conversion = self.tables.division(basis[:limbs], basis[limbs:], parts)
        remainder = self._coefficients(x[:, :, limbs:], scaling, basis[limbs:])
        out = self.device.empty(count, parts, limbs, n) if out is None else out
        self.device.convert(out, remainder, x, conversion)
        return out

    def switch(
        self,
        digits: Stack,
        key: Key,
        samples: Stack,
        before: Stack,
        after: Stack | None = None,
        out: Stack | None = None,
    ) -> Stack:
        """`before` plus the switched digits, turned as the key says, plus `after`; extended.

        A rotation's key is for the secret turned backwards, so only the result is permuted.
        """
        count, _, total, n = digits.shape
        limbs, stored = total - key.special, samples.shape[2]
        primes = self.ring.basis(limbs, key.special)
        lift = 1 if before.shape[2] == total else prod(primes[limbs:])
        out = self.device.empty(count, 2, total, n) if out is None else out
        self.device.switch(
            out,
            digits,
            samples,
            self.tables.indices((*range(limbs), *range(stored - key.special, stored))),
            before,
            self.tables.residues(lift, primes),
            self.tables.permutation(key),
            after,
            self.tables.basis(primes),
        )
        return out

    def add_rotations(
        self, x: Stack, keys: Sequence[tuple[Key, Stack]], total: Stack | None
    ) -> Stack:
        """`total` plus each rotation of `x`, all extended. Only the second part of `x` has to
        leave the extended basis, and only once."""
        special, slack = keys[0][0].special, keys[0][0].slack
        digits = self.decompose(
            self.divide(x[:, 1:], special, x.shape[2] - special), special, slack
        )
        for key, samples in keys:
            total = self.switch(digits, key, samples, x[:, :1], total)
        return total

    def switch_last(
        self, x: Stack, key: Key, samples: Stack, limbs: int, out: Stack | None = None
    ) -> Stack:
        """Switch the last part of `x` into the others, and rescale to `limbs` in one division."""
        digits = self.decompose(x[:, -1:], key.special, key.slack)
        extended = self.switch(digits, key, samples, x[:, :-1])
        return self.divide(extended, key.special, limbs, out)
