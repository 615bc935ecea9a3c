"""Strided views of the card's memory. Slicing one is arithmetic on the host."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from types import EllipsisType
from typing import Any

import numpy as np

Index = int | slice | EllipsisType


@dataclass(eq=False, slots=True)
class View:
    memory: object
    """Keeps the allocation alive."""
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype[Any]
    assign: Callable[["View", "View | float"], None]

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return prod(self.shape)

    def with_dimensions(self, count: int) -> "View":
        """The same elements, behind leading axes of length 1."""
        added = count - len(self.shape)
        return replace(self, shape=(1,) * added + self.shape, strides=(0,) * added + self.strides)

    def __getitem__(self, key: Index | tuple[Index, ...]) -> "View":
        indices = list(key) if isinstance(key, tuple) else [key]
        gap = indices.index(...) if ... in indices else len(indices)
        del indices[gap : gap + 1]
        indices[gap:gap] = [slice(None)] * (len(self.shape) - len(indices))
        address, shape, strides = self.address, [], []
        for index, length, stride in zip(indices, self.shape, self.strides, strict=True):
            if isinstance(index, slice):
                taken = range(length)[index]
                address += taken.start * stride
                shape.append(len(taken))
                strides.append(taken.step * stride)
            else:
                assert index is not ...
                address += range(length)[index] * stride
        return View(self.memory, address, tuple(shape), tuple(strides), self.dtype, self.assign)

    def __setitem__(self, key: Index | tuple[Index, ...], value: "View | float") -> None:
        self.assign(self[key], value)


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape)))
