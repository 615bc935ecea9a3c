"""A request's chunks, spread over Dask workers. Only the bytes of our own files travel."""

import secrets
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from hecompile.common.arrays import Arrays
from hecompile.common.extras import needing
from hecompile.common.progress import announce
from hecompile.errors import ServiceError
from hecompile.runtime.cluster import worker as on_worker
from hecompile.runtime.formats.key_and_ciphertext_files import EvaluationKey, Request, Response
from hecompile.runtime.formats.program_files import ServerProgram

with needing("cluster"):
    import distributed

_CONNECT_SECONDS = 10
_SECONDS_WITHOUT_WORKERS = 60
_ATTEMPTS = 6
_PACKET_BYTES = 64 << 20
_TASK_BYTES = 4 << 20
"""Small chunks travel together up to this size, since each task costs Dask milliseconds."""


@dataclass(frozen=True)
class _Task:
    """Some chunks of a request, and the worker that has them."""

    part: Request
    worker: str
    future: Any


class Cluster:
    """Answers one client's requests on Dask workers.

    Each worker gets the program and the key once, even one that joins or restarts later.
    """

    def __init__(
        self, address: str, program: ServerProgram, key: EvaluationKey, device: str, threads: int
    ) -> None:
        self._address, self._files, self._machine = address, (program, key), (device, threads)
        self._most_chunks = _TASK_BYTES // program.report.request_bytes
        self._job, self._lock = secrets.token_hex(8), threading.Lock()
        self._prepared: set[str] = set()
        self._reaches_workers = True
        with self._explaining():
            self._dask: Any = distributed.Client(
                address, timeout=_CONNECT_SECONDS, set_as_default=False
            )
            self.close = weakref.finalize(self, _disconnect, self._dask, self._job)
            try:
                self._prepared_workers()
            except BaseException:
                self.close()
                raise

    def answer(self, request: Request, final: bool) -> Iterator[Arrays]:
        """The chunks' responses, in order. Only enough are under way to keep the workers busy."""
        tasks: deque[_Task] = deque()
        with self._explaining():
            fair_share = request.header.chunks // (8 * sum(self._workers().values()))
            for part in request.split(max(1, min(self._most_chunks, fair_share))):
                tasks.append(self._start(part, tasks))
                while len(tasks) >= 2 * sum(self._workers().values()):
                    yield from self._finish(tasks).blocks
            while tasks:
                yield from self._finish(tasks).blocks

    def _start(self, part: Request, others: Iterable[_Task]) -> _Task:
        """Give `part` to the least busy worker. A task has no future if it is gone or paused."""
        threads = self._prepared_workers()
        busy = Counter(task.worker for task in others if task.future and not task.future.done())
        worker = min(threads, key=lambda name: busy[name] / threads[name])
        # Dask sends and receives an array in place, but would copy `bytes`.
        content = np.concatenate([np.frombuffer(piece, np.uint8) for piece in part.pieces()])
        try:
            (data,) = self._dask.scatter(
                [content], [worker], direct=self._reaches_workers, hash=False, timeout=1
            )
        except (OSError, KeyError):
            # If the worker lives, a firewall stands before it, and the scheduler has to relay.
            self._reaches_workers &= worker not in self._workers()
            return _Task(part, worker, None)
        future = self._dask.submit(on_worker.answer, self._job, data, workers=[worker], pure=False)
        return _Task(part, worker, future)

    def _finish(self, tasks: deque[_Task]) -> Response:
        task = tasks.popleft()
        for _ in range(_ATTEMPTS):
            if (answer := self._wait(task)) is not None:
                return Response.from_bytes(answer, "a worker's response")
            self._prepared.discard(task.worker)
            task = self._start(task.part, tasks)
        raise ServiceError("one chunk ended every worker that tried it; give them more memory")

    def _wait(self, task: _Task) -> Any:
        """The task's answer, or None if its worker has died, paused or forgotten the job."""
        with suppress(CancelledError, distributed.KilledWorker):
            while task.future and (task.future.done() or task.worker in self._workers()):
                with suppress(TimeoutError):
                    return task.future.result(timeout=1)
        return None

    def _workers(self) -> dict[str, int]:
        """The threads of each running worker, after waiting for at least one.

        Dask pauses a worker that is short of memory, and gives it no data until it resumes.
        """
        deadline = time.monotonic() + _SECONDS_WITHOUT_WORKERS
        while not (workers := self._dask.sync(self._dask.scheduler.ncores_running)):
            if time.monotonic() > deadline:
                if self._dask.nthreads():
                    raise ServiceError(
                        "Dask has paused every worker for lack of memory; give them more"
                    )
                raise ServiceError(
                    f"the cluster has no worker; start one with: dask worker {self._address}"
                )
            announce("Waiting for a Dask worker")
            time.sleep(0.2)
        return dict(workers)

    def _prepared_workers(self) -> dict[str, int]:
        with self._lock:
            for _ in range(_ATTEMPTS):
                threads = self._workers()
                self._prepare([worker for worker in threads if worker not in self._prepared])
                if ready := {name: threads[name] for name in threads if name in self._prepared}:
                    return ready
        raise ServiceError("workers die on loading the program and key; give them more memory")

    def _prepare(self, workers: list[str]) -> None:
        self._prepared.update(name for name, has in self._on(workers, on_worker.has).items() if has)
        if not (workers := [name for name in workers if name not in self._prepared]):
            return
        announce("Sending the program and the key to the workers")
        workers = list(self._on(workers, on_worker.forget))
        for file in self._files:
            for packet in file.packets(_PACKET_BYTES):
                workers = list(self._on(workers, on_worker.receive, file.kind, packet))
        self._prepared.update(self._on(workers, on_worker.load, *self._machine))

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
            client.run(on_worker.forget, job, on_error="ignore")
        client.close()
