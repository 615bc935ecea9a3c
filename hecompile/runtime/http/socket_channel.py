"""A two-party channel on a WebSocket, in the caller's own thread.

Both parties often send a lot at once. So a send that cannot go on reads meanwhile, into a backlog
of limited size. No other thread takes part, which keeps a round trip short.
"""

import selectors
import socket
import ssl
import time
from collections import deque
from contextlib import suppress

from hecompile.common.extras import needing
from hecompile.crypto.twoparty.channel import FRAME_BYTES, Channel, ClosedError
from hecompile.errors import ServiceError

with needing("parties"):
    from websockets.frames import CloseCode, Frame, Opcode
    from websockets.protocol import Event, Protocol, State

BACKLOG_BYTES = 2 << 30
"""The most that may arrive before it is asked for."""
_EVENT_BYTES = 200  # what holding even an empty frame costs
_READ_BYTES = 1 << 18
_SECONDS_TO_CLOSE = 2
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class SocketChannel(Channel):
    """`sockets.connect` and `sockets.Listener` make these."""

    def __init__(self, connection: socket.socket, protocol: Protocol, timeout: float) -> None:
        super().__init__()
        self.timeout = timeout
        """The seconds for which one frame may be awaited."""
        self._socket, self._protocol = connection, protocol
        self._events, self._backlog = deque[Event](), 0
        self._has_ended = False
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._selector = selectors.DefaultSelector()
        self._selector.register(connection, selectors.EVENT_READ)

    def put(self, frame: bytes) -> None:
        if self._protocol.state is not State.OPEN or self._has_ended:
            raise self._ending()
        self._protocol.send_binary(frame)
        self.flush()

    def get(self) -> bytes:
        deadline, message = time.monotonic() + self.timeout, b""
        while True:
            frame = self.next_event(deadline)
            assert isinstance(frame, Frame)
            if frame.opcode is Opcode.CLOSE:
                raise self._ending()
            if frame.opcode not in (Opcode.PING, Opcode.PONG):
                message += frame.data  # A proxy may cut a message into fragments.
                if frame.fin:
                    return message

    def next_event(self, deadline: float) -> Event:
        """The other side's handshake, or one of its frames."""
        while not self._events:
            if self._has_ended:
                raise self._ending()
            if self._read():
                with suppress(ClosedError):  # What has arrived still counts.
                    self.flush()  # Pings and a close are answered.
            else:
                self._wait(selectors.EVENT_READ, deadline)
        self._backlog -= _size(self._events[0])
        return self._events.popleft()

    def flush(self) -> None:
        """Send all that the protocol has ready."""
        deadline = time.monotonic() + self.timeout
        for piece in self._protocol.data_to_send():
            data = memoryview(piece)
            while data:
                try:
                    data = data[self._socket.send(data) :]
                except _NOT_READY:
                    if self._has_ended:
                        raise self._ending() from None
                    if not self._read():
                        self._wait(selectors.EVENT_READ | selectors.EVENT_WRITE, deadline)
                except OSError as error:
                    while not self._has_ended and self._read():  # It may have said why.
                        pass
                    raise self._ending() from error

    def close(self) -> None:
        if self._socket.fileno() < 0:
            return
        self.timeout = min(self.timeout, _SECONDS_TO_CLOSE)
        with suppress(ServiceError):
            if self._protocol.state is State.OPEN:
                self._protocol.send_close(CloseCode.NORMAL_CLOSURE)
                self.flush()
                # Closing with unread data would reset the connection, and lose our last message.
                deadline = time.monotonic() + self.timeout
                while not self._protocol.close_rcvd:
                    self.next_event(deadline)
        self._has_ended = True
        self._events.clear()
        self._selector.close()
        self._socket.close()

    def _read(self) -> bool:
        """Take in what has arrived. False if nothing has."""
        try:
            data = self._socket.recv(_READ_BYTES)
        except _NOT_READY:
            return False
        except OSError:
            data = b""
        if data:
            self._protocol.receive_data(data)
        else:
            self._protocol.receive_eof()
        protocol = self._protocol
        causes = (protocol.handshake_exc, protocol.parser_exc, protocol.close_rcvd)
        self._has_ended = not data or any(causes)
        for event in protocol.events_received():
            self._events.append(event)
            self._backlog += _size(event)
        if self._backlog > BACKLOG_BYTES:
            self._has_ended = True
            raise ServiceError(f"the other party is over {BACKLOG_BYTES:,} bytes ahead of this one")
        return True

    def _wait(self, events: int, deadline: float) -> None:
        self._selector.modify(self._socket, events)
        if (left := deadline - time.monotonic()) <= 0 or not self._selector.select(left):
            raise ClosedError(
                f"the other party did not answer within {self.timeout:g} s; if it is only slow, "
                "raise --timeout"
            )

    def _ending(self) -> ClosedError:
        received, sent = self._protocol.close_rcvd, self._protocol.close_sent
        if received and received.reason:
            return ClosedError(f"the other party stopped: {received.reason}")
        if sent and sent.code == CloseCode.MESSAGE_TOO_BIG:
            return ClosedError(f"the other party sent a frame of over {FRAME_BYTES:,} bytes")
        return ClosedError("the connection to the other party has ended")


def _size(event: Event) -> int:
    return _EVENT_BYTES + (len(event.data) if isinstance(event, Frame) else 0)
