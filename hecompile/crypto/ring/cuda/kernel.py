"""How a kernel is declared, where its threads work, and how it takes its arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import numpy as np
from numba import cuda

from hecompile.crypto.ring.cuda.view import View
from hecompile.crypto.ring.modular import subroutine

MOST_THREADS = 512
"""No block is larger, and every kernel is compiled so that two of this size fit a processor."""


class Array(NamedTuple):
    dimensions: int
    element: type[np.generic] = np.float64


Parameter = Array | type[int] | type[float]
Argument = View | int | float | None
"""`None` stands for an array of no elements."""
Grid = tuple[tuple[int, int, int], int]
"""The blocks along each axis, and the threads of each."""

STACK, FLOATS, INTEGERS = Array(4), Array(1), Array(1, np.int64)


@dataclass(frozen=True, eq=False)
class Kernel:
    function: Callable[..., None]
    parameters: tuple[Parameter, ...]

    @property
    def name(self) -> str:
        return f"hecompile_{self.function.__name__}"

    def flatten(self, arguments: Sequence[Argument]) -> list[int | float]:
        """The arguments in numba's calling convention, where each field has 64 bits."""
        fields: list[int | float] = []
        for kind, value in zip(self.parameters, arguments, strict=True):
            if not isinstance(kind, Array):
                assert value is not None and not isinstance(value, View)
                fields.append(kind(value))
            elif value is None:
                fields += [0] * (5 + 2 * kind.dimensions)
            else:
                assert isinstance(value, View) and (len(value.shape), value.dtype.type) == kind
                fields += (0, 0, value.size, value.dtype.itemsize, value.address)
                fields += value.shape + value.strides
        return fields


def kernel(*parameters: Parameter) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, parameters)


def grid(count: int, parts: int, limbs: int, n: int, threads: int = MOST_THREADS // 2) -> Grid:
    """The grid with one thread for each index into this shape, and none to spare.

    Only the first axis may pass 65,535. It also runs fastest, so blocks that read the same piece of
    a key or a plaintext run together.
    """
    threads = gcd(n, threads)
    return (count * parts, n // threads, limbs), threads


@subroutine
def place(parts: int) -> tuple[int, int, int, int]:
    """This thread's index into the shape of its `grid`."""
    item, k = cuda.blockIdx.x // parts, cuda.blockIdx.y * cuda.blockDim.x + cuda.threadIdx.x
    return item, cuda.blockIdx.x - item * parts, cuda.blockIdx.z, k
