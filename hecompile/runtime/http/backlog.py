"""The requests that are arriving, waiting or running, bounded in number and in bytes."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hecompile.runtime.http.protocol import BUSY

T = TypeVar("T")


class Backlog:
    """A queue before a pool of threads. Only the event loop uses it, so it needs no lock."""

    def __init__(self, workers: int, max_queue: int, max_bytes: int) -> None:
        self.length = self._bytes = 0
        self._max_bytes = max_bytes
        self._capacity = workers + max_queue
        self._turn = asyncio.Semaphore(workers)
        self._pool = ThreadPoolExecutor(workers, thread_name_prefix="hecompile")

    @contextmanager
    def place(self, size: int) -> Iterator[None]:
        """A place for a body of `size` bytes, taken first, so that an overload costs no memory."""
        is_heavy = self.length and self._bytes + size > self._max_bytes
        if self.length >= self._capacity or is_heavy:
            raise HTTPException(BUSY, "the server is busy; try again", {"Retry-After": "1"})
        self.length, self._bytes = self.length + 1, self._bytes + size
        try:
            yield
        finally:
            self.length, self._bytes = self.length - 1, self._bytes - size

    async def compute(self, work: Callable[[], T], abandoned: Callable[[], Awaitable[bool]]) -> T:
        async with self._turn:
            if await abandoned():
                raise ClientDisconnect
            return await asyncio.wrap_future(self._pool.submit(work))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
