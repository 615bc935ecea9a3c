"""Memory for stacks. Fresh pages cost more than the arithmetic on them, so buffers are reused."""

import weakref
from collections import defaultdict
from functools import partial

import numpy as np

from hecompile.runtime.arrays import Floats

IDLE_BYTES = 3 << 29
_LINE = 64


def _aligned(size: int) -> memoryview:
    space = np.empty(size + _LINE, np.uint8)
    return space.data[-space.ctypes.data % _LINE :][:size]


def _odd_lines(size: int) -> int:
    """Rows a power of two apart would compete for the same cache sets."""
    return size | _LINE if size >= 4 * _LINE else size


class Pool:
    def __init__(self) -> None:
        self._idle: defaultdict[int, list[memoryview]] = defaultdict(list)
        self._watched: dict[int, weakref.ref[Floats]] = {}

    def empty(self, count: int, parts: int, limbs: int, n: int, lasting: bool) -> Floats:
        row = _odd_lines(8 * n)
        strides = (_odd_lines(parts * limbs * row), limbs * row, row, 8)
        shape, size = (count, parts, limbs, n), max(count * strides[0], _LINE)
        if lasting:
            return np.ndarray(shape, np.float64, _aligned(size), 0, strides)
        size = 1 << (size - 1).bit_length()
        try:
            buffer = self._idle[size].pop()
        except IndexError:
            buffer = _aligned(size)
        # Views keep alive the first array that was made over a buffer.
        owner = np.frombuffer(buffer, np.float64)
        self._watched[id(buffer)] = weakref.ref(owner, partial(self._recycle, buffer))
        return np.ndarray(shape, np.float64, owner, 0, strides)

    def _recycle(self, buffer: memoryview, _: object) -> None:
        del self._watched[id(buffer)]
        if len(buffer) > IDLE_BYTES // 64:
            idle = sum(size * len(buffers) for size, buffers in list(self._idle.items()))
            if idle + len(buffer) > IDLE_BYTES:
                return
        self._idle[len(buffer)].append(buffer)
