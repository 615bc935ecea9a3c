"""The routes of the HTTP server."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from urllib.parse import urlsplit

import fastapi
import prometheus_client
import psutil
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hecompile.common.disk import Spool
from hecompile.common.resources import available_cores
from hecompile.errors import Error, FileError, ResourceError
from hecompile.runtime.formats.container import Reader
from hecompile.runtime.formats.key_and_ciphertext_files import EvaluationKey, Request
from hecompile.runtime.formats.program_files import ServerProgram
from hecompile.runtime.http import protocol
from hecompile.runtime.http.backlog import Backlog, Keys
from hecompile.runtime.http.metrics import Metrics
from hecompile.runtime.http.settings import Settings
from hecompile.runtime.server import Server

_LEAST_BYTES_A_SECOND = 16 << 10
_HUNG_UP = 499


def create_app(program: ServerProgram, settings: Settings) -> ASGIApp:
    routes = _Routes(program, settings)

    @asynccontextmanager
    async def lifespan(app: fastapi.FastAPI) -> AsyncIterator[None]:
        with closing(routes.backlog):
            yield

    app = fastapi.FastAPI(openapi_url=None, lifespan=lifespan)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.report_metrics)
    app.get(protocol.PROGRAM_ROUTE)(routes.client_program)
    app.get(protocol.KEY_ROUTE)(routes.find_key)
    app.put(protocol.KEY_ROUTE)(routes.upload_key)
    app.post(protocol.RUN_ROUTE)(routes.run)
    for failure in (HTTPException, Error, MemoryError, ClientDisconnect):
        app.add_exception_handler(failure, _explain)
    return _Gate(app, protocol.authorization(settings.token), routes.metrics)


class _Routes:
    def __init__(self, program: ServerProgram, settings: Settings) -> None:
        self.program, self.settings = program, settings
        self.threads = settings.threads or max(1, available_cores() // settings.workers)
        _ = program.server_scheme  # A broken program fails now, not at the first request.
        self.client_file = program.client_program.to_bytes()

        report = program.report
        self.key_limit = settings.max_body_bytes or 2 * report.evaluation_key_bytes + (1 << 20)
        self.request_limit = settings.max_body_bytes or max(3 * report.request_bytes, 64 << 20)
        fitting = psutil.virtual_memory().available // (8 * self.key_limit)
        self.keys = Keys(settings.max_keys or min(max(fitting, 1), 32))
        self.backlog = Backlog(settings.workers, settings.max_queue)
        self.metrics = Metrics(self.keys.__len__, lambda: self.backlog.length)

    async def health(self) -> JSONResponse:
        return JSONResponse({"status": "ok"})

    async def report_metrics(self) -> fastapi.Response:
        text = prometheus_client.generate_latest(self.metrics.registry)
        return fastapi.Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def client_program(self) -> fastapi.Response:
        return fastapi.Response(self.client_file, media_type=protocol.MEDIA_TYPE)

    async def find_key(self, key_id: str) -> fastapi.Response:
        return fastapi.Response(status_code=204 if self.keys.get(key_id) else 404)

    async def upload_key(self, key_id: str, call: fastapi.Request) -> fastapi.Response:
        def start() -> Server:
            key = EvaluationKey.from_bytes(body, "the upload")
            if key.header.key != key_id:
                raise FileError("the key's id is not the one in the path; see `hecompile inspect`")
            return Server(self.program, key, self.settings.device, self.threads)

        with self.backlog.place():
            body = await self._body(call, self.key_limit)
            server = await self.backlog.compute(start, call.is_disconnected)
        self.metrics.uploads.inc()
        self.metrics.evictions.inc(self.keys.add(key_id, server))
        return fastapi.Response(status_code=204)

    async def run(self, call: fastapi.Request) -> fastapi.Response:
        def answer(server: Server) -> bytes:
            with self.metrics.run_seconds.time():
                return server.run_lazily(Request.from_bytes(body)).to_bytes()

        with self.backlog.place():
            body = await self._body(call, self.request_limit)
            reader = Reader(body, "the request")
            header = Request.accept_header(reader)
            Request(header, reader).require_program(self.program)
            if not (server := self.keys.get(header.key)):
                raise HTTPException(protocol.UNKNOWN_KEY, "upload the request's evaluation key")
            response = await self.backlog.compute(lambda: answer(server), call.is_disconnected)
        self.metrics.rows.inc(header.rows)
        return fastapi.Response(response, media_type=protocol.MEDIA_TYPE)

    async def _body(self, call: fastapi.Request, limit: int) -> memoryview:
        def require_within_limit(size: int) -> None:
            if size > limit:
                raise HTTPException(
                    413, f"the body is over the limit of {limit:,} bytes; see serve --max-body"
                )

        require_within_limit(int(call.headers.get("content-length", 0)))
        now, idle = asyncio.get_running_loop().time, self.settings.idle_seconds
        started = now()
        try:
            with closing(Spool()) as spool:
                async with asyncio.timeout(idle) as timeout:
                    async for piece in call.stream():
                        require_within_limit(spool.size + len(piece))
                        spool.write(piece)
                        earned = started + spool.size / _LEAST_BYTES_A_SECOND
                        timeout.reschedule(min(now(), earned) + idle)
                return spool.view()
        except TimeoutError as error:
            raise HTTPException(408, "the body came too slowly", {"Connection": "close"}) from error
        except FileError as error:
            raise ResourceError("the server has no scratch space left for the body") from error


async def _explain(call: fastapi.Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, ResourceError | MemoryError):
        return JSONResponse({"error": str(error) or "the server is out of memory"}, 507)
    return JSONResponse({"error": str(error)}, 400 if isinstance(error, Error) else _HUNG_UP)


class _Gate:
    """Turns strangers away before any route runs, and counts every response."""

    def __init__(self, app: ASGIApp, authorization: str | None, metrics: Metrics) -> None:
        self.app, self.authorization, self.metrics = app, authorization, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.metrics.responses.labels(message["status"]).inc()
            await send(message)

        guarded = scope["type"] == "http" and scope["path"] != "/health"
        refusal = self._refusal(fastapi.Request(scope)) if guarded else None
        await (refusal or self.app)(scope, receive, counting)

    def _refusal(self, call: fastapi.Request) -> JSONResponse | None:
        if self.authorization:
            given = call.headers.get("authorization", "")
            if secrets.compare_digest(given.encode(), self.authorization.encode()):
                return None
            problem = f"the token is missing or wrong; set {protocol.TOKEN_VARIABLE}"
            return JSONResponse({"error": problem}, 401, {"WWW-Authenticate": "Bearer"})
        # A web page can reach loopback under a name of its own, and then read the answers.
        with suppress(ValueError):
            if protocol.is_loopback(urlsplit(f"//{call.headers.get('host')}").hostname or ""):
                return None
        problem = "without a token, the server answers only to localhost and loopback addresses"
        return JSONResponse({"error": problem}, 403)
