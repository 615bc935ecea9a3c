"""A client of the HTTP server. Its secret key never leaves this process and its folder."""

import json
import random
import ssl
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from hecompile.common import disk
from hecompile.common.disk import PathLike
from hecompile.common.extras import needing
from hecompile.common.progress import announce
from hecompile.errors import FileError, OptionError, ServiceError
from hecompile.runtime.client import Client
from hecompile.runtime.formats.key_and_ciphertext_files import Request, Response
from hecompile.runtime.formats.program_files import ClientProgram
from hecompile.runtime.formats.stored_file import StoredFile
from hecompile.runtime.http import protocol
from hecompile.runtime.interface.results import Outputs, Results
from hecompile.runtime.interface.rows import Rows, arrange
from hecompile.runtime.key_folder import SECRET_KEY

with needing("serve"):
    import httpx

P = TypeVar("P", bound=StoredFile)

_LARGEST_REPLY_BYTES = 8 << 30
_LONGEST_ERROR_BYTES = 2000
_DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
_PASSING = (408, 429, protocol.BUSY)
"""Refusals that a later attempt may not meet."""


class Connection:
    """One client's link to one server. It uploads the evaluation key whenever that is needed."""

    def __init__(
        self,
        url: str,
        keys: Client | PathLike | None = None,
        *,
        token: str | None = None,
        ca_certificate: PathLike | None = None,
        allow_http: bool = False,
        timeout: float = 600,
    ) -> None:
        """`keys` is a client, or a folder of keys, made at first use; by default, fresh keys.

        `timeout` is how many seconds to wait for an answer, or for a busy server.
        """
        if not 0 < timeout < 1e9:
            raise OptionError(f"the timeout must be a positive number of seconds, not {timeout}")
        self.url, self._timeout = url, timeout
        self._http = _session(url, token, ca_certificate, allow_http, timeout)
        self._key_was_sent = False
        try:
            program = self._download(ClientProgram, "GET", protocol.PROGRAM_ROUTE)
            self.client = _client(program, keys)
        except BaseException:
            self.close()
            raise

    def predict(self, rows: Rows) -> Outputs:
        """What the model returns. Raises `DivergenceError` if some rows have no answer."""
        return self.predicted(rows).checked()

    def predicted(self, rows: Rows) -> Results:
        inputs = self.client.program.contract.interface.inputs
        return self.client.results(self.run(self.client.encrypt_lazily(arrange(rows, inputs))))

    def run(self, request: Request | PathLike) -> Response:
        """Send the request chunk by chunk.

        Every answer is in before any can be decrypted, so that the server cannot tell from what
        follows whether one decrypted well.
        """
        request = Request.of(request)
        request.require_key(self.client.secret_key.header, self.client.secret_key.name)
        chunks = _one_ahead(request.split()) if request.header.chunks > 1 else request.split()
        blocks = (block for chunk in chunks for block in self._answer(chunk).blocks)
        return Response.to(request, blocks).spooled()

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def _answer(self, chunk: Request) -> Response:
        if not self._key_was_sent:  # Asking first saves sending a large chunk twice.
            route = protocol.KEY_ROUTE.format(key_id=chunk.header.key)
            if self._exchange("GET", route)[0] == 404:
                self._upload_key()
            self._key_was_sent = True
        response = self._download(Response, "POST", protocol.RUN_ROUTE, chunk)
        if response.header != Response.to(chunk, []).header:
            raise ServiceError(f"{self.url} answered with the response to another request")
        return response

    def _upload_key(self) -> None:
        announce("Uploading the evaluation key")
        key = self.client.evaluation_key
        self._call("PUT", protocol.KEY_ROUTE.format(key_id=key.header.key), key)

    def _download(
        self, kind: type[P], method: str, route: str, body: StoredFile | None = None
    ) -> P:
        return kind.from_bytes(self._call(method, route, body), f"the reply of {self.url}")

    def _call(self, method: str, route: str, body: StoredFile | None) -> memoryview:
        deadline, pause = time.monotonic() + self._timeout, 0.01
        while True:
            status, reply = self._exchange(method, route, body)
            if status in (200, 204):
                return reply
            lacks_key = status == protocol.UNKNOWN_KEY and route == protocol.RUN_ROUTE
            if time.monotonic() > deadline or not (lacks_key or status in _PASSING):
                raise ServiceError(f"{self.url} answered {status}: {_reason(reply)}")
            time.sleep(random.uniform(0, pause))
            pause = min(2 * pause, 2)
            if lacks_key:
                self._upload_key()

    def _exchange(
        self, method: str, route: str, body: StoredFile | None = None, may_repeat: bool = True
    ) -> tuple[int, memoryview]:
        content: dict[str, Any] = {}
        if body:
            headers = {"Content-Length": str(body.nbytes), "Content-Type": protocol.MEDIA_TYPE}
            content = {"content": body.packets(), "headers": headers}
        try:
            with self._http.stream(method, route, **content) as reply, closing(disk.Spool()) as got:
                for piece in reply.iter_raw():
                    got.write(piece)
                    if got.size > _LONGEST_ERROR_BYTES and not reply.is_success:
                        break
                    if got.size > _LARGEST_REPLY_BYTES:
                        raise ServiceError(f"the reply of {self.url} is over the limit of 8 GiB")
                return reply.status_code, got.view()
        except httpx.HTTPError as error:
            dropped = isinstance(error, _DROPPED)
            if dropped and may_repeat:  # The server may just have closed an idle connection.
                return self._exchange(method, route, body, may_repeat=False)
            raise ServiceError(
                f"no answer from {self.url}: {error or type(error).__name__}; check the address, "
                "and that `hecompile serve` runs there"
            ) from error


def _one_ahead(chunks: Iterator[Request]) -> Iterator[Request]:
    """A lazy request's next chunk is encrypted while the server works on this one."""
    following = partial(copy_context().run, next, chunks, None)
    with ThreadPoolExecutor(1, "hecompile") as pool:
        coming = pool.submit(following)
        while chunk := coming.result():
            coming = pool.submit(following)
            yield chunk


def query(url: str, rows: Rows, keys: Client | PathLike | None = None, **options: Any) -> Outputs:
    """Encrypt `rows`, have the server at `url` run them, and decrypt. See `Connection`."""
    with Connection(url, keys, **options) as connection:
        return connection.predict(rows)


def _session(
    url: str, token: str | None, ca_certificate: PathLike | None, allow_http: bool, timeout: float
) -> httpx.Client:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise OptionError(f"{url!r} is not a URL: {error}") from error
    if address.scheme not in ("http", "https") or not address.host:
        raise OptionError(f"{url!r} is not a URL like http://127.0.0.1:8000")
    is_local, authorization = protocol.is_loopback(address.host), protocol.authorization(token)
    if authorization and address.scheme == "http" and not (is_local or allow_http):
        raise OptionError(
            f"the token would cross the network to {address.host} unencrypted; use https, or pass "
            "--allow-http on a network that you trust"
        )
    # Loading the system's authorities is slow, and a context with none trusts nobody.
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if address.scheme == "https":
        with disk.explaining(f"load the certificate {ca_certificate}"):
            trust = ssl.create_default_context(cafile=ca_certificate)
    headers = {"Accept-Encoding": "identity"}
    return httpx.Client(
        base_url=address,
        headers={**headers, "Authorization": authorization} if authorization else headers,
        verify=trust,
        timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
        trust_env=not is_local,
    )


def _client(program: ClientProgram, keys: Client | PathLike | None) -> Client:
    if isinstance(keys, Client):
        keys.secret_key.require_program(program)
        return keys
    if keys is None:
        return Client(program)
    if Path(keys).is_file():
        raise FileError(f"{keys} is a file; name the folder that holds {SECRET_KEY}")
    if not Path(keys, SECRET_KEY).exists():
        client = Client(program)
        client.save_keys(keys)
        return client
    return Client.with_keys(program, keys)


def _reason(reply: memoryview) -> str:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(bytes(reply))["error"])
    return "it does not look like a hecompile server; check the address"
