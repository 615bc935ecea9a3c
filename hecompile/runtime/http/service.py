"""Running the HTTP server, in the foreground or beside other work."""

import os
import socket
import threading
import time
from pathlib import Path
from typing import Any, Self

from hecompile.common import disk
from hecompile.common.disk import PathLike
from hecompile.common.extras import needing
from hecompile.errors import ServiceError
from hecompile.runtime.formats.program_files import ServerProgram
from hecompile.runtime.http.settings import Settings
from hecompile.runtime.program import SERVER_FILE, Program

with needing("serve"):
    import uvicorn

    from hecompile.runtime.http.app import create_app

_MOST_CONNECTIONS = 512


class Service:
    """An HTTP server for one program. In a `with` block it runs in the background."""

    def __init__(self, program: Program | PathLike, **settings: Any) -> None:
        """`program` may be a server.hec or its folder. `settings` are those of `Settings`."""
        chosen = Settings(**settings)
        if isinstance(program, Program):
            half = program.half
        else:
            half = ServerProgram.load(
                Path(program, SERVER_FILE) if os.path.isdir(program) else program
            )
        config = uvicorn.Config(
            create_app(half, chosen),
            ssl_certfile=chosen.certificate,
            ssl_keyfile=chosen.private_key and os.fspath(chosen.private_key),
            limit_concurrency=_MOST_CONNECTIONS + chosen.workers + chosen.max_queue,
            timeout_keep_alive=max(1, round(chosen.idle_seconds)),
            timeout_graceful_shutdown=round(
                chosen.idle_seconds + 4 * half.report.estimated_seconds
            ),
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
        )
        with disk.explaining(f"load the TLS certificate {chosen.certificate} and its PEM key"):
            config.load()
        self._server = uvicorn.Server(config)
        self._socket = _listen(chosen.host, chosen.port)
        self._thread = threading.Thread(target=self.run, name="hecompile-http", daemon=True)
        host = f"[{chosen.host}]" if ":" in chosen.host else chosen.host
        scheme = "https" if chosen.certificate else "http"
        self.url = f"{scheme}://{host}:{self._socket.getsockname()[1]}"

    def run(self) -> None:
        """Serve until `stop`, SIGINT or SIGTERM, and then finish the requests under way."""
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True
        if self._thread.is_alive():
            self._thread.join()

    def __enter__(self) -> Self:
        self._thread.start()
        while self._thread.is_alive() and not self._server.started:
            time.sleep(0.005)
        return self

    def __exit__(self, *failure: object) -> None:
        self.stop()


def serve(program: Program | PathLike, **settings: Any) -> None:
    """Serve `program` over HTTP until the process is interrupted."""
    Service(program, **settings).run()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise ServiceError(
            f"cannot listen on {host} port {port}: {error.strerror}; try another --port or --host"
        ) from error
    # Connections inherit this. Without it a small response waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
