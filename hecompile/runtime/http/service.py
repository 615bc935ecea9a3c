"""Running the HTTP server, in the foreground or beside other work."""

import os
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any, Self, cast

from hecompile.common import disk
from hecompile.common.disk import PathLike
from hecompile.common.extras import needing
from hecompile.errors import OptionError, ServiceError
from hecompile.runtime.http.protocol import checked_version
from hecompile.runtime.http.settings import Settings
from hecompile.runtime.program import Program, server_file, server_path

with needing("serve"):
    import uvicorn

    from hecompile.runtime.http.app import create_app
    from hecompile.runtime.http.deployment import Deployment
    from hecompile.runtime.http.idle import ImpatientProtocol
    from hecompile.runtime.http.socket_route import UVICORN_OPTIONS
    from hecompile.runtime.http.watch import WatchedFile

_MOST_CONNECTIONS = 512
_SECONDS_BETWEEN_CHORES = 0.5

Programs = Program | PathLike | Sequence[Program | PathLike]
"""A program, its server.hec or its folder; or several versions, the newest last."""


class Service:
    """An HTTP server for a program's versions. In a `with` block it runs in the background."""

    def __init__(self, program: Programs, **settings: Any) -> None:
        """`settings` are those of `Settings`."""
        chosen = Settings(**settings)
        sources: list[Any] = list(program) if isinstance(program, list | tuple) else [program]
        if not 1 <= len(sources) <= (chosen.max_versions or len(sources)):
            raise OptionError(f"a server needs from 1 to max_versions programs, not {len(sources)}")
        self._watched = list(map(_watched, sources)) if chosen.watch else []
        files = [file.program() for file in self._watched] or list(map(server_file, sources))
        self._deployment = Deployment(files, chosen)
        config = uvicorn.Config(
            create_app(self._deployment),
            http=ImpatientProtocol,
            ssl_certfile=chosen.certificate,
            ssl_keyfile=chosen.private_key and os.fspath(chosen.private_key),
            limit_concurrency=_MOST_CONNECTIONS + chosen.workers + chosen.max_queue,
            timeout_keep_alive=max(1, round(chosen.idle_seconds)),
            log_config=None,
            access_log=False,
            server_header=False,
            **cast(Any, UVICORN_OPTIONS),
        )
        with disk.explaining(f"load the TLS certificate {chosen.certificate} and its PEM key"):
            config.load()
        self._server = uvicorn.Server(config)
        self._socket = listen(chosen.host, chosen.port)
        self._thread = threading.Thread(target=self.run, name="hecompile-http", daemon=True)
        host = f"[{chosen.host}]" if ":" in chosen.host else chosen.host
        scheme = "https" if chosen.certificate else "http"
        self.url = f"{scheme}://{host}:{self._socket.getsockname()[1]}"

    @property
    def versions(self) -> list[str]:
        """The ids of the versions that are held, the newest last."""
        return [version.id for version in self._deployment.versions.held]

    def load(self, program: Program | PathLike) -> str:
        """Make `program` the newest version, and return its id. No request is dropped."""
        return self._deployment.load(server_file(program))

    def retire(self, version: str) -> None:
        """Stop serving a version. If it was the newest, clients go back to the one before."""
        self._deployment.retire(checked_version(version))

    def run(self) -> None:
        """Serve until `stop`, SIGINT or SIGTERM, and then finish the requests under way."""
        stopped = threading.Event()
        threading.Thread(target=self._do_chores, args=[stopped], daemon=True).start()
        try:
            with self._socket:
                self._server.run([self._socket])
        finally:
            stopped.set()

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

    def _do_chores(self, stopped: threading.Event) -> None:
        deployment = self._deployment
        while not stopped.is_set():
            slowest = max(v.file.report.estimated_seconds for v in deployment.versions.held)
            grace = deployment.settings.idle_seconds + 4 * slowest
            self._server.config.timeout_graceful_shutdown = round(grace)
            for file in self._watched:
                file.poll(deployment.load)
            deployment.tidy()
            stopped.wait(_SECONDS_BETWEEN_CHORES)


def serve(program: Programs, **settings: Any) -> None:
    """Serve `program` over HTTP until the process is interrupted."""
    Service(program, **settings).run()


def _watched(source: Program | PathLike) -> WatchedFile:
    if isinstance(source, Program):
        raise OptionError("only a file can be watched; save the program and give its path")
    return WatchedFile(server_path(source))


def listen(host: str, port: int) -> socket.socket:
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
