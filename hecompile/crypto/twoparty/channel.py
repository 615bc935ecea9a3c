"""An ordered stream of messages between two parties, and a pair of its ends in one process."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from hecompile.errors import ServiceError

A = TypeVar("A")
B = TypeVar("B")

FRAME_BYTES = 1 << 20
"""The most that a transport carries at once. A longer message is cut into frames."""


class ClosedError(ServiceError):
    """The other party has gone, or has fallen silent."""


class Channel(ABC):
    """One party's end, for one thread. A transport supplies `put`, `get` and `close`."""

    def __init__(self) -> None:
        self.sent_bytes = self.received_bytes = 0
        self.rounds = 0
        """How often this party has turned from sending to waiting."""
        self._has_sent = False

    @abstractmethod
    def put(self, frame: bytes) -> None:
        """Send a frame, without waiting for the other party to ask for it."""

    @abstractmethod
    def get(self) -> bytes:
        """Wait for the next frame. Raises `ClosedError` if there will be none."""

    @abstractmethod
    def close(self) -> None: ...

    def send(self, message: bytes | NDArray[Any]) -> None:
        """Send a message whose length the other party knows. An empty one costs nothing."""
        if not isinstance(message, bytes):
            message = message.tobytes()
        for start in range(0, len(message), FRAME_BYTES):
            self.put(message[start : start + FRAME_BYTES])
            self._has_sent = True
        self.sent_bytes += len(message)

    def receive(self, size: int) -> bytes:
        """The next message, which must have `size` bytes."""
        frames = []
        for start in range(0, size, FRAME_BYTES):
            frames.append(self._next_frame())
            if len(frames[-1]) != (due := min(FRAME_BYTES, size - start)):
                raise _malformed(f"{len(frames[-1]):,} bytes where {due:,} were due")
        return b"".join(frames)

    def receive_array(self, kind: type[Any], count: int) -> NDArray[Any]:
        return np.frombuffer(self.receive(count * np.dtype(kind).itemsize), kind)

    def receive_short(self, limit: int = FRAME_BYTES) -> bytes:
        """The next message, of unknown length: from 1 byte to `limit`, and at most a frame."""
        if len(frame := self._next_frame()) > limit:
            raise _malformed(f"{len(frame):,} bytes where at most {limit:,} were due")
        return frame

    def exchange(self, message: bytes) -> bytes:
        """Send a message, and receive one of the same length."""
        self.send(message)
        return self.receive(len(message))

    def _next_frame(self) -> bytes:
        self.rounds += self._has_sent
        self._has_sent = False
        frame = self.get()
        self.received_bytes += len(frame)
        return frame

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()


def _malformed(what: str) -> ServiceError:
    return ServiceError(f"the other party sent {what}; both need the same version of hecompile")


class LocalChannel(Channel):
    """An end whose other end is in this process."""

    def __init__(self, inbox: SimpleQueue[bytes | None], outbox: SimpleQueue[bytes | None]) -> None:
        super().__init__()
        self._inbox, self._outbox = inbox, outbox

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        there, back = SimpleQueue[bytes | None](), SimpleQueue[bytes | None]()
        return cls(back, there), cls(there, back)

    def put(self, frame: bytes) -> None:
        self._outbox.put(frame)

    def get(self) -> bytes:
        if (frame := self._inbox.get()) is None:
            self._inbox.put(None)
            raise ClosedError("the other party has stopped")
        return frame

    def close(self) -> None:
        self._outbox.put(None)


def play_both(
    first: Callable[[Channel], A],
    second: Callable[[Channel], B],
    ends: tuple[Channel, Channel] | None = None,
) -> tuple[A, B]:
    """Run two parties in this process. If either fails, both stop, and the cause is raised.

    The `ends` stay open after a success, so that parties made on them can play again.
    """
    near, far = ends or LocalChannel.pair()

    def play(role: Callable[[Channel], Any], end: Channel) -> Any:
        try:
            return role(end)
        except BaseException:
            end.close()
            raise

    with ThreadPoolExecutor(1, "hecompile-party") as pool:
        other = pool.submit(copy_context().run, play, second, far)
        try:
            return play(first, near), other.result()
        except ClosedError:
            other.result()
            raise
