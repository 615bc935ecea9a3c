"""The coordinator's HTTP server. Members call in for their requests, so they open no port."""

import asyncio
import os
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Self

from hecompile.common import disk
from hecompile.common.disk import Bytes
from hecompile.common.extras import needing
from hecompile.crypto.rlwe import sampling
from hecompile.errors import Error, FileError, OptionError
from hecompile.federated import letters
from hecompile.federated.letters import Letter
from hecompile.federated.members import is_signed
from hecompile.runtime.http import protocol
from hecompile.runtime.http.settings import Settings

with needing("parties"):
    import fastapi
    import uvicorn
    from fastapi.responses import JSONResponse, StreamingResponse
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect

    from hecompile.runtime.http.access import Access
    from hecompile.runtime.http.idle import ImpatientProtocol
    from hecompile.runtime.http.service import listen

_GLANCE_SECONDS, _FAREWELL_SECONDS = 0.01, 0.2
_SPARE_CONNECTIONS = 256


@dataclass
class _Pending:
    """A request that awaits its reply."""

    number: int
    message: bytes
    largest_reply: int
    reply: Bytes | None = None


class Relay:
    """Carries a coordinator's requests to the members with these public `keys`, in a `with`."""

    def __init__(self, keys: Mapping[str, bytes], timeout: float = 600, **settings: Any) -> None:
        """`timeout` is the wait for each phase's replies. `settings` are the `host`, `port`,
        `token`, `certificate` and `private_key` of `Service`."""
        if not 0 < timeout < 1e9:
            raise OptionError(f"the timeout must be a positive number of seconds, not {timeout}")
        chosen = Settings(**settings)
        self._keys, self._timeout, self._session = keys, timeout, sampling.seed()
        self._pending, self._phases = dict[str, _Pending](), 0
        self._replied, self._ending = threading.Condition(), ""
        app = fastapi.FastAPI(
            openapi_url=None, dependencies=[fastapi.Depends(Access(chosen).require_client)]
        )
        app.get(letters.SESSION_ROUTE)(self._give_session)
        app.get(letters.LETTER_ROUTE)(self._give_request)
        app.put(letters.LETTER_ROUTE)(self._take_reply)
        for failure in (HTTPException, Error, ClientDisconnect):
            app.add_exception_handler(failure, _explain)
        config = uvicorn.Config(
            app,
            http=ImpatientProtocol,
            ssl_certfile=chosen.certificate,
            ssl_keyfile=chosen.private_key and os.fspath(chosen.private_key),
            limit_concurrency=2 * len(keys) + _SPARE_CONNECTIONS,
            timeout_graceful_shutdown=1,
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
        )
        with disk.explaining(f"load the TLS certificate {chosen.certificate} and its PEM key"):
            config.load()
        self._server, self._socket = uvicorn.Server(config), listen(chosen.host, chosen.port)
        self._thread = threading.Thread(target=self._server.run, args=[[self._socket]], daemon=True)
        host = f"[{chosen.host}]" if ":" in chosen.host else chosen.host
        self.url = f"http{'s' * bool(chosen.certificate)}://{host}:{self._socket.getsockname()[1]}"

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        """Tell the members who still wait how it ended."""
        self._ending = str(failure) if isinstance(failure, Error) else "it went on without you"
        if failure is not None and not isinstance(failure, Error):
            self._ending = "the coordinator was stopped"
        time.sleep(_FAREWELL_SECONDS)
        self._server.should_exit = True
        self._thread.join()
        self._socket.close()

    def exchange(self, requests: Mapping[str, bytes], largest_reply: int) -> dict[str, Bytes]:
        self._phases += 1
        asked = {name: _Pending(self._phases, m, largest_reply) for name, m in requests.items()}
        with self._replied:
            self._pending = asked
            self._replied.wait_for(
                lambda: all(pending.reply is not None for pending in asked.values()), self._timeout
            )
            self._pending = {}
            return {name: p.reply for name, p in asked.items() if p.reply is not None}

    def _admit(self, method: str, name: str, number: int, signature: str) -> None:
        signed = letters.call_digest(self._session, method, name, number)
        with suppress(KeyError, ValueError):
            if is_signed(self._keys[name], signed, bytes.fromhex(signature)):
                return
        raise HTTPException(
            403, "the members file there does not list this name and key, or the round is a new one"
        )

    async def _give_session(self) -> fastapi.Response:
        return fastapi.Response(self._session, media_type=protocol.MEDIA_TYPE)

    async def _give_request(self, name: str, number: int, signature: str) -> fastapi.Response:
        self._admit("GET", name, number, signature)
        for _ in range(round(letters.LONGEST_WAIT_SECONDS / _GLANCE_SECONDS)):
            if self._ending:
                raise HTTPException(letters.OVER, self._ending)
            pending = self._pending.get(name)
            if pending and pending.number > number and pending.reply is None:
                packets = Letter.holding(pending.number, pending.message).packets()
                return StreamingResponse(packets, media_type=protocol.MEDIA_TYPE)
            await asyncio.sleep(_GLANCE_SECONDS)
        return fastapi.Response(status_code=letters.NOTHING_YET)

    async def _take_reply(
        self, call: fastapi.Request, name: str, number: int, signature: str
    ) -> fastapi.Response:
        """A late or repeated reply is dropped. A bad one counts, so that no other is awaited."""
        self._admit("PUT", name, number, signature)
        if (pending := self._pending.get(name)) and pending.number == number:
            reply: Bytes = b""
            with closing(disk.Spool()) as spool:
                async for piece in call.stream():
                    spool.write(piece)
                    if spool.size > pending.largest_reply:
                        break
                with suppress(FileError):
                    reply = Letter.from_bytes(spool.view()).contents()[1]
            with self._replied:
                pending.reply = reply if pending.reply is None else pending.reply
                self._replied.notify()
        else:
            async for _ in call.stream():  # A sender who is cut off would only try again.
                pass
        return fastapi.Response(status_code=204)


async def _explain(call: fastapi.Request, error: Exception) -> fastapi.Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail[:1500]}, error.status_code, error.headers)
    return JSONResponse({"error": str(error)}, protocol.BUSY)
