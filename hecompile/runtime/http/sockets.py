"""Opening a two-party channel from either side, under the server's rules for tokens and TLS."""

import json
import secrets
import socket
import ssl
import time
from contextlib import ExitStack, suppress
from http import HTTPStatus
from typing import Self
from urllib.parse import urlsplit

from hecompile.common import disk
from hecompile.common.disk import PathLike
from hecompile.common.extras import needing
from hecompile.crypto.twoparty.channel import FRAME_BYTES, Channel, ClosedError
from hecompile.errors import OptionError, ServiceError
from hecompile.runtime.http import protocol
from hecompile.runtime.http.settings import Settings
from hecompile.runtime.http.socket_channel import SocketChannel

with needing("parties"):
    from websockets.client import ClientProtocol
    from websockets.exceptions import InvalidURI
    from websockets.http11 import Request, Response
    from websockets.server import ServerProtocol
    from websockets.uri import parse_uri

_HANDSHAKE_SECONDS = 10
_SECONDS_BETWEEN_TRIES = 0.05


class RefusedError(ServiceError):
    """The other side answered the handshake with an HTTP `status`."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def connect(
    url: str,
    route: str = "/",
    *,
    token: str | None = None,
    ca_certificate: PathLike | None = None,
    allow_http: bool = False,
    timeout: float = 600,
    patience: float = 0,
) -> Channel:
    """A channel to `route` at an http or https `url`, which has `patience` seconds to come up."""
    _check_timeout(timeout)
    try:
        if not url.startswith(("http://", "https://")):
            raise ValueError
        address = parse_uri("ws" + url.removeprefix("http").rstrip("/") + route)
    except (InvalidURI, ValueError) as error:
        raise OptionError(f"{url!r} is not a URL like http://127.0.0.1:8000") from error
    if not (address.secure or allow_http or protocol.is_loopback(address.host)):
        raise OptionError(
            f"the messages would cross the network to {address.host} unencrypted; use https, or "
            "pass --allow-http on a network that you trust"
        )
    client = ClientProtocol(address, max_size=FRAME_BYTES)
    request = client.connect()
    if authorization := protocol.authorization(token):
        request.headers["Authorization"] = authorization
    with disk.explaining(f"load the certificate {ca_certificate}"):
        trust = ssl.create_default_context(cafile=ca_certificate) if address.secure else None
    try:
        connection = _reach(address.host, address.port, time.monotonic() + patience)
        if trust:
            connection = trust.wrap_socket(connection, server_hostname=address.host)
    except OSError as error:
        raise ServiceError(
            f"no answer from {url}: {error}; check the address, and that the other party listens"
        ) from error
    with ExitStack() as failing:
        channel = failing.enter_context(SocketChannel(connection, client, timeout))
        client.send_request(request)
        try:
            channel.flush()
            response = channel.next_event(time.monotonic() + timeout)
        except ClosedError as error:
            raise ServiceError(
                f"no answer from {url}: {error}; check http against https"
            ) from error
        assert isinstance(response, Response)
        if client.handshake_exc:
            status = response.status_code
            raise RefusedError(f"{url} answered {status}: {_reason(response)}", status)
        failing.pop_all()
    return channel


def _reach(host: str, port: int, deadline: float) -> socket.socket:
    while True:
        try:
            connection = socket.create_connection((host, port), _HANDSHAKE_SECONDS)
            # A port that is tried often enough can be given to the caller, who then meets itself.
            if connection.getsockname() != connection.getpeername():
                return connection
            connection.close()
        except (ConnectionError, TimeoutError):
            if time.monotonic() >= deadline:
                raise
        time.sleep(_SECONDS_BETWEEN_TRIES)


def _reason(response: Response) -> str:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(response.body)["error"])[:500]
    return "it refused the connection; check the address and the token"


def _check_timeout(timeout: float) -> None:
    if not 0 < timeout < 1e6:
        raise OptionError(f"the timeout must be a positive number of seconds, not {timeout}")


class Listener:
    """A port on which one party waits for the other. Strangers are turned away meanwhile."""

    def __init__(
        self,
        port: int,
        host: str = "127.0.0.1",
        *,
        token: str | None = None,
        certificate: PathLike | None = None,
        private_key: PathLike | None = None,
        allow_http: bool = False,
        timeout: float = 600,
    ) -> None:
        """A `port` of 0 takes any free one. `timeout` bounds the wait for each message."""
        Settings(
            host=host, port=port, token=token, certificate=certificate, private_key=private_key
        )
        _check_timeout(timeout)
        if not (certificate or allow_http or protocol.is_loopback(host)):
            raise OptionError(
                f"other machines can reach {host!r}, so it needs TLS: give --certificate and "
                "--private-key, or --allow-http behind a proxy or on a network that you trust"
            )
        self._authorization, self._timeout = protocol.authorization(token), timeout
        self._tls: ssl.SSLContext | None = None
        if certificate:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            with disk.explaining(f"load the TLS certificate {certificate} and its PEM key"):
                self._tls.load_cert_chain(certificate, private_key)
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family)
        except OSError as error:
            raise ServiceError(
                f"cannot listen on {host} port {port}: {error.strerror}; try another port or --host"
            ) from error
        name = f"[{host}]" if ":" in host else host
        self.url = f"{'https' if certificate else 'http'}://{name}:{self._socket.getsockname()[1]}"

    def accept(self) -> Channel:
        """Wait, for as long as it takes, until a party with the right token connects."""
        while True:
            connection = self._socket.accept()[0]
            with suppress(OSError, ServiceError), ExitStack() as failing:
                failing.enter_context(connection).settimeout(_HANDSHAKE_SECONDS)
                if self._tls:
                    connection = self._tls.wrap_socket(connection, server_side=True)
                # Any web page may open a socket to loopback, but its browser names an origin.
                server = ServerProtocol(origins=[None], max_size=FRAME_BYTES)
                channel = failing.enter_context(SocketChannel(connection, server, self._timeout))
                request = channel.next_event(time.monotonic() + _HANDSHAKE_SECONDS)
                assert isinstance(request, Request)
                response = self._response(server, request)
                server.send_response(response)
                channel.flush()
                if response.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
                    failing.pop_all()
                    return channel

    def _response(self, server: ServerProtocol, request: Request) -> Response:
        given, host = (",".join(request.headers.get_all(h)) for h in ("Authorization", "Host"))
        if self._authorization:
            if secrets.compare_digest(given.encode(errors="replace"), self._authorization.encode()):
                return server.accept(request)
            problem = f"the token is missing or wrong; set {protocol.TOKEN_VARIABLE}"
            return server.reject(HTTPStatus.UNAUTHORIZED, json.dumps({"error": problem}))
        with suppress(ValueError):
            if protocol.is_loopback(urlsplit(f"//{host}").hostname or ""):
                return server.accept(request)
        problem = "without a token, the listener answers only to localhost and loopback addresses"
        return server.reject(HTTPStatus.FORBIDDEN, json.dumps({"error": problem}))

    def close(self) -> None:
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()
