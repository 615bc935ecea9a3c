"""The server's end of a hybrid program's sessions."""

import threading
import time
from contextlib import ExitStack

import fastapi
from starlette.exceptions import HTTPException

from hecompile.crypto.twoparty.channel import Channel
from hecompile.errors import OptionError, ServiceError
from hecompile.runtime.http.access import Access
from hecompile.runtime.http.backlog import Backlog
from hecompile.runtime.http.deployment import Deployment
from hecompile.runtime.http.session_protocol import BUSY, REPLACED, REQUEST
from hecompile.runtime.http.socket_route import run_on_socket
from hecompile.runtime.http.versions import Version


class Sessions:
    """An open session has a place in the backlog, and takes a worker's turn for each chunk."""

    def __init__(self, deployment: Deployment, access: Access, backlog: Backlog) -> None:
        self._deployment, self._access, self._backlog = deployment, access, backlog
        self._turn = threading.Semaphore(deployment.settings.workers)

    async def route(self, socket: fastapi.WebSocket, version: str) -> None:
        try:
            self._access.require_client(socket)
        except HTTPException:
            await socket.close()  # Before the handshake, this is a 403.
            return
        with ExitStack() as place:
            try:
                place.enter_context(self._backlog.place(0))
            except HTTPException:
                await run_on_socket(socket, _refuse_as_busy, 1)
                return
            idle_seconds = self._deployment.settings.idle_seconds
            await run_on_socket(socket, lambda end: self._serve(end, version), idle_seconds)

    def _serve(self, channel: Channel, version_id: str) -> None:
        """Until the client leaves, falls silent or errs. All one-time material goes with it."""
        version, metrics = self._held(version_id), self._deployment.metrics
        if not (program := version.loaded()).is_interactive:
            raise OptionError("only a hybrid program has sessions")
        side = program.hybrid_server.side(channel)
        while True:
            rows, only_newest = REQUEST.unpack(channel.receive(REQUEST.size))
            self._held(version_id, only_newest)
            if not 1 <= rows <= (most := program.client_scheme.rows_per_chunk):
                raise OptionError(f"a chunk has from 1 to {most} rows, not {rows}")
            with self._turn, metrics.run_seconds.time():
                version.last_used = time.monotonic()
                side.compute(rows)
            metrics.rows.inc(rows)

    def _held(self, version_id: str, only_newest: bool = False) -> Version:
        held = self._deployment.versions.held
        for version in held[-1:] if only_newest else held:
            if version.id == version_id:
                return version
        raise ServiceError(REPLACED)


def _refuse_as_busy(channel: Channel) -> None:
    raise ServiceError(BUSY)
