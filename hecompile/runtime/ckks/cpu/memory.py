"""Memory for stacks. Fresh pages cost more than the arithmetic on them, so buffers are reused."""

import ctypes
import mmap
import sys
import threading
import weakref
from collections import defaultdict
from functools import partial

import numpy as np

from hecompile.runtime.arrays import Floats

IDLE_BYTES = 3 << 29
_LINE, _HUGE_PAGE = 64, 2 << 20
_SLAB = 4 * _HUGE_PAGE


def _aligned(size: int, boundary: int) -> memoryview:
    space = np.empty(size + boundary, np.uint8)
    return space.data[-space.ctypes.data % boundary :][:size]


def _odd_lines(size: int) -> int:
    """Rows a power of two apart would compete for the same cache sets."""
    return size | _LINE if size >= 4 * _LINE else size


def discard(x: Floats) -> None:
    """Give the pages under a run of whole items back to the system, where it can take them."""
    start = x.ctypes.data + -x.ctypes.data % _HUGE_PAGE
    size = (x.ctypes.data + len(x) * x.strides[0] - start) // _HUGE_PAGE * _HUGE_PAGE
    if size > 0 and sys.platform == "linux":
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


class Pool:
    def __init__(self) -> None:
        self._idle: defaultdict[int, list[memoryview]] = defaultdict(list)
        self._slab, self._lock = memoryview(b""), threading.Lock()
        self._watched: dict[int, weakref.ref[Floats]] = {}

    def _allocate(self, size: int) -> memoryview:
        """Numpy asks for huge pages only for large arrays, so small ones are cut from a slab."""
        if size > _SLAB // 4:
            return _aligned(size, _HUGE_PAGE)
        with self._lock:
            if size > len(self._slab):
                self._slab = _aligned(_SLAB, _HUGE_PAGE)
            piece, self._slab = self._slab[:size], self._slab[size + -size % _LINE :]
        return piece

    def empty(self, count: int, parts: int, limbs: int, n: int, lasting: bool) -> Floats:
        row = _odd_lines(8 * n)
        strides = (_odd_lines(parts * limbs * row), limbs * row, row, 8)
        shape, size = (count, parts, limbs, n), max(count * strides[0], _LINE)
        if lasting:
            return np.ndarray(shape, np.float64, self._allocate(size), 0, strides)
        size = 1 << (size - 1).bit_length()
        try:
            buffer = self._idle[size].pop()
        except IndexError:
            buffer = self._allocate(size)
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
