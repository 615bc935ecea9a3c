"""Every call into CUDA: memory, transfers, launches, cuBLAS and graphs, all through CuPy.

All work goes to one stream, so memory may be reused as soon as the host has let go of it.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from hecompile.crypto.ring.cuda.kernel import Argument, Grid, Kernel
from hecompile.crypto.ring.cuda.machine_code import machine_code
from hecompile.crypto.ring.cuda.view import View
from hecompile.errors import ResourceError

T = TypeVar("T")

SLOT_BYTES = 8 << 20
_SLOTS = 8
THREAD_BYTES = 1 << 20  # the least that is worth another thread's copying
_ONE_AND_ZERO = np.array([1.0, 0.0])


class _Slot(NamedTuple):
    """A piece of a transfer passes through a slot's pinned memory, and its memory on the card."""

    pinned: NDArray[np.uint8]
    landing: Any
    arrived: Any
    emptied: Any


@dataclass(frozen=True)
class Recording(Generic[T]):
    graph: Any
    memory: list[Any]
    """All that was allocated for the graph. It has the addresses, so nothing else may get them."""
    result: T


class Card:
    """The first visible GPU. One thread at a time may call it, and only within `active`."""

    def __init__(self, cuda: Any, threads: int) -> None:
        """`cuda` is the module `cupy.cuda`. `threads` share the copying into pinned memory."""
        self._cuda, self._device, self._pool = cuda, cuda.Device(0), cuda.MemoryPool()
        self._process = os.getpid()
        with self._device, self._reporting():
            self._work, self._copies = (cuda.Stream(non_blocking=True) for _ in range(2))
            self._slots = cycle([self._slot() for _ in range(_SLOTS)])
        self._copiers = ThreadPoolExecutor(threads, "hecompile")
        self._functions: dict[Kernel, Any] = {}
        self._held: list[Any] | None = None
        self.allocated_bytes = 0
        """A running total, which freeing does not lower."""
        self.unrecordable_calls = 0
        """A running count of the calls that `record` cannot take."""

    def _slot(self) -> _Slot:
        pinned = np.frombuffer(self._cuda.alloc_pinned_memory(SLOT_BYTES), np.uint8, SLOT_BYTES)
        events = (self._cuda.Event(disable_timing=True) for _ in range(2))
        return _Slot(pinned, self._pool.malloc(SLOT_BYTES), *events)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        cuda = self._cuda
        failures = (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError)
        try:
            yield
        except cuda.memory.OutOfMemoryError as error:
            raise ResourceError(
                "the GPU ran out of memory; stop its other jobs, serve fewer keys at once, or "
                "compile the program with a smaller --batch-size or with --memory"
            ) from error
        except (*failures, cuda.cublas.CUBLASError) as error:
            raise ResourceError(
                f"the GPU failed ({error}); check it with nvidia-smi, or use --device cpu"
            ) from error

    @contextmanager
    def active(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise ResourceError(
                "a forked process cannot use its parent's GPU; start it with multiprocessing's "
                "'spawn' method, and make the server there"
            )
        with self._reporting(), self._device, self._work:
            yield

    def free_bytes(self) -> int:
        """The driver's free memory, and what this process holds for reuse."""
        return int(self._cuda.runtime.memGetInfo()[0] + self._pool.free_bytes())

    def allocate(self, size: int) -> Any:
        """Memory at the address `.ptr`, for as long as the result lives."""
        memory = self._pool.malloc(size)
        self.allocated_bytes += size
        if self._held is not None:
            self._held.append(memory)
        return memory

    def _pieces(self, array: NDArray[Any]) -> Iterator[tuple[int, NDArray[np.uint8], _Slot]]:
        self.unrecordable_calls += 1
        data = array.reshape(-1).view(np.uint8)
        for start in range(0, len(data), SLOT_BYTES):
            yield start, data[start : start + SLOT_BYTES], next(self._slots)

    def _stage(self, pinned: NDArray[np.uint8], piece: NDArray[np.uint8]) -> None:
        if (shares := len(piece) // THREAD_BYTES) < 2:
            np.copyto(pinned, piece)
        else:
            halves = (np.array_split(array, shares) for array in (pinned, piece))
            list(self._copiers.map(np.copyto, *halves))

    def send(self, address: int, array: NDArray[Any]) -> None:
        """Copy `array` to the card. Returns once it is in pinned memory, before it has crossed.

        Earlier kernels may still be using what lay at `address`, so it lands in a slot first.
        """
        runtime, work, copies = self._cuda.runtime, self._work, self._copies
        for start, piece, slot in self._pieces(np.ascontiguousarray(array)):
            size, pinned, landing = len(piece), slot.pinned.ctypes.data, slot.landing.ptr
            slot.emptied.synchronize()
            self._stage(slot.pinned[:size], piece)
            runtime.memcpyAsync(landing, pinned, size, runtime.memcpyHostToDevice, copies.ptr)
            work.wait_event(copies.record(slot.arrived))
            runtime.memcpyAsync(
                address + start, landing, size, runtime.memcpyDeviceToDevice, work.ptr
            )
            work.record(slot.emptied)

    def fetch(self, address: int, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        """Copy an array from the card, once all earlier work is done."""
        runtime, array = self._cuda.runtime, np.empty(shape, dtype)
        for start, piece, slot in self._pieces(array):
            size, pinned = len(piece), slot.pinned.ctypes.data
            runtime.memcpyAsync(
                pinned, address + start, size, runtime.memcpyDeviceToHost, self._work.ptr
            )
            self.wait()
            piece[:] = slot.pinned[:size]
        return array

    def wait(self) -> None:
        self._work.synchronize()

    def launch(self, kernel: Kernel, grid: Grid, arguments: Sequence[Argument]) -> None:
        if kernel not in self._functions:
            module = self._cuda.Module()
            module.load(machine_code(kernel, int(self._device.compute_capability)))
            self._functions[kernel] = module.get_function(kernel.name)
        blocks, threads = grid
        if all(blocks):  # CuPy would run one block in place of none
            self._functions[kernel](blocks, (threads,), kernel.flatten(arguments), 0, self._work)

    def multiply(self, out: View, weights: View, x: View) -> None:
        """`out[:, part] = weights @ x[:, part]`, for views `[count, parts, positions]`."""
        self.unrecordable_calls += 1  # CuPy refuses to call cuBLAS during a capture
        cublas, one = self._cuda.cublas, _ONE_AND_ZERO.ctypes.data
        (rows, columns), (_, parts, n) = weights.shape, out.shape
        # cuBLAS reads matrices by columns, so it computes the transpose: `x.T @ weights.T`.
        cublas.dgemmStridedBatched(
            *(self._device.cublas_handle, cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_N),
            *(n, rows, columns, one),
            *(x.address, x.strides[0] // 8, x.strides[1] // 8),
            *(weights.address, columns, 0, one + 8),
            *(out.address, out.strides[0] // 8, out.strides[1] // 8, parts),
        )

    def record(self, function: Callable[[], T]) -> Recording[T]:
        """Capture the launches of `function` as a graph, without running them."""
        self._work.begin_capture(self._cuda.runtime.streamCaptureModeRelaxed)  # allows allocation
        self._held = held = list[Any]()
        try:
            result = function()
        finally:
            self._held = None
            graph = self._work.end_capture()
        return Recording(graph, held, result)

    def replay(self, recording: Recording[T]) -> T:
        recording.graph.launch(self._work)
        return recording.result
