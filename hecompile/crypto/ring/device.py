"""What the evaluator needs of a device. Only these kernels differ between CPU and GPU.

A stack is a strided view `[count, parts, limbs, positions]` of float64 in the device's memory,
with contiguous positions, that slices as numpy does. Its residues are centred, going in and
coming out, so every device gives the same bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

from hecompile.circuits.ckks.instructions import IntegerMatrix
from hecompile.common.arrays import Indices
from hecompile.crypto.rlwe.wire import Packed

Stack = Any
Uploaded = Any
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Basis:
    """The primes of a stack's limbs."""

    primes: Uploaded  # float64 [limbs]
    ids: Uploaded  # int64 [limbs]: each prime's row of `twiddles`
    twiddles: Uploaded  # float64 [all primes, forward and inverse, degree], strided as a stack


@dataclass(frozen=True, eq=False)
class Conversion:
    """From coefficients modulo some primes to transformed values modulo others.

    Group `g` reads the limbs `start` to `stop` of one part. With `y` a coefficient's residues
    there and `v` the integer nearest to the sum of `y * inverses`, taken by fused multiply-adds
    in order, its limb `j` is the transform of `y . weights[g, j] + v * weights[g, j, -1]`, plus
    `factors[g, j]` times that part's limb `j` of the addend. Zero weights come with factor 1.
    """

    spans: Uploaded  # int64 [groups, (part, start, stop)]
    weights: Uploaded  # [groups, limbs, longest span + 1]
    factors: Uploaded  # [groups, limbs]
    inverses: Uploaded  # [source limbs]
    target: Basis


@dataclass(frozen=True, eq=False)
class Window:
    """A part of every ciphertext, on which pointwise instructions can run by themselves."""

    limbs: range
    positions: range


class Device(Protocol):
    batch_bytes: int
    """The size of stack that suits one round of key switching."""

    def free_bytes(self) -> int: ...

    def empty(self, count: int, parts: int, limbs: int, n: int, lasting: bool = False) -> Stack:
        """Uninitialized. Memory that is not `lasting` is recycled when its last view goes."""

    def discard(self, x: Stack) -> None:
        """A hint that some whole items of a large stack will not be read again."""

    def upload(self, array: NDArray[Any]) -> Uploaded: ...

    def windows(self, limbs: int, degree: int, tile: int, width: int) -> Sequence[Window]:
        """How to cut up a run of pointwise instructions. Positions are whole tiles.

        The run makes `width` values for each position of a limb.
        """

    def each(self, function: Callable[[T], None], items: Sequence[T]) -> None:
        """Call `function` on independent items, perhaps at the same time."""

    def unpack(self, out: Stack, packed: Packed, window: Window) -> None:
        """Both parts of `packed` within `window`."""

    def pack(self, x: Stack, primes: tuple[int, ...]) -> Packed:
        """Both parts, as one tile."""

    def interpolate(self, out: Stack, x: Stack, factors: Uploaded, basis: Basis) -> None:
        """The coefficients of `x`, times the degree and each limb's factor."""

    def convert(
        self, out: Stack, coefficients: Stack, addend: Stack | None, conversion: Conversion
    ) -> None:
        """`out` has a part for each group. It may be shorter than the degree, down to 32."""

    def tensor(
        self, out: Stack, left: Stack, right: Stack, factor: int, addend: Stack | None, basis: Basis
    ) -> None:
        """The three parts of `factor * left * right + addend`, for a factor of 1 or 2."""

    def accumulate(
        self,
        out: Stack,
        source: Stack,
        plains: Stack,
        starts: Uploaded,
        products: Uploaded,
        overwrite: bool,
        basis: Basis,
    ) -> None:
        """Add to, or overwrite, `out[i]` with the sum of `source[s] * plains[d]` over the pairs
        `(s, d)` in `products[starts[i]:starts[i + 1]]`, on the source's parts and limbs.

        A plaintext has one part. If it is short, each of its values stands for a run.
        """

    def add_plain(self, x: Stack, plains: Stack, choice: Uploaded, basis: Basis) -> None:
        """Add `plains[choice[i]]` to the first part of `x[i]`."""

    def prepare_permutation(self, sources: Indices) -> Uploaded: ...

    def switch(
        self,
        out: Stack,
        digits: Stack,
        key: Stack,
        key_limbs: Uploaded,
        before: Stack,
        lifts: Uploaded,
        permutation: Uploaded | None,
        after: Stack | None,
        basis: Basis,
    ) -> None:
        """`permutation(lifts * before + sum of digits[:, d] * key[d]) + after`.

        Limb `j` uses the key's limb `key_limbs[j]`. `before` has one or two parts, and need
        not have the limbs whose lift is 0. There may be no digit.
        """

    def prepare_matrix(self, matrix: IntegerMatrix, primes: tuple[int, ...]) -> Uploaded:
        """In a form whose products with residues of these primes are exact."""

    def matrix_product(
        self, out: Stack, x: Stack, matrix: Uploaded, biases: Uploaded | None, basis: Basis
    ) -> None:
        """`biases[limbs, count]` are residues, contiguous, to add to the first part."""
