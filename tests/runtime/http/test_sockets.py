"""Two-party channels over WebSocket, between listeners and clients that the tests start."""

import datetime
import ipaddress
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import fastapi
import pytest
import uvicorn
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect as plain_connect

from hecompile.crypto.twoparty.channel import FRAME_BYTES, ClosedError
from hecompile.errors import InputError, OptionError, ServiceError
from hecompile.runtime.http import socket_channel
from hecompile.runtime.http.socket_route import UVICORN_OPTIONS, run_on_socket
from hecompile.runtime.http.sockets import Listener, connect

LARGE = bytes(range(256)) * 160_000


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("HECOMPILE_TOKEN", raising=False)


@pytest.fixture
def pem(tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(names, False).sign(key, hashes.SHA256())
    text, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private = key.private_bytes(text, form, serialization.NoEncryption())
    (tmp_path / "both.pem").write_bytes(certificate.public_bytes(text) + private)
    return tmp_path / "both.pem"


@contextmanager
def listening(role, **options):
    def serve():
        with listener.accept() as channel:
            return role(channel)

    with Listener(0, **options) as listener, ThreadPoolExecutor(1) as pool:
        yield listener.url, pool.submit(serve)


@pytest.mark.parametrize("has_tls", [False, True])
def test_both_sides_may_send_much_at_once(pem, has_tls):
    with listening(lambda c: c.exchange(LARGE), certificate=pem if has_tls else None) as (url, got):
        with connect(url, ca_certificate=pem) as channel:
            assert channel.exchange(LARGE[::-1]) == LARGE
        assert got.result() == LARGE[::-1]


def test_strangers_are_turned_away_and_the_listener_waits_on(pem):
    with listening(lambda c: c.receive(2), token="right", certificate=pem) as (url, got):
        with pytest.raises(ServiceError, match="401: the token is missing or wrong"):
            connect(url, token="wrong", ca_certificate=pem)
        with pytest.raises(ServiceError, match="CERTIFICATE_VERIFY_FAILED"):
            connect(url, token="right")
        with pytest.raises(ServiceError, match="http against https"):
            connect(url.replace("https", "http"), token="right")
        with connect(url, token="right", ca_certificate=pem) as channel:
            channel.send(b"hi")
        assert got.result() == b"hi"


def test_web_pages_and_oversized_frames_are_refused():
    with listening(lambda channel: channel.receive(1)) as (url, got):
        with pytest.raises(InvalidStatus, match="403"):
            plain_connect("ws" + url[4:], origin="http://localhost", proxy=None).close()
        with connect(url) as channel:
            channel.put(bytes(FRAME_BYTES + 1))
        with pytest.raises(ClosedError, match="a frame of over"):
            got.result()


def test_silence_and_a_flood_end_the_exchange(monkeypatch):
    monkeypatch.setattr(socket_channel, "BACKLOG_BYTES", FRAME_BYTES)
    with listening(lambda channel: channel.receive(1), timeout=0.1) as (url, got), connect(url):
        assert "did not answer within 0.1 s" in str(got.exception())
    with listening(lambda channel: channel.send(LARGE)) as (url, got):
        with connect(url) as channel, pytest.raises(ServiceError) as ours:
            channel.send(LARGE)
        assert "bytes ahead" in f"{ours.value} {got.exception()}"


def test_beyond_loopback_needs_a_token_and_tls(monkeypatch):
    for opener in ("create_server", "create_connection"):
        monkeypatch.setattr(socket, opener, lambda *_, **__: pytest.fail("a socket was opened"))
    with pytest.raises(OptionError, match="needs a token"):
        Listener(0, "partner.invalid")
    with pytest.raises(OptionError, match="needs TLS"):
        Listener(0, "partner.invalid", token="secret")
    with pytest.raises(OptionError, match="unencrypted"):
        connect("http://partner.invalid")
    with pytest.raises(OptionError, match="not a URL"):
        connect("127.0.0.1:8000")


def test_a_route_serves_a_role_and_tells_its_errors():
    app, ended = fastapi.FastAPI(), threading.Event()

    def role(channel):
        try:
            if channel.receive(1) == b"?":
                raise InputError("no such thing")
            channel.send(channel.exchange(LARGE)[:3])
        finally:
            ended.set()

    @app.websocket("/talk")
    async def talk(websocket: fastapi.WebSocket):
        await run_on_socket(websocket, role, 60)

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, **UVICORN_OPTIONS))
    with socket.create_server(("127.0.0.1", 0)) as port, ThreadPoolExecutor(1) as pool:
        pool.submit(server.run, [port])
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        try:
            connect(url, "/talk").close()
            assert ended.wait(30)
            with (
                connect(url, "/talk") as channel,
                pytest.raises(ClosedError, match="no such thing"),
            ):
                channel.exchange(b"?")
            with connect(url, "/talk") as channel:
                channel.send(b"!")
                assert (channel.exchange(LARGE), channel.receive(3)) == (LARGE, LARGE[:3])
        finally:
            server.should_exit = True
