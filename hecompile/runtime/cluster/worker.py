"""What a Dask worker does for a `Cluster`. A job is one program and one key."""

import asyncio
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from hecompile.common.disk import Spool
from hecompile.runtime.formats.key_and_ciphertext_files import EvaluationKey, Request, Response
from hecompile.runtime.formats.program_files import ServerProgram
from hecompile.runtime.local import LocalEngine

_JOBS_ON_A_WORKER = 4
"""A sender that is killed cannot tidy up, so a worker forgets all but its latest jobs."""

_uploads: dict[tuple[str, str], Spool] = {}
_engines: dict[str, LocalEngine] = {}


def has(job: str) -> bool:
    """Whether this worker is ready to answer for `job`."""
    return job in _engines


def receive(job: str, kind: str, packet: bytes) -> None:
    """Take the next packet of the job's program or key."""
    _uploads.setdefault((job, kind), Spool()).write(packet)


async def load(job: str, device: str, threads: int) -> None:
    """Load what was received, in a thread: a worker whose event loop stalls is taken for dead."""

    def received(kind: str) -> memoryview:
        with closing(_uploads.pop((job, kind))) as spool:
            return spool.view()

    def start() -> LocalEngine:
        program = ServerProgram.from_bytes(received(ServerProgram.kind))
        key = EvaluationKey.from_bytes(received(EvaluationKey.kind))
        return LocalEngine(program, key, device, threads)

    _engines[job] = await asyncio.to_thread(start)
    for old in list(_engines)[:-_JOBS_ON_A_WORKER]:
        forget(old)


def answer(job: str, part: NDArray[np.uint8]) -> bytes | None:
    """The response to part of a request, or None if this worker has forgotten the job."""
    if not (engine := _engines.get(job)):
        return None
    request = Request.from_bytes(part.data)
    return Response.to(request, engine.answer(request, final=False)).to_bytes()


def forget(job: str) -> None:
    _engines.pop(job, None)
    for name in [name for name in _uploads if name[0] == job]:
        _uploads.pop(name).close()
