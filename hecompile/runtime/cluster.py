"""A request's chunks, spread over Dask workers. Only the bytes of our own files travel."""

import asyncio
import secrets
import time
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from hecompile.errors import ServiceError
from hecompile.runtime.arrays import Arrays
from hecompile.runtime.disk import Spool
from hecompile.runtime.extras import needing
from hecompile.runtime.halves import ServerHalf
from hecompile.runtime.parcels import EvaluationKey, Request, Response
from hecompile.runtime.progress import announce
from hecompile.runtime.server import Server

with needing("cluster"):
    import dask
    import distributed

_CONNECT_SECONDS = 10
_SECONDS_WITHOUT_WORKERS = 60
_ATTEMPTS = 10
_PACKET_BYTES = 64 << 20
_JOBS_ON_A_WORKER = 4
"""A sender that is killed cannot tidy up, so a worker forgets all but its latest jobs."""


@dataclass
class _Task:
    chunk: Request
    future: Any
    attempts: int = 1


class Cluster:
    """Each worker gets the program and the key once; one that joins or restarts, when it asks."""

    def __init__(
        self, address: str, program: ServerHalf, key: EvaluationKey, device: str, threads: int
    ) -> None:
        self._address, self._parcels, self._machine = address, (program, key), (device, threads)
        self._job = secrets.token_hex(8)
        with self._explaining():
            self._dask = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
            disconnect = weakref.finalize(self, _disconnect, self._dask, self._job)
            try:
                self._prepare_workers()
            except BaseException:
                disconnect()
                raise

    def answer(self, chunks: Iterator[Request]) -> Iterator[Arrays]:
        """In order, with only enough chunks under way to keep every worker busy."""
        tasks: deque[_Task] = deque()
        for chunk in chunks:
            with self._explaining():
                tasks.append(_Task(chunk, self._submit(chunk)))
                while len(tasks) > 2 * sum(self._workers().values()):
                    yield self._finish(tasks)
        while tasks:
            with self._explaining():
                yield self._finish(tasks)

    def _submit(self, chunk: Request) -> Any:
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
            return self._dask.submit(_answer, self._job, chunk.to_bytes(), pure=False)

    def _finish(self, tasks: deque[_Task]) -> Arrays:
        task = tasks.popleft()
        while (answer := self._wait(task.future)) is None:
            if task.attempts == _ATTEMPTS:
                raise ServiceError("workers keep restarting or are shared by too many jobs")
            self._prepare_workers()
            # An unprepared worker turns down whatever it gets, so later chunks are waiting too.
            for other in [task, *tasks]:
                if other.future.done() and other.future.result() is None:
                    other.future, other.attempts = self._submit(other.chunk), other.attempts + 1
        (block,) = Response.from_bytes(answer, "a worker's response").blocks
        return block

    def _wait(self, future: Any) -> Any:
        while True:
            try:
                return future.result(timeout=2)
            except TimeoutError:
                self._workers()

    def _workers(self) -> dict[str, int]:
        """The threads of each worker, once there is one."""
        deadline = time.monotonic() + _SECONDS_WITHOUT_WORKERS
        while not (workers := self._dask.nthreads()):
            if time.monotonic() > deadline:
                raise ServiceError(
                    f"the cluster has no worker; start one with: dask worker {self._address}"
                )
            announce("Waiting for a Dask worker")
            time.sleep(0.2)
        return dict(workers)

    def _prepare_workers(self) -> None:
        prepared = self._on(list(self._workers()), _is_prepared)
        workers = [worker for worker, is_prepared in prepared.items() if not is_prepared]
        if not workers:
            return
        announce("Sending the program and the key to the workers")
        # Another thread may be preparing the same workers.
        upload = secrets.token_hex(8)
        for parcel in self._parcels:
            for packet in parcel.packets(_PACKET_BYTES):
                workers = list(self._on(workers, _receive, upload, parcel.kind, packet))
        self._on(workers, _prepare, upload, *self._machine)

    def _on(self, workers: list[str], function: Any, *arguments: Any) -> dict[str, Any]:
        """What `function` returns on each of `workers` that is still alive."""
        if not workers:
            return {}
        replies = self._dask.run(
            function, self._job, *arguments, workers=workers, on_error="return"
        )
        alive = {name: reply for name, reply in replies.items() if not isinstance(reply, OSError)}
        for reply in alive.values():
            if isinstance(reply, Exception):
                raise reply
        return alive

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except distributed.KilledWorker as error:
            raise ServiceError(
                "one chunk ended every worker that tried it; give the workers more memory"
            ) from error
        except ImportError as error:
            raise ServiceError(f"install this hecompile on every worker: {error}") from error
        except (OSError, ValueError, RuntimeError, CancelledError) as error:
            raise ServiceError(
                f"cannot use the cluster at {self._address}: {error}; check that "
                "`dask scheduler` runs there, with the same version of Dask"
            ) from error


def _disconnect(client: Any, job: str) -> None:
    with suppress(Exception):
        if client.status == "running":
            client.run(_forget, job, on_error="ignore")
        client.close()


# The rest runs on the workers.

_uploads: dict[tuple[str, str, str], Spool] = {}
_servers: dict[str, Server] = {}


def _is_prepared(job: str) -> bool:
    return job in _servers


def _receive(job: str, upload: str, kind: str, packet: bytes) -> None:
    _uploads.setdefault((job, upload, kind), Spool()).write(packet)


async def _prepare(job: str, upload: str, device: str, threads: int) -> None:
    """In a thread, since a worker whose event loop stalls is taken for dead."""

    def received(kind: str) -> memoryview:
        with closing(_uploads.pop((job, upload, kind))) as spool:
            return spool.view()

    def start() -> Server:
        program = ServerHalf.from_bytes(received(ServerHalf.kind))
        key = EvaluationKey.from_bytes(received(EvaluationKey.kind))
        return Server(program, key, device, threads)

    _servers[job] = await asyncio.to_thread(start)
    for old in list(_servers)[:-_JOBS_ON_A_WORKER]:
        _forget(old)


def _answer(job: str, chunk: bytes) -> bytes | None:
    server = _servers.get(job)
    return server.run(Request.from_bytes(chunk)).to_bytes() if server else None


def _forget(job: str) -> None:
    _servers.pop(job, None)
    for name in [name for name in _uploads if name[0] == job]:
        _uploads.pop(name).close()
