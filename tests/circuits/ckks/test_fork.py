"""A process that is forked in the middle of a run can run too."""

import gc
import multiprocessing
import threading

import numpy as np
import pytest
from numba.core.compiler_lock import global_compiler_lock

import hecompile
from hecompile.crypto.ring.cpu.device import CpuDevice

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(scope="module")
def program(reference_networks, mnist):
    return hecompile.compile(
        reference_networks["mlp_square"], mnist.calibration[:500], task="classification"
    )


def succeeds_in_a_child(action):
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    child.join(120)
    child.kill()
    return child.exitcode == 0


@pytest.mark.parametrize("threads", [1, 3])
def test_a_child_answers_while_its_parent_is_inside_a_run(program, mnist, monkeypatch, threads):
    client, rows = program.client(), mnist.test[:1]
    server, request = program.server(client.evaluation_key, threads=threads), client.encrypt(rows)
    expected = client.decrypt(server.run(request))
    inside, forked, tensor = threading.Event(), threading.Event(), CpuDevice.tensor

    def pausing(*arguments):
        if not inside.is_set():
            inside.set()
            forked.wait()
        tensor(*arguments)

    def answer():
        answered = client.decrypt(server.run(client.encrypt(rows)))
        assert np.argmax(answered) == np.argmax(expected)

    monkeypatch.setattr(CpuDevice, "tensor", pausing)
    busy = threading.Thread(target=server.run, args=(request,))
    busy.start()
    try:
        assert inside.wait(120) and succeeds_in_a_child(answer)
    finally:
        forked.set()
        busy.join()


def test_a_fork_waits_for_a_kernel_that_another_thread_is_compiling():
    holding = threading.Event()

    def compiling():
        with global_compiler_lock:
            holding.set()
            threading.Event().wait(0.2)

    threading.Thread(target=compiling).start()
    assert holding.wait(120) and succeeds_in_a_child(global_compiler_lock.acquire)


def test_a_dropped_client_and_server_give_back_their_threads(program, mnist, tmp_path):
    program.save(tmp_path)
    before, loaded = set(threading.enumerate()), hecompile.Program.load(tmp_path)
    client = loaded.client()
    loaded.server(client.evaluation_key, threads=3).run(client.encrypt(mnist.test[:1]))
    started = {t for t in set(threading.enumerate()) - before if t.name.startswith("hecompile")}
    del loaded, client
    gc.collect()
    for thread in started:
        thread.join(60)
    assert started and not any(thread.is_alive() for thread in started)
