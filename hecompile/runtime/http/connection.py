"""A client of the HTTP server. Its secret keys never leave this process and their folder."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from functools import partial
from itertools import chain, islice
from typing import Any, Self, TypeVar

from hecompile.common import disk
from hecompile.common.arrays import Arrays, Floats
from hecompile.common.disk import PathLike
from hecompile.common.progress import track
from hecompile.errors import InputError, ServiceError
from hecompile.runtime import isolation
from hecompile.runtime.client import Client, chunks_of
from hecompile.runtime.formats.key_and_ciphertext_files import Request, Response
from hecompile.runtime.formats.program_files import ClientProgram
from hecompile.runtime.http import protocol
from hecompile.runtime.http.channel import Channel, ReplacedError
from hecompile.runtime.http.keyring import Keyring
from hecompile.runtime.http.session import Session
from hecompile.runtime.interface.results import Causes, Outputs, Results, gathered
from hecompile.runtime.interface.rows import Rows, count
from hecompile.runtime.interface.steps import ModelInput

T = TypeVar("T")

_MOST_MOVES = 8
_ISOLATE = (
    "--isolate (isolate=True) finds it and answers the rest, but lets the server see that some "
    "row was unusual"
)


class Connection:
    """One client's link to one server.

    It follows the server's newest version, makes keys when a version needs others or when the old
    ones have decrypted enough, and uploads the evaluation key whenever the server lacks it.
    """

    def __init__(
        self,
        url: str,
        keys: Client | PathLike | None = None,
        *,
        version: str | None = None,
        isolate: bool = False,
        token: str | None = None,
        ca_certificate: PathLike | None = None,
        allow_http: bool = False,
        timeout: float = 600,
    ) -> None:
        """Fetch the program, and find or make keys for it.

        Args:
            keys: A client, or a folder of keys, made at first use. By default, fresh keys.
            version: The id of the only version to ask, or its first 8 or more characters.
            isolate: Whether to ask again to find the rows that voided a chunk.
            timeout: How many seconds to wait for an answer, or for a busy server.
        """
        self.url, self._isolate = url, isolate
        self._pin = None if version is None else protocol.checked_version(version)
        self._keyring, self._uploaded = Keyring(keys), ""
        authorization = protocol.authorization(token)
        self._channel = Channel(url, authorization, ca_certificate, allow_http, timeout)
        self._session = Session(
            url, timeout, token=token, ca_certificate=ca_certificate, allow_http=allow_http
        )
        try:
            self.client = self._keyring.client_for(self._fetch_program())
            """The program and the keys in use. `predict` may move on to others."""
        except BaseException:
            self.close()
            raise

    @property
    def version(self) -> str:
        """The id of the version that was asked last."""
        return self.client.program.header.program

    def predict(self, rows: Rows, isolate: bool | None = None) -> Outputs:
        """What the model returns. Raises `DivergenceError` if some rows have no answer."""
        return self.predicted(rows, isolate).checked()

    def predicted(self, rows: Rows, isolate: bool | None = None) -> Results:
        """The outputs, the rows that have none, and the one version that answered them all."""
        return self.predicted_from(lambda inputs: rows, isolate)

    def predicted_from(
        self, read: Callable[[Sequence[ModelInput]], Rows], isolate: bool | None = None
    ) -> Results:
        """`predicted`, for rows that must be read again if a new version takes other inputs."""
        inputs = None
        for _ in range(_MOST_MOVES):
            program = self.client.program
            try:
                if inputs != (wanted := program.contract.interface.inputs):
                    rows, inputs = read(wanted), wanted
                return self._results(program, rows, self._isolate if isolate is None else isolate)
            except (InputError, ReplacedError) as error:
                # Rows that this version refuses may be meant for one that has replaced it.
                if self._pin or not (self._follow(program) or isinstance(error, ReplacedError)):
                    raise
        raise ServiceError(f"{self.url} changes its version faster than it answers; try again")

    def run(self, request: Request | PathLike) -> Response:
        """Have the version that the request was made for answer it, chunk by chunk."""
        request = Request.of(request)
        client = self._keyring.holder_of(request.header.key, request.rows) or self.client
        request.require_key(client.secret_key.header, client.secret_key.name)
        chunks = _one_ahead(request.split(), request.header.chunks)
        blocks = (block for chunk in chunks for block in self._answer(client, chunk).blocks)
        try:
            return Response.to(request, blocks).spooled()
        except ReplacedError as error:
            if self._pin:
                raise
            self._follow(client.program)
            raise ServiceError(f"{error}; encrypt the rows again with connection.client") from error

    def close(self) -> None:
        self._session.close()
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def _fetch_program(self) -> ClientProgram:
        route = protocol.PROGRAM_ROUTE + (f"?version={self._pin}" if self._pin else "")
        program = self._channel.as_file(ClientProgram, self._channel.call("GET", route))
        if not program.header.program.startswith(self._pin or ""):
            raise ServiceError(f"{self.url} sent another version than {self._pin}")
        return program

    def _follow(self, old: ClientProgram) -> bool:
        """Move to the server's newest version, and say whether that is another than `old`."""
        if (program := self._fetch_program()).header.program == old.header.program:
            return False
        self.client = self._keyring.client_for(program)
        return True

    def _results(self, program: ClientProgram, rows: Rows, isolate: bool) -> Results:
        screened, size = program.screened(rows), program.client_scheme.rows_per_chunk
        total, chunks = len(screened.bad), chunks_of(screened, size)
        if program.is_interactive:
            outputs = self._session.outputs(program, chunks, only_newest=not self._pin)
            answers, causes = (
                track(outputs, "Asking", -(-total // size)),
                Causes(screened.bad, screened.message),
            )
            return Results(
                program.contract.interface, answers, total, causes, program.header.program
            )
        values = self._compute(program, chunks, total, only_newest=not self._pin)
        unclear = isolation.bystanders(values, screened.bad, size)
        if isolate:
            isolation.isolate(
                values,
                screened.rows,
                unclear,
                size,
                lambda c: self._compute(program, [c], count(c)),
            )
        causes = Causes(screened.bad, screened.message, None if isolate else unclear, _ISOLATE)
        return Results(program.contract.interface, [values], total, causes, program.header.program)

    def _compute(
        self, program: ClientProgram, chunks: Iterable[Arrays], rows: int, only_newest: bool = False
    ) -> dict[str, Floats]:
        """The circuit's outputs.

        Every answer is in before any is decrypted, so that the server cannot tell from what
        follows whether one decrypted well.
        """

        def encrypted(chunk: Arrays) -> tuple[Client, Request]:
            client = self._keyring.client_for(program, count(chunk))
            request = client.encrypt_chunks([chunk], count(chunk), chunk)
            return client, Request(request.header, list(request.blocks))

        total = -(-rows // program.client_scheme.rows_per_chunk)
        answers: list[tuple[Client, slice]] = []
        with closing(disk.Spool()) as spool:
            for client, chunk in track(_one_ahead(map(encrypted, chunks), total), "Asking", total):
                # Once begun, a call stays with its version for as long as the server holds it.
                response, start = (
                    self._answer(client, chunk, only_newest and not answers),
                    spool.size,
                )
                for piece in response.pieces():
                    spool.write(piece)
                answers.append((client, slice(start, spool.size)))
                self.client = client
                for key_id in self._keyring.release_spent():
                    self._channel.exchange("DELETE", protocol.KEY_ROUTE.format(key_id=key_id))
            content = spool.view()
        outputs = (
            client.circuit_outputs(Response.from_bytes(bytes(content[place])))
            for client, place in track(answers, "Decrypting")
        )
        return gathered(chain.from_iterable(outputs), rows)

    def _answer(self, client: Client, chunk: Request, only_newest: bool = False) -> Response:
        key_route = protocol.KEY_ROUTE.format(key_id=chunk.header.key)

        def upload_key() -> None:
            self._channel.call("PUT", key_route, client.evaluation_key)

        if self._uploaded != chunk.header.key:  # Asking first saves sending a large chunk twice.
            if self._channel.exchange("GET", key_route).status == 404:
                upload_key()
            self._uploaded = chunk.header.key
        route = protocol.RUN_ROUTE + (f"?{protocol.ONLY_NEWEST}" if only_newest else "")
        content = self._channel.call("POST", route, chunk, upload_key)
        response = self._channel.as_file(Response, content)
        if response.header != Response.to(chunk, []).header:
            raise ServiceError(f"{self.url} answered with the response to another request")
        return response


def _one_ahead(items: Iterator[T], total: int) -> Iterator[T]:
    """The next chunk is encrypted while the server works on this one."""
    if total == 1:
        yield from items
        return
    following = partial(copy_context().run, lambda: list(islice(items, 1)))
    with ThreadPoolExecutor(1, "hecompile") as pool:
        coming = pool.submit(following)
        while ready := coming.result():
            coming = pool.submit(following)
            yield from ready


def query(url: str, rows: Rows, keys: Client | PathLike | None = None, **options: Any) -> Outputs:
    """Encrypt `rows`, have the server at `url` run them, and decrypt. See `Connection`."""
    with Connection(url, keys, **options) as connection:
        return connection.predict(rows)
