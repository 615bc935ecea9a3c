"""Closing connections that send no request, which uvicorn would keep for ever."""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol


class ImpatientProtocol(AutoHTTPProtocol):  # type: ignore[valid-type,misc]
    """A request's head must be complete within the keep-alive time.

    uvicorn starts that clock only after a response, and stops it at the first byte.
    """

    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_head()

    def on_response_complete(self) -> None:
        self._await_head()
        super().on_response_complete()

    def connection_lost(self, error: Exception | None) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        super().connection_lost(error)

    def handle_websocket_upgrade(self, *event: Any) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        super().handle_websocket_upgrade(*event)

    def _await_head(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        self._head_timer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
