"""The server's side: the model, computed on ciphertexts. It never holds a secret key."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from hecompile.common.disk import PathLike
from hecompile.common.progress import track
from hecompile.common.resources import available_cores
from hecompile.errors import FileError, InputError, OptionError
from hecompile.runtime.formats.key_and_ciphertext_files import EvaluationKey, Request, Response
from hecompile.runtime.formats.program_files import ServerProgram
from hecompile.runtime.local import LocalEngine
from hecompile.runtime.schemes.protocol import NEEDS_CONNECTION

if TYPE_CHECKING:
    from hecompile.runtime.cluster.dispatch import Cluster

Requests = Request | PathLike | list[Request] | list[PathLike]
"""A request or its file; or a list of them that each hold other inputs of the same rows."""


def check_machine(device: str, threads: int | None) -> None:
    if device not in ("cpu", "cuda"):
        raise OptionError(f"the device must be 'cpu' or 'cuda', not {device!r}")
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 1024):
        raise OptionError(f"threads must be a whole number from 1 to 1024, not {threads!r}")


class Server:
    """Runs one program for the holder of one key. `run` may be called from several threads."""

    def __init__(
        self,
        program: ServerProgram,
        evaluation_key: EvaluationKey | PathLike,
        device: str = "cpu",
        threads: int | None = None,
        cluster: str | None = None,
    ) -> None:
        """`cluster` is the address of a Dask scheduler, whose workers then do the work.

        `threads` defaults to the cores available, and on a cluster to one for each chunk.
        """
        check_machine(device, threads)
        if program.is_interactive:
            raise OptionError(NEEDS_CONNECTION)
        key = EvaluationKey.of(evaluation_key)
        key.require_program(program)
        self.program, self._key_header, self._key_name = program, key.header, key.name
        self._engine: LocalEngine | Cluster
        if cluster is None:
            self._engine = LocalEngine(program, key, device, threads or available_cores())
        else:
            from hecompile.runtime.cluster import dispatch as dask

            self._engine = dask.Cluster(cluster, program, key, device, threads or 1)

    @classmethod
    def load(
        cls,
        path: PathLike,
        evaluation_key: EvaluationKey | PathLike,
        device: str = "cpu",
        threads: int | None = None,
        cluster: str | None = None,
    ) -> Self:
        """The server of the server.hec at `path`."""
        return cls(ServerProgram.load(path), evaluation_key, device, threads, cluster)

    def run(self, request: Requests) -> Response:
        """The encrypted outputs for a request, in memory."""
        response = self.run_lazily(request)
        return Response(response.header, list(response.blocks))

    def run_lazily(self, request: Requests, final: bool = False) -> Response:
        """A response that can be saved or decrypted once, in the memory of one chunk.

        `final` says that no request will follow, which saves the time and memory of keeping
        encoded weights for one.
        """
        parts = list(map(Request.of, request if isinstance(request, list) else [request]))
        for part in parts:
            part.require_program(self.program)
            part.require_key(self._key_header, self._key_name)
        self._require_each_input_once(parts)
        whole = Request.joined(parts)
        answers = self._engine.answer(whole, final)
        return Response.to(whole, track(answers, "Running", whole.header.chunks))

    def close(self) -> None:
        """Leave the cluster, if there is one. Dropping the server does the same."""
        self._engine.close()

    def _require_each_input_once(self, parts: Sequence[Request]) -> None:
        sources = {step.name: step.source for step in self.program.contract.interface.head}
        given = [name for part in parts for name in part.header.inputs]
        if sorted(given) == sorted(sources):
            return
        if absent := sorted({source for name, source in sources.items() if name not in given}):
            raise InputError(f"no request holds the inputs {absent}; run every owner's together")
        if not set(given) <= set(sources):
            raise FileError("a request holds inputs that the program lacks; encrypt it again")
        repeated = sorted({source for name, source in sources.items() if given.count(name) > 1})
        raise InputError(
            f"several requests hold the inputs {repeated}. Requests that run together hold "
            "different inputs of the same rows; run other rows separately"
        )
