"""A real Dask cluster on loopback, whose workers are processes."""

import os
import signal
import time
from contextlib import closing

import distributed
import numpy as np
import pytest

import hecompile
from hecompile.common.progress import listening
from hecompile.runtime.cluster import dispatch as cluster_module
from hecompile.runtime.cluster import worker as on_worker
from tests.support import deployed
from tests.support.deployed import assert_right

LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def dask():
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **LOCAL) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client():
    return deployed.program().client()


@pytest.fixture
def server(dask, client):
    address = dask.scheduler.address
    with closing(deployed.program().server(client.evaluation_key, cluster=address)) as server:
        yield server


def test_workers_get_the_program_and_the_key_once(dask, client):
    x, labels = deployed.chunks_of_rows(7), []
    request = client.encrypt(x)
    with listening(lambda label, *_: labels.append(label)):
        server = deployed.program().server(client.evaluation_key, cluster=dask.scheduler.address)
        responses = [server.run(request), server.run(request)]
    assert sum(label.startswith("Sending") for label in labels) == 1
    assert_right(client.decrypt(responses[0]), x)
    local = deployed.program().server(client.evaluation_key).run(request)
    assert responses[1].to_bytes() == local.to_bytes()

    server.close()
    assert not any(dask.run(lambda: len(on_worker._engines)).values())


def test_a_workers_error_comes_back_as_ours(server, client):
    request = client.encrypt(deployed.rows(1))
    with pytest.raises(hecompile.FileError):
        server.run(hecompile.Request(request.header, [{}]))


def test_small_chunks_travel_together_and_the_scheduler_relays_if_it_must(
    server, client, monkeypatch
):
    scatter, relayed = distributed.Client.scatter, []

    def firewalled(self, *arguments, direct, **options):
        if direct:
            raise OSError("timed out")
        relayed.append(arguments)
        return scatter(self, *arguments, direct=direct, **options)

    monkeypatch.setattr(distributed.Client, "scatter", firewalled)
    x = deployed.chunks_of_rows(33)
    assert_right(client.decrypt(server.run(client.encrypt(x))), x)
    assert len(relayed) == 17


def test_a_bad_row_costs_only_itself(server, client):
    x = deployed.chunks_of_rows(3)
    x[-2] = np.nan
    results = client.results(server.run(client.encrypt(x)))
    assert np.flatnonzero(results.diverged).tolist() == [len(x) - 2]
    assert_right(results.outputs[:-2], x[:-2])


def set_status(dask, workers, name):
    def change(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = False  # or it would resume by itself
        dask_worker.status = distributed.Status[name]

    dask.run(change, workers=workers)
    while any(dask.scheduler_info()["workers"][worker]["status"] != name for worker in workers):
        time.sleep(0.01)


def test_a_paused_worker_is_passed_over(dask, server, client, monkeypatch):
    x, workers = deployed.chunks_of_rows(8), list(dask.nthreads())
    request = client.encrypt(x)

    def pause_midway(label, done, total):
        if (label, done) == ("Running", 1):
            set_status(dask, workers[:1], "paused")

    try:
        with listening(pause_midway):
            assert_right(client.decrypt(server.run(request)), x)
        assert_right(client.decrypt(server.run(request)), x)
        set_status(dask, workers, "paused")
        monkeypatch.setattr(cluster_module, "_SECONDS_WITHOUT_WORKERS", 0)
        with pytest.raises(hecompile.ServiceError, match="paused every worker"):
            server.run(request)
    finally:
        set_status(dask, workers, "running")


def test_killing_a_worker_mid_run_loses_no_row(dask, server, client):
    x, victims = deployed.chunks_of_rows(20), list(dask.run(os.getpid).values())
    request = client.encrypt(x)

    def kill(label, done, total):
        if label == "Running" and done in (2, 9):  # In the end, neither first worker is left.
            os.kill(victims.pop(), signal.SIGKILL)

    with listening(kill):
        response = server.run(request)
    assert not victims
    assert_right(client.decrypt(response), x)


def test_a_cluster_without_workers_or_scheduler_is_explained(client, monkeypatch):
    monkeypatch.setattr(cluster_module, "_SECONDS_WITHOUT_WORKERS", 0)
    with distributed.LocalCluster(n_workers=0, **LOCAL) as empty:
        address = empty.scheduler_address
        with pytest.raises(hecompile.ServiceError, match="dask worker"):
            deployed.program().server(client.evaluation_key, cluster=address)
    monkeypatch.setattr(cluster_module, "_CONNECT_SECONDS", 0.2)
    with pytest.raises(hecompile.ServiceError, match="dask scheduler"):
        deployed.program().server(client.evaluation_key, cluster=address)
