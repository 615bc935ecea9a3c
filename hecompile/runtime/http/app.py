"""The routes of the HTTP server."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing
from typing import Any

import fastapi
import prometheus_client
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hecompile.common.disk import Spool
from hecompile.common.resources import available_memory, total_memory
from hecompile.errors import Error, FileError, ResourceError
from hecompile.runtime.formats.container import Reader
from hecompile.runtime.formats.key_and_ciphertext_files import EvaluationKey, Request
from hecompile.runtime.formats.program_files import ServerProgram
from hecompile.runtime.http import protocol
from hecompile.runtime.http.access import Access
from hecompile.runtime.http.backlog import Backlog
from hecompile.runtime.http.deployment import Deployment
from hecompile.runtime.http.session_protocol import SESSION_ROUTE
from hecompile.runtime.http.session_route import Sessions
from hecompile.runtime.http.versions import UnknownVersionError

_LEAST_BYTES_A_SECOND = 16 << 10
_HUNG_UP = 499


def create_app(deployment: Deployment) -> ASGIApp:
    routes = _Routes(deployment)

    @asynccontextmanager
    async def lifespan(app: fastapi.FastAPI) -> AsyncIterator[None]:
        with closing(routes.backlog):
            yield

    app = fastapi.FastAPI(openapi_url=None, lifespan=lifespan)
    app.post(protocol.RUN_ROUTE)(routes.run)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.report_metrics)
    app.get(protocol.PROGRAM_ROUTE)(routes.client_program)
    app.get(protocol.KEY_ROUTE)(routes.find_key)
    app.put(protocol.KEY_ROUTE)(routes.upload_key)
    app.delete(protocol.KEY_ROUTE)(routes.delete_key)
    app.get(protocol.VERSIONS_ROUTE)(routes.list_versions)
    app.post(protocol.VERSIONS_ROUTE)(routes.load_version)
    app.delete(protocol.VERSION_ROUTE)(routes.retire_version)
    sessions = Sessions(deployment, routes.access, routes.backlog)
    app.websocket(SESSION_ROUTE)(sessions.route)
    for failure in (HTTPException, Error, MemoryError, ClientDisconnect):
        app.add_exception_handler(failure, routes.explain)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        """Turns strangers away before any route runs, and counts every response."""

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                deployment.metrics.responses.labels(message["status"]).inc()
            await send(message)

        respond: ASGIApp = app
        if scope["type"] == "http" and scope["path"] != "/health":
            try:
                routes.access.require_client(call := fastapi.Request(scope))
            except HTTPException as refusal:
                respond = await routes.explain(call, refusal)
        await respond(scope, receive, counting)

    return guarded


def _json(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> fastapi.Response:
    # In ASCII, since a message may quote text from a file that has no UTF-8 form.
    return fastapi.Response(json.dumps(content), status, headers, "application/json")


class _Routes:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment, self.versions, self.keys = deployment, deployment.versions, deployment.keys
        self.settings = settings = deployment.settings
        self.access = Access(settings)
        self.backlog = Backlog(settings.workers, settings.max_queue, deployment.body_bytes)
        deployment.metrics.backlog.set_function(lambda: self.backlog.length)
        self._loading = asyncio.Lock()

    async def health(self) -> fastapi.Response:
        return _json({"status": "ok"})

    async def report_metrics(self) -> fastapi.Response:
        text = prometheus_client.generate_latest(self.deployment.metrics.registry)
        return fastapi.Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def client_program(self, version: str | None = None) -> fastapi.Response:
        chosen = self.versions.newest if version is None else self.versions.find(version)
        headers = {"Cache-Control": "no-cache"}
        return fastapi.Response(chosen.client_file, 200, headers, protocol.MEDIA_TYPE)

    async def find_key(self, key_id: str) -> fastapi.Response:
        return fastapi.Response(status_code=204 if self.keys.get(key_id) else 404)

    async def upload_key(self, key_id: str, call: fastapi.Request) -> fastapi.Response:
        def add() -> None:
            key = EvaluationKey.from_bytes(body, "the upload")
            if key.header.key != key_id:
                raise FileError("the key's id is not the one in the path; see `hecompile inspect`")
            self.deployment.add_key(key)

        limit = max(version.key_limit for version in self.versions.held)
        with self.backlog.place(size := _declared_size(call, limit)):
            await asyncio.to_thread(self.deployment.make_room_for_upload, size)
            body = await self._body(call, limit)
            await self.backlog.compute(add, call.is_disconnected)
        return fastapi.Response(status_code=204)

    async def delete_key(self, key_id: str) -> fastapi.Response:
        self.keys.remove(key_id)
        return fastapi.Response(status_code=204)

    async def run(self, call: fastapi.Request) -> fastapi.Response:
        limit = max(version.request_limit for version in self.versions.held)
        with self.backlog.place(_declared_size(call, limit)):
            body = await self._body(call, limit)
            header = Request.accept_header(Reader(body, "the request"))
            version = self.versions.find(header.program)
            if protocol.ONLY_NEWEST in call.query_params and version is not self.versions.newest:
                raise HTTPException(409, "a newer version has been loaded", self._newest())
            if not (held := self.keys.get(header.key)):
                raise HTTPException(protocol.UNKNOWN_KEY, "upload the request's evaluation key")
            response = await self.backlog.compute(
                lambda: self.deployment.run(Request.from_bytes(body), held, version),
                call.is_disconnected,
            )
        return fastapi.Response(response, media_type=protocol.MEDIA_TYPE)

    async def list_versions(self) -> fastapi.Response:
        return _json({"versions": [version.id for version in self.versions.held]})

    async def load_version(self, call: fastapi.Request) -> fastapi.Response:
        def load() -> None:
            self.deployment.load(ServerProgram.from_bytes(body, "the uploaded program"))

        self.access.require_admin(call)
        async with self._loading:  # Beside the backlog, so that no request waits for it.
            limit = total_memory() // 2
            size = _declared_size(call, limit, "give the server more memory")
            await asyncio.to_thread(self.deployment.make_room_for_upload, size)
            if size > available_memory():
                raise ResourceError("the server has no memory left for the program")
            body = await self._body(call, limit)
            await asyncio.to_thread(load)
        return await self.list_versions()

    async def retire_version(self, version: str, call: fastapi.Request) -> fastapi.Response:
        self.access.require_admin(call)
        self.deployment.retire(version)
        return await self.list_versions()

    async def explain(self, call: fastapi.Request, error: Exception) -> fastapi.Response:
        if isinstance(error, HTTPException):
            return _json({"error": error.detail}, error.status_code, error.headers)
        if isinstance(error, ResourceError | MemoryError):
            return _json({"error": str(error) or "the server is out of memory"}, 507)
        headers = self._newest() if isinstance(error, UnknownVersionError) else None
        return _json({"error": str(error)}, 400 if isinstance(error, Error) else _HUNG_UP, headers)

    def _newest(self) -> dict[str, str]:
        return {protocol.NEWEST_HEADER: self.versions.newest.id}

    async def _body(self, call: fastapi.Request, limit: int) -> memoryview:
        now, idle = asyncio.get_running_loop().time, self.settings.idle_seconds
        started = now()
        try:
            with closing(Spool()) as spool:
                async with asyncio.timeout(idle) as timeout:
                    async for piece in call.stream():
                        _require_within(spool.size + len(piece), limit)
                        spool.write(piece)
                        earned = started + spool.size / _LEAST_BYTES_A_SECOND
                        timeout.reschedule(min(now(), earned) + idle)
                return spool.view()
        except TimeoutError as error:
            raise HTTPException(408, "the body came too slowly", {"Connection": "close"}) from error
        except FileError as error:
            raise ResourceError("the server has no scratch space left for the body") from error


def _declared_size(call: fastapi.Request, limit: int, advice: str = "") -> int:
    """The size of the body to come. One that is sent in chunks may be as large as the limit."""
    is_chunked = "transfer-encoding" in call.headers
    size = limit if is_chunked else int(call.headers.get("content-length", 0))
    _require_within(size, limit, advice)
    return size


def _require_within(size: int, limit: int, advice: str = "") -> None:
    if size > limit:
        advice = advice or "see serve --max-body"
        raise HTTPException(413, f"the body is over the limit of {limit:,} bytes; {advice}")
