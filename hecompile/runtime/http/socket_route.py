"""A two-party channel on a FastAPI WebSocket route, for a party that runs in a thread."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

import fastapi
from fastapi.concurrency import run_in_threadpool

from hecompile.crypto.twoparty.channel import FRAME_BYTES, Channel, ClosedError
from hecompile.errors import Error

UVICORN_OPTIONS = {
    "ws": "websockets-sansio",
    "ws_max_size": FRAME_BYTES,
    "ws_per_message_deflate": False,
    "ws_ping_interval": None,  # A client that computes, or rests, does not answer pings.
}
"""The keywords of `uvicorn.Config` that such a route needs."""

_FRAMES_AHEAD = 32  # in each direction, after which the one that is ahead has to wait
_SECONDS_BETWEEN_LOOKS = 0.002
_NORMAL, _REFUSED, _FAULT = 1000, 1008, 1011
_REASON_BYTES = 123


class _RouteChannel(Channel):
    def __init__(self, timeout: float) -> None:
        super().__init__()
        self.inbox, self.outbox = SimpleQueue[bytes | None](), asyncio.Queue[bytes | None]()
        self.room, self.has_ended = threading.Semaphore(_FRAMES_AHEAD), False
        self._loop, self._timeout = asyncio.get_running_loop(), timeout

    def put(self, frame: bytes) -> None:
        if self.has_ended or not self.room.acquire(timeout=self._timeout):
            raise ClosedError("the client has stopped reading")
        self._loop.call_soon_threadsafe(self.outbox.put_nowait, frame)

    def get(self) -> bytes:
        try:
            frame = self.inbox.get(timeout=self._timeout)
        except Empty:
            raise ClosedError(f"the client was silent for {self._timeout:g} s") from None
        if frame is None:
            self.inbox.put(None)
            raise ClosedError("the client has gone")
        return frame

    def close(self) -> None:
        self.has_ended = True
        self.inbox.put(None)
        self.room.release()


async def run_on_socket(
    socket: fastapi.WebSocket, role: Callable[[Channel], object], timeout: float
) -> None:
    """Accept a socket whose token has been checked, run `role` on it in a thread, and close it.

    An `Error` ends only this exchange, and the client is told its message. `timeout` bounds each
    wait for the client.
    """
    if "origin" in socket.headers:  # Any web page may open a socket to loopback.
        await socket.close(_REFUSED)
        return
    await socket.accept()
    channel, code, reason = _RouteChannel(timeout), _NORMAL, ""
    reading = asyncio.create_task(_read(socket, channel))
    writing = asyncio.create_task(_write(socket, channel))
    try:
        await run_in_threadpool(role, channel)
    except Error as error:
        code, reason = _REFUSED, str(error)
    except BaseException:
        code, reason = _FAULT, "the server failed; its log has the cause"
        raise
    finally:
        channel.close()
        channel.outbox.put_nowait(None)
        with suppress(TimeoutError, RuntimeError, fastapi.WebSocketDisconnect):
            async with asyncio.timeout(timeout):
                await writing
                await socket.close(code, reason.encode()[:_REASON_BYTES].decode(errors="ignore"))
        reading.cancel()


async def _read(socket: fastapi.WebSocket, channel: _RouteChannel) -> None:
    try:
        while (frame := (await socket.receive()).get("bytes")) and len(frame) <= FRAME_BYTES:
            channel.inbox.put(frame)
            while channel.inbox.qsize() > _FRAMES_AHEAD:
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
    finally:
        channel.close()


async def _write(socket: fastapi.WebSocket, channel: _RouteChannel) -> None:
    try:
        while (frame := await channel.outbox.get()) is not None:
            await socket.send_bytes(frame)
            channel.room.release()
    finally:
        channel.close()
