"""No key decrypts more values than its program allows."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import hecompile
from hecompile.runtime.http.deployment import Deployment
from tests.support import deployed
from tests.support.deployed import assert_right, rows
from tests.support.http import metric, serving


def allowing(row_count):
    """The usual program, whose keys are good for that many rows."""
    decoding = deployed.program().server_program.contract.decoding
    decoding = replace(decoding, values_per_key=row_count * decoding.values_per_row)
    return deployed.rebuilt(deployed.program(), decoding=decoding)


@pytest.fixture
def rows_by_key(monkeypatch):
    """What the server saw."""
    seen, run = Counter(), Deployment.run

    def counting(self, request, *others):
        seen[request.header.key] += request.rows
        return run(self, request, *others)

    monkeypatch.setattr(Deployment, "run", counting)
    return seen


def test_the_count_lasts_across_calls_and_no_secret_key_is_overwritten(rows_by_key, tmp_path):
    secrets = {}
    with serving(allowing(3)) as service:
        for seed in range(7):
            x = rows(1, seed=seed)
            assert_right(hecompile.query(service.url, x, tmp_path), x)
            now = {path: path.read_bytes() for path in tmp_path.rglob("secret.key")}
            assert secrets.items() <= now.items()
            secrets = now
        assert metric(service, "keys") == 1
    assert list(rows_by_key.values()) == [3, 3, 1] and len(secrets) == 3
    kept = {path.parent for path in tmp_path.rglob("evaluation.key")}
    assert kept == {tmp_path, tmp_path / "3"}


@pytest.mark.parametrize("chunks_allowed", [0, 2])
def test_one_long_call_is_spread_over_several_keys(rows_by_key, chunks_allowed):
    size, x = (
        deployed.program().server_program.client_scheme.rows_per_chunk,
        deployed.chunks_of_rows(5),
    )
    x[size + 1] = np.nan
    with serving(allowing(chunks_allowed * size)) as service:
        with pytest.raises(hecompile.DivergenceError) as raised:
            hecompile.query(service.url, x)
        assert metric(service, "keys") == 1
    assert raised.value.rows == [size + 1]
    assert_right(np.delete(raised.value.outputs, size + 1, 0), np.delete(x, size + 1, 0))
    assert list(rows_by_key.values()) == ([2 * size] * 2 if chunks_allowed else [size] * 4) + [1]


def test_connections_that_share_a_folder_share_its_count(rows_by_key, tmp_path):
    def ask(seed):
        with hecompile.Connection(service.url, tmp_path / "keys") as connection:
            for _ in range(4):
                assert_right(connection.predict(rows(1, seed=seed)), rows(1, seed=seed))

    with serving(allowing(4)) as service, ThreadPoolExecutor(3) as pool:
        list(pool.map(ask, range(3)))
    assert list(rows_by_key.values()) == [4, 4, 4]


def test_a_given_client_is_counted_and_left_alone_once_spent(rows_by_key):
    program = allowing(2)
    client = program.client()
    with serving(program) as service:
        with hecompile.Connection(service.url, client) as connection:
            assert_right(client.decrypt(connection.run(client.encrypt(rows(1)))), rows(1))
        for _ in range(2):
            assert_right(hecompile.query(service.url, rows(1), client), rows(1))
    assert (rows_by_key[client.secret_key.header.key], len(rows_by_key)) == (2, 2)


@pytest.mark.parametrize("fault", ["read-only", "damaged"])
def test_keys_whose_count_cannot_be_kept_are_not_used(rows_by_key, fault, tmp_path, monkeypatch):
    program = allowing(100)
    client = program.client()
    client.save_keys(tmp_path)
    if fault == "damaged":
        (tmp_path / "usage").write_bytes(b"")
    else:
        monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write anywhere
    with serving(program) as service:
        assert_right(hecompile.query(service.url, rows(1), tmp_path), rows(1))
    assert client.secret_key.header.key not in rows_by_key
    assert len(list(tmp_path.rglob("secret.key"))) == 1 + (fault == "damaged")
