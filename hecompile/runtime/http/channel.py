"""HTTP calls from a client to one server: TLS, the token, retries and limits."""

import json
import random
import ssl
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from hecompile.common import disk
from hecompile.common.disk import PathLike
from hecompile.common.extras import needing
from hecompile.common.progress import track
from hecompile.errors import OptionError, ServiceError
from hecompile.runtime.formats.key_and_ciphertext_files import Request
from hecompile.runtime.formats.stored_file import StoredFile
from hecompile.runtime.http import protocol

with needing("serve"):
    import httpx

F = TypeVar("F", bound=StoredFile)

_PACKET_BYTES = 1 << 20
_LARGEST_REPLY_BYTES = 8 << 30
_LONGEST_ERROR_BYTES = 2000
_DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
_PASSING = (408, 429, protocol.BUSY)
"""Refusals that a later attempt may not meet."""


class ReplacedError(ServiceError):
    """The server has moved on from the version that a request or a key was made for."""


@dataclass(frozen=True)
class Reply:
    """What a server answered. A refusal that is about versions has named the newest."""

    status: int
    content: memoryview
    is_about_versions: bool


class Channel:
    """A pool of connections to one server. It may be used from several threads."""

    def __init__(
        self,
        url: str,
        authorization: str | None,
        ca_certificate: PathLike | None,
        allow_http: bool,
        timeout: float,
    ) -> None:
        if not 0 < timeout < 1e9:
            raise OptionError(f"the timeout must be a positive number of seconds, not {timeout}")
        self.url, self._timeout = url, timeout
        self._http = _session(url, authorization, ca_certificate, allow_http, timeout)

    def close(self) -> None:
        self._http.close()

    def as_file(self, kind: type[F], content: memoryview) -> F:
        return kind.from_bytes(content, f"the reply of {self.url}")

    def call(
        self,
        method: str,
        route: str,
        body: StoredFile | None = None,
        upload_key: Callable[[], None] | None = None,
    ) -> memoryview:
        """The content of the answer, after waiting out a busy server and sending a key it lacks."""
        deadline, pause = time.monotonic() + self._timeout, 0.01
        while (reply := self.exchange(method, route, body)).status not in (200, 204):
            problem = f"{self.url} answered {reply.status}: {reason_in(reply.content)}"
            lacks_key = upload_key and reply.status == protocol.UNKNOWN_KEY
            if not (lacks_key or reply.status in _PASSING):
                raise (ReplacedError if reply.is_about_versions else ServiceError)(problem)
            if time.monotonic() > deadline:
                raise ServiceError(f"{problem} (for {self._timeout:g} s, which --timeout raises)")
            time.sleep(random.uniform(0, pause))
            pause = min(2 * pause, 2)
            if upload_key and lacks_key:
                upload_key()
        return reply.content

    def exchange(
        self, method: str, route: str, body: StoredFile | None = None, may_repeat: bool = True
    ) -> Reply:
        """One request and its reply, whatever the status."""
        content: dict[str, Any] = {}
        if body:
            size, packets = body.nbytes, body.packets(_PACKET_BYTES)
            if not isinstance(body, Request):
                packets = track(packets, f"Uploading the {body.kind}", -(-size // _PACKET_BYTES))
            headers = {"Content-Length": str(size), "Content-Type": protocol.MEDIA_TYPE}
            content = {"content": packets, "headers": headers}
        try:
            with self._http.stream(method, route, **content) as reply, closing(disk.Spool()) as got:
                for piece in reply.iter_raw():
                    got.write(piece)
                    if got.size > _LONGEST_ERROR_BYTES and not reply.is_success:
                        break
                    if got.size > _LARGEST_REPLY_BYTES:
                        raise ServiceError(f"the reply of {self.url} is over the limit of 8 GiB")
                return Reply(reply.status_code, got.view(), protocol.NEWEST_HEADER in reply.headers)
        except (httpx.ReadTimeout, httpx.WriteTimeout) as error:
            raise ServiceError(
                f"{self.url} was reached, but did not answer within {self._timeout:g} s; if the "
                "program is slow or the server busy, raise --timeout"
            ) from error
        except httpx.HTTPError as error:
            dropped = isinstance(error, _DROPPED)
            if dropped and may_repeat:  # The server may just have closed an idle connection.
                return self.exchange(method, route, body, may_repeat=False)
            raise ServiceError(
                f"no answer from {self.url}: {error or type(error).__name__}; check the address, "
                "and that `hecompile serve` runs there"
            ) from error


def _session(
    url: str,
    authorization: str | None,
    ca_certificate: PathLike | None,
    allow_http: bool,
    timeout: float,
) -> httpx.Client:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise OptionError(f"{url!r} is not a URL: {error}") from error
    if address.scheme not in ("http", "https") or not address.host:
        raise OptionError(f"{url!r} is not a URL like http://127.0.0.1:8000")
    is_local = protocol.is_loopback(address.host)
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
    try:
        return httpx.Client(
            base_url=address,
            headers={**headers, "Authorization": authorization} if authorization else headers,
            verify=trust,
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
            trust_env=not is_local,
        )
    except (ImportError, ValueError, httpx.InvalidURL) as error:
        # httpx's own message may quote the proxy's password.
        raise ServiceError(
            "cannot use the proxy that ALL_PROXY, HTTPS_PROXY or HTTP_PROXY names. It must start "
            "with http://, https:// or socks5://, and SOCKS needs `pip install socksio`; or unset "
            "the variable, in upper and lower case"
        ) from error


def reason_in(reply: memoryview) -> str:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(bytes(reply))["error"])
    return "it does not look like a hecompile server; check the address"
