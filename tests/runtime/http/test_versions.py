"""Replacing the model under running clients."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hecompile
from hecompile import Connection, OptionError, ServiceError, cli
from hecompile.common.progress import listening
from hecompile.runtime.http import service as service_module
from hecompile.runtime.http import versions as versions_module
from tests.support import deployed
from tests.support.deployed import assert_right, id_of, rows
from tests.support.http import metric, post, serving, until


@pytest.fixture(autouse=True)
def brisk_chores(monkeypatch):
    monkeypatch.setattr(service_module, "_SECONDS_BETWEEN_CHORES", 0.02)


@pytest.fixture
def first():
    return deployed.program()


@pytest.fixture
def second():
    """It has the parameters of `first`."""
    return deployed.version(1)


@pytest.fixture
def third():
    """It needs other keys."""
    return deployed.version(2, security=192)


def shift_of(version):
    known = [
        deployed.program(),
        deployed.version(1),
        deployed.version(2, security=192),
        deployed.version(3),
    ]
    return list(map(id_of, known)).index(version)


def assert_answers(connection, program, x=None):
    x = rows(2) if x is None else x
    results = connection.predicted(x)
    assert results.version == connection.version == id_of(program)
    assert_right(results.checked() - shift_of(results.version), x)


def secret_keys(folder):
    return {path: path.read_bytes() for path in folder.rglob("secret.key")}


def test_clients_follow_the_newest_and_keep_the_keys_of_each(first, second, third, tmp_path):
    with serving(first) as service, Connection(service.url, tmp_path) as connection:
        assert_answers(connection, first)
        before = secret_keys(tmp_path)
        assert service.load(second) == id_of(second)
        assert_answers(connection, second)
        assert (metric(service, "key_uploads_total"), secret_keys(tmp_path)) == (1, before)

        service.load(third)
        assert_answers(connection, third)
        both = secret_keys(tmp_path)
        assert len(both) == 2 and before.items() < both.items()

        service.retire(id_of(third))
        with Connection(service.url, tmp_path) as later:
            assert_answers(later, second)
        assert_answers(connection, second)
        assert (metric(service, "key_uploads_total"), secret_keys(tmp_path)) == (2, both)
        until(lambda: metric(service, "keys") == 1)
    third.save(tmp_path / "third")
    by_hand = hecompile.Client.load(tmp_path / "third/client.hec", tmp_path)
    assert by_hand.secret_key.to_bytes() == (tmp_path / "2/secret.key").read_bytes()


def test_a_server_that_restarts_with_another_model_is_followed(first, third):
    with serving(first) as service:
        connection = Connection(service.url)
        assert_answers(connection, first)
        stale = connection.client.encrypt(rows(1))
    with connection, hecompile.Service(third, port=int(service.url.rpartition(":")[2])):
        with pytest.raises(ServiceError, match="encrypt the rows again"):
            connection.run(stale)
        assert_answers(connection, third)


def test_a_version_with_other_inputs_is_followed(first):
    with serving(first) as service, Connection(service.url) as connection:
        service.load(deployed.two_owners())
        age, pay = rows(2, 2), rows(2, 2, seed=1)
        found = connection.predict({"age": age, "pay": pay})
        np.testing.assert_allclose(found, (age + pay) * pay, atol=0.02)
        with pytest.raises(hecompile.InputError):
            connection.predict(rows(1))


def test_a_pinned_client_stays_and_keeps_its_version_from_eviction(first, second, third):
    with (
        serving(first, second, max_versions=2) as service,
        Connection(service.url, version=id_of(first)[:8]) as pinned,
    ):
        assert_answers(pinned, first)
        service.load(third)
        assert service.versions == [id_of(first), id_of(third)]
        assert_answers(pinned, first)
        service.retire(id_of(first))
        with pytest.raises(ServiceError, match=id_of(third)[:8]):
            pinned.predict(rows(1))
        with pytest.raises(ServiceError, match="another program"):
            Connection(service.url, version=id_of(first))
        with pytest.raises(OptionError, match="only version"):
            service.retire(id_of(third))
        with pytest.raises(OptionError, match="8 or more"):
            Connection(service.url, version="v2")


@pytest.mark.parametrize("max_versions", [1, 2])
def test_one_version_answers_all_of_a_call_that_a_new_one_interrupts(first, second, max_versions):
    def replace_midway(label, done, total):
        if (label, done) == ("Asking", 1):
            service.load(second)

    with (
        serving(first, max_versions=max_versions) as service,
        Connection(service.url) as connection,
    ):
        with listening(replace_midway):
            answering = first if max_versions == 2 else second
            assert_answers(connection, answering, deployed.chunks_of_rows(3))
        assert_answers(connection, second)


def test_every_answer_is_right_for_its_version_while_the_model_is_replaced(
    first, second, third, monkeypatch
):
    monkeypatch.setattr(versions_module, "_LEAST_IDLE_SECONDS", 0)
    seen, done = set(), threading.Event()

    def ask(seed):
        with Connection(service.url) as connection:
            while not done.is_set():
                x = rows(1, seed=(seed := seed + 10))
                results = connection.predicted(x)
                assert_right(results.checked() - shift_of(results.version), x)
                seen.add((seed % 10, results.version))

    def all_have_seen(version):
        return any(c.done() for c in clients) or all((n, version) in seen for n in range(4))

    with serving(first) as service, ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(ask, seed) for seed in range(4)]
        try:
            for program in (first, third, second, deployed.version(3)):
                version = service.load(program)
                until(lambda version=version: all_have_seen(version))
        finally:
            done.set()
        for client in clients:
            client.result()
        assert len(seen) == 16
        *replaced, _ = service._deployment.versions.held
        until(lambda: not any(version._loaded() for version in replaced))


def test_only_the_administrator_may_change_the_versions(first, second):
    with pytest.raises(OptionError, match="must differ"):
        serving(token="sesame", admin_token="sesame")
    with serving() as service:
        reply = post(f"{service.url}/v1/versions", content=second.server_program.to_bytes())
        assert reply.status_code == 403
    with serving(first, token="sesame", admin_token="root") as service:
        for change in [{"program": second}, {"retire": id_of(first)}]:
            with pytest.raises(ServiceError, match="403"):
                hecompile.deploy(service.url, admin_token="sesame", **change)
        assert service.versions == [id_of(first)]
        versions = hecompile.deploy(service.url, second, retire=id_of(first), admin_token="root")
        assert versions == [id_of(second)]
        damaged = second.server_program.to_bytes()[:-9]
        headers = {"Authorization": "Bearer root"}
        assert (
            post(f"{service.url}/v1/versions", content=damaged, headers=headers).status_code == 400
        )
        with Connection(service.url, token="sesame") as connection:
            assert_answers(connection, second)


def test_a_watched_file_is_loaded_when_it_is_whole(first, second, tmp_path, caplog):
    first.save(tmp_path)
    second.save(tmp_path / "next")
    with serving(tmp_path, watch=True) as service, Connection(service.url) as connection:
        (tmp_path / "server.hec").write_bytes(b"")  # in place, as `cp` begins
        until(lambda: "cut short" in caplog.text)
        assert_answers(connection, first)
        shutil.copy(tmp_path / "next/server.hec", tmp_path)
        until(lambda: len(service.versions) == 2)
        assert_answers(connection, second)


def test_the_commands(first, second, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HECOMPILE_ADMIN_TOKEN", "root")
    second.save("next")
    np.save("x.npy", rows(2))
    with serving(first) as service:
        assert cli.run(f"deploy {service.url} next --json".split()) == 0
        assert json.loads(capsys.readouterr().out)["versions"] == [id_of(first), id_of(second)]
        for option, program in [("", second), (f"--version {id_of(first)}", first)]:
            assert cli.run(f"query {service.url} x.npy --keys k -o y.npy {option}".split()) == 0
            assert f"version {id_of(program)[:8]}" in capsys.readouterr().err
            assert_right(np.load("y.npy") - shift_of(id_of(program)), rows(2))
