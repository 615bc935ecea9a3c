"""Real servers on loopback, under real encryption."""

import datetime
import ipaddress
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import hecompile
from hecompile import Connection, OptionError, Service, ServiceError, cli
from hecompile.runtime.formats import container, records
from tests.support import deployed
from tests.support.deployed import COMMAND, assert_right, rows
from tests.support.http import get, metric, post, serving, until


def half_a_request(service, length=1000):
    link = socket.create_connection(("127.0.0.1", httpx.URL(service.url).port), timeout=20)
    link.sendall(
        b"POST /v1/run HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\nx" % length
    )
    return link


def test_a_key_is_uploaded_once_and_kept_in_its_folder(tmp_path):
    x = deployed.chunks_of_rows(3)
    with serving() as service:
        for _ in range(2):
            assert_right(hecompile.query(service.url, x, tmp_path / "keys"), x)
        assert metric(service, "key_uploads_total") == 1
        assert metric(service, "rows_total") == 2 * len(x)
        handed_out = get(f"{service.url}/v1/client.hec").content
    assert handed_out == deployed.program().server_program.client_program.to_bytes()


def test_clients_that_outnumber_the_keys_and_the_queue_all_get_right_answers():
    def ask(seed):
        with Connection(service.url) as connection:
            for turn in range(3):
                x = rows(1, seed=10 * seed + turn)
                assert_right(connection.predict(x), x)

    with serving(max_keys=2, max_queue=1) as service, ThreadPoolExecutor(4) as pool:
        list(pool.map(ask, range(4)))
        assert metric(service, "keys") == 2
        assert metric(service, "key_evictions_total") >= 2


def test_an_evicted_key_is_uploaded_again_unasked():
    with serving(max_keys=1) as service, Connection(service.url) as first:
        first.predict(rows(1))
        hecompile.query(service.url, rows(1))
        assert_right(first.predict(rows(1)), rows(1))
        assert metric(service, "key_uploads_total") == 3


def test_overload_gets_503_and_a_client_that_hangs_up_harms_nobody(caplog):
    with serving(max_queue=1) as service:
        with half_a_request(service), half_a_request(service):
            until(lambda: metric(service, "backlog") == 2)
            refused = post(f"{service.url}/v1/run", content=b"x")
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert get(f"{service.url}/health").json() == {"status": "ok"}
            with pytest.raises(ServiceError, match="busy"):
                hecompile.query(service.url, rows(1), timeout=1)
        assert_right(hecompile.query(service.url, rows(1)), rows(1))
        until(lambda: metric(service, "backlog") == 0)
    assert not [record for record in caplog.records if record.exc_info]


def test_a_stalled_body_loses_its_place():
    with serving(idle_seconds=0.1) as service, half_a_request(service) as link:
        assert link.recv(100).startswith(b"HTTP/1.1 408")


def test_a_body_over_the_limit_is_refused():
    with serving(max_body_bytes=10_000) as service:
        with half_a_request(service, 10**12) as link:
            assert link.recv(100).startswith(b"HTTP/1.1 413")
        undeclared = iter([bytes(6000)] * 2)
        assert post(f"{service.url}/v1/run", content=undeclared).status_code == 413
        with pytest.raises(ServiceError, match="--max-body"):
            hecompile.query(service.url, rows(1))


def test_wrong_bodies_get_a_reason():
    client, other = deployed.program().client(), deployed.two_owners().client()
    request, key = client.encrypt(rows(1)).to_bytes(), client.evaluation_key
    key_route = f"/v1/keys/{key.header.key}"
    with serving() as service, httpx.Client(base_url=service.url) as http:
        assert http.post("/v1/run", content=request).status_code == 428
        assert http.put(key_route, content=key.to_bytes()).status_code == 204
        for method, route, body, message in [
            ("PUT", key_route, client.secret_key.to_bytes(), "must stay with the client"),
            ("PUT", "/v1/keys/another", key.to_bytes(), "id"),
            ("POST", "/v1/run", b"", "cut short"),
            ("POST", "/v1/run", request[:-1], "cut short"),
            ("POST", "/v1/run", request[:900] + request[901:] + b"x", "damaged"),
            ("POST", "/v1/run", other.encrypt({"age": rows(1, 2)}).to_bytes(), "another program"),
        ]:
            reply = http.request(method, route, content=body)
            assert reply.status_code == 400 and message in reply.json()["error"]
        answer = hecompile.Response.from_bytes(http.post("/v1/run", content=request).content)
    assert_right(client.decrypt(answer), rows(1))


@pytest.mark.parametrize(
    "change",
    [
        {"kind": "\ud800"},
        {"program": "\ud800"},
        {"key": "../\x00"},
        {"inputs": ["\ud800"]},
        {"inputs": []},
        {"\ud800": 1},
        {"rows": 2**52, "rows_per_chunk": 2**52},
        {"rows": 2**52},
        {"rows": 2**70},
        {"rows": 0},
        {"rows": True},
        {"notes": 2**15},
        {"version": [1]},
    ],
    ids=ascii,
)
def test_a_header_with_absurd_counts_or_bad_text_gets_400(change, ready):
    service, request = ready
    header, before = records.store(request.header).meta | change, metric(service, "rows_total")
    body = b"".join(container.encode(header, request.blocks))
    reply = post(f"{service.url}/v1/run", content=body)
    assert reply.status_code == 400 and reply.json()["error"]
    assert metric(service, "rows_total") == before


@pytest.fixture(scope="module")
def ready():
    """A server that holds the key of a request, and the request."""
    with serving() as service, Connection(service.url) as connection:
        connection.predict(rows(1))
        yield service, connection.client.encrypt(rows(1))


def test_a_connection_that_sends_no_whole_request_is_closed():
    health = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with serving(idle_seconds=1) as service, ExitStack() as stack:
        address = ("127.0.0.1", httpx.URL(service.url).port)
        links = [stack.enter_context(socket.create_connection(address, 20)) for _ in range(3)]
        links[1].sendall(health[:20])
        links[2].sendall(health)
        assert links[2].recv(12) == b"HTTP/1.1 200"
        links[2].sendall(health[:20])
        for link in links:
            while link.recv(1000):
                pass
        until(lambda: not service._server.server_state.connections)


def test_a_slow_run_names_the_timeout_and_outlasts_the_idle_limit(monkeypatch):
    run = hecompile.Server.run_lazily
    with serving(idle_seconds=1) as service, Connection(service.url) as patient:
        patient.predict(rows(1))
        monkeypatch.setattr(hecompile.Server, "run_lazily", lambda *a: time.sleep(1.2) or run(*a))
        assert_right(patient.predict(rows(1)), rows(1))
        assert metric(service, "rows_total") == 2
        with pytest.raises(ServiceError, match=r"was reached.* 0.5 s.*--timeout"):
            hecompile.query(service.url, rows(1), patient.client, timeout=0.5)


@pytest.mark.parametrize("scheme", ["socks5", "socks4", "socks"])
def test_a_socks_proxy_that_cannot_be_used_is_explained(scheme, ready, monkeypatch):
    url = ready[0].url
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.delenv("no_proxy")
    monkeypatch.setenv("all_proxy", url.replace("http://", f"{scheme}://me:sesame@"))
    Connection(url).close()  # Loopback needs no proxy.
    monkeypatch.setattr("hecompile.runtime.http.protocol.is_loopback", lambda host: False)
    with pytest.raises(ServiceError, match="ALL_PROXY") as raised:
        Connection(url)
    assert "sesame" not in str(raised.value)


def test_nothing_is_decrypted_until_everything_is_sent(monkeypatch):
    x = deployed.chunks_of_rows(3)
    with serving() as service, Connection(service.url) as connection:
        monkeypatch.setattr(connection.client._holder, "decrypt", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            connection.predict(x)
        assert metric(service, "rows_total") == len(x)


def test_a_token_is_needed_beyond_loopback_and_is_checked():
    with pytest.raises(OptionError, match="needs a token"):
        serving(host="0.0.0.0")
    with serving(token="sesame") as service:
        assert get(f"{service.url}/health").status_code == 200
        assert get(f"{service.url}/metrics").status_code == 401
        for token in (None, "sesame!"):
            with pytest.raises(ServiceError, match="401"):
                Connection(service.url, token=token)
        assert_right(hecompile.query(service.url, rows(1), token="sesame"), rows(1))


def test_a_token_is_not_sent_to_another_machine_in_the_clear(monkeypatch):
    with serving(token="sesame") as service:
        monkeypatch.setattr("hecompile.runtime.http.protocol.is_loopback", lambda host: False)
        with pytest.raises(OptionError, match="unencrypted"):
            Connection(service.url, token="sesame")
        Connection(service.url, token="sesame", allow_http=True).close()


def test_without_a_token_only_loopback_names_are_answered():
    with serving() as service:
        reply = get(f"{service.url}/v1/client.hec", headers={"Host": "page.invalid"})
        assert reply.status_code == 403


def test_a_taken_port_and_a_stopped_server_are_explained():
    with serving() as service:
        connection = Connection(service.url)
        with pytest.raises(ServiceError, match="another --port"):
            Service(deployed.program(), port=httpx.URL(service.url).port)
    with connection, pytest.raises(ServiceError, match="no answer from"):
        connection.predict(rows(1))


def test_stopping_finishes_the_request_under_way(monkeypatch):
    entered, run = threading.Event(), hecompile.Server.run_lazily

    def run_once_stopping(server, request):
        entered.set()
        until(lambda: service._server.should_exit)
        return run(server, request)

    monkeypatch.setattr(hecompile.Server, "run_lazily", run_once_stopping)
    with ThreadPoolExecutor(1) as pool:
        with serving() as service:
            answer = pool.submit(hecompile.query, service.url, rows(1))
            assert entered.wait(30)
        assert_right(answer.result(), rows(1))


def self_signed(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(
        draft.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem)
    )
    path.with_suffix(".key").write_bytes(secret)


def test_the_commands_over_tls_with_a_token_and_a_clean_stop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HECOMPILE_TOKEN", "sesame")
    deployed.program().server_program.save("server.hec")
    self_signed(tmp_path / "tls.pem")
    np.save("x.npy", rows(2))
    line = "serve server.hec --port 0 --certificate tls.pem --private-key tls.key"
    with subprocess.Popen([*COMMAND, *line.split()], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1]
            with pytest.raises(ServiceError, match="CERTIFICATE_VERIFY_FAILED"):
                Connection(url)
            query = f"query {url} x.npy --keys keys --ca-certificate tls.pem -o y.npy"
            assert cli.run(query.split()) == 0
        finally:
            server.send_signal(signal.SIGTERM)
        assert (server.wait(30), server.stderr.read()) == (0, "")
    assert_right(np.load("y.npy"), rows(2))
