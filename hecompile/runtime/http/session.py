"""The client's end of a hybrid program's sessions."""

import threading
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from hecompile.common.arrays import Arrays, Values
from hecompile.crypto.twoparty.channel import Channel, ClosedError
from hecompile.errors import ServiceError
from hecompile.runtime.formats.program_files import ClientProgram
from hecompile.runtime.http.channel import ReplacedError
from hecompile.runtime.http.session_protocol import BUSY, REPLACED, REQUEST, SESSION_ROUTE
from hecompile.runtime.interface.rows import count

if TYPE_CHECKING:
    from hecompile.circuits.hybrid.protocol import ClientSide

_SECONDS_WHILE_BUSY = 0.25


class Session:
    """One socket at a time, kept between calls. Threads take turns on it, chunk by chunk.

    A socket's keys and transfers live only as long as it does, so a second try shares none of them
    with the first.
    """

    def __init__(self, url: str, timeout: float, **options: Any) -> None:
        """`options` are those of `sockets.connect`."""
        self._url, self._timeout, self._options = url, timeout, options
        self._lock = threading.Lock()
        self._open: tuple[str, Channel, ClientSide] | None = None

    def outputs(
        self, program: ClientProgram, chunks: Iterable[Arrays], only_newest: bool
    ) -> Iterator[Values]:
        """The circuit's outputs for each chunk of the model's inputs."""
        for number, chunk in enumerate(chunks):
            # Once begun, a call stays with its version for as long as the server holds it.
            request = REQUEST.pack(count(chunk), only_newest and not number)
            with self._lock:
                values = self._answer(program, request, program.contract.interface.encode(chunk))
            yield values

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None

    def _answer(self, program: ClientProgram, request: bytes, inputs: Values) -> Values:
        deadline = time.monotonic() + self._timeout
        while True:
            was_open = self._open is not None
            try:
                channel, side = self._opened(program)
                channel.send(request)
                return side.compute(inputs)
            except BaseException as error:
                self.close()
                if not isinstance(error, ClosedError):
                    raise
                if str(error).endswith(REPLACED):
                    raise ReplacedError(f"{self._url}: {REPLACED}") from error
                is_busy = str(error).endswith(BUSY)
                # The server closes a socket that rests, which shows only now.
                if not (was_open or is_busy) or time.monotonic() > deadline:
                    raise ServiceError(f"{self._url} did not finish: {error}") from error
                time.sleep(_SECONDS_WHILE_BUSY * is_busy)

    def _opened(self, program: ClientProgram) -> tuple[Channel, "ClientSide"]:
        from hecompile.runtime.http.sockets import connect

        version = program.header.program
        if not self._open or self._open[0] != version:
            self.close()
            route = SESSION_ROUTE.format(version=version)
            channel = connect(self._url, route, timeout=self._timeout, **self._options)
            try:
                self._open = version, channel, program.hybrid_client.side(channel)
            except BaseException:
                channel.close()
                raise
        return self._open[1:]
