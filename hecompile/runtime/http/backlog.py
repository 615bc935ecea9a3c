"""What a server holds for its clients, all of it bounded: their keys and their waiting work."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hecompile.runtime.http.protocol import BUSY
from hecompile.runtime.server import Server

T = TypeVar("T")


class Keys:
    """A server for each evaluation key. The one unused for longest makes room."""

    def __init__(self, capacity: int) -> None:
        self._servers: OrderedDict[str, Server] = OrderedDict()
        self._capacity = capacity

    def __len__(self) -> int:
        return len(self._servers)

    def get(self, key_id: str) -> Server | None:
        if key_id in self._servers:
            self._servers.move_to_end(key_id)
        return self._servers.get(key_id)

    def add(self, key_id: str, server: Server) -> int:
        """Returns how many keys were evicted. A held key is never replaced by another's upload."""
        self._servers.setdefault(key_id, server)
        if len(self._servers) <= self._capacity:
            return 0
        self._servers.popitem(last=False)
        return 1


class Backlog:
    """Used from the event loop alone, so its count needs no lock."""

    def __init__(self, workers: int, max_queue: int) -> None:
        self.length = 0
        self._capacity = workers + max_queue
        self._turn = asyncio.Semaphore(workers)
        self._pool = ThreadPoolExecutor(workers, thread_name_prefix="hecompile")

    @contextmanager
    def place(self) -> Iterator[None]:
        """Taken before a body is read, so that an overload costs no memory."""
        if self.length >= self._capacity:
            raise HTTPException(BUSY, "the server is busy; try again", {"Retry-After": "1"})
        self.length += 1
        try:
            yield
        finally:
            self.length -= 1

    async def compute(self, work: Callable[[], T], abandoned: Callable[[], Awaitable[bool]]) -> T:
        async with self._turn:
            if await abandoned():
                raise ClientDisconnect
            return await asyncio.wrap_future(self._pool.submit(work))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
