"""Real TFHE, on small circuits."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
from scipy import sparse

from hecompile.backends.tfhe.discretize import discretize
from hecompile.backends.tfhe.tables import Resolution
from hecompile.circuits.tfhe import native
from hecompile.circuits.tfhe.instructions import (
    FAILURE_PROBABILITY,
    WIDTH,
    Lookup,
    LookupCircuit,
    SparseProduct,
    Sum,
)
from hecompile.circuits.tfhe.listing import listing
from hecompile.circuits.tfhe.mlir import dense_blocks
from hecompile.circuits.tfhe.ports import INPUT_BITS, InputPort, OutputPort, Ports
from hecompile.errors import FileError, InputError, OptionError, ResourceError
from hecompile.ir.interpreter import evaluate
from hecompile.runtime.formats.records import Stored, store
from hecompile.runtime.schemes import tfhe as scheme
from tests.support.graphs import convolution
from tests.support.tfhe import encrypted, needs_concrete, parties, perceptron, rows_for, target_for


def term(source, matrix):
    return SparseProduct.of(source, sparse.csr_array(matrix))


def table_circuit():
    """Eight whole numbers below 8, mixed, through tables of four entries, and mixed again."""
    rng = np.random.default_rng(0)
    mixing = np.diag(rng.choice([-1, 1], 8)) + np.eye(8, k=3, dtype=np.int64) * 2
    mixing[5] = mixing[:, 2] = 0
    cell, unit = 1 << (WIDTH - 2), 1 << (WIDTH - 8)
    steps = (
        Sum((term(0, mixing * (cell >> (INPUT_BITS - 3))),), np.arange(8) * cell),
        Lookup(1, rng.integers(-9, 9, (3, 4)) * unit, np.arange(8) % 3),
        Sum((term(2, rng.integers(-1, 2, (2, 8))),), np.full(2, 128 * unit)),
    )
    entry, exit = (
        InputPort("x", np.zeros(8), np.full(8, 8.0)),
        OutputPort("y", 8, np.zeros(2), np.ones(2)),
    )
    return LookupCircuit(Ports((entry,), (exit,), 0), 2, steps, (3,))


@pytest.fixture(scope="module")
def tables():
    return parties(table_circuit())


@pytest.mark.parametrize("seed", range(4))
def test_batches_add_up_to_the_matrix(seed):
    rng = np.random.default_rng(seed)
    matrices = [
        convolution(rng, "x", (4, 7, 6), 6, groups=2).factors[0].matrix(),
        sparse.csr_array(rng.normal(size=(30, 40)) * (rng.random((30, 40)) < 0.05)),
        sparse.csr_array(rng.normal(size=(5, 9))),
        sparse.csr_array((3, 4)),
    ]
    rebuilt = np.zeros(matrices[seed].shape)
    for batch in dense_blocks(matrices[seed]):
        np.add.at(rebuilt, (batch.rows[:, None], batch.columns[..., None]), batch.weights)
    np.testing.assert_array_equal(rebuilt, matrices[seed].toarray())


@pytest.mark.parametrize(
    ("step", "field", "change"),
    [
        (1, "source", lambda _: 3),
        (1, "source", lambda _: -1),
        (1, "choice", lambda choice: choice + 1),
        (1, "tables", lambda tables: tables[:, :3]),
        (1, "tables", lambda tables: tables / 2),
        (0, "columns", lambda columns: columns + 4),
        (0, "starts", lambda starts: starts[::-1]),
        (2, "source", lambda _: "2) : () -> ()"),
    ],
)
def test_a_malformed_circuit_is_refused_before_any_code_is_made(step, field, change):
    stored = store(scheme.ServerRecord(table_circuit(), "{}"))
    place, arrays = stored.meta["circuit"]["steps"][step], dict(stored.arrays)
    place = place["terms"][0] if "terms" in place else place
    if place[field] in arrays:
        arrays[place[field]] = change(arrays[place[field]])
    else:
        place[field] = change(place[field])
    with pytest.raises(FileError, match="valid ServerRecord"):
        scheme.load_server(Stored(stored.meta, arrays))


def test_without_the_extra_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "concrete", None)
    with pytest.raises(ResourceError, match=r"pip install .*\[tfhe\]"):
        native.Worker().call("gpu_support")


def test_where_concrete_has_no_wheel_the_error_says_where_it_has(monkeypatch):
    monkeypatch.setitem(sys.modules, "concrete", None)
    monkeypatch.setattr(native, "_NEWEST_PYTHON", (3, 10))
    with pytest.raises(ResourceError, match=r"Python 3\.11 and 3\.12 on Linux x86-64"):
        native.require_concrete()


@needs_concrete
def test_both_halves_of_a_table_match_python_integers(tables):
    mixing, lookup, mixing_again = tables.circuit.steps
    rows = np.random.default_rng(1).integers(8, size=(4, 8))
    cells = (rows @ mixing.terms[0].matrix(8).T // (1 << 21) + np.arange(8)) % 8
    assert (cells >= 4).any() and (cells < 4).any()
    entries = lookup.tables[lookup.choice, cells % 4] // (1 << 32) * np.where(cells < 4, 1, -1)
    expected = entries @ mixing_again.terms[0].matrix(8).T + 128

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda row: encrypted(tables, row), rows.astype(float)))
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(tables.server.simulate({"x": rows})["y"], expected)


@needs_concrete
def test_a_network_is_right_and_a_far_row_raises_the_alarm():
    graph = perceptron()
    it = parties(discretize(graph, target_for(graph), Resolution(4, 6, 1, 1)).circuit)
    rows = rows_for(graph, 2)
    for row, expected in zip(rows["x"], evaluate(graph, rows)["y"], strict=True):
        np.testing.assert_allclose(encrypted(it, row), expected, atol=0.15)
    assert np.isnan(encrypted(it, 3 * np.sign(graph.nodes["a"].factors[0].weight[4]))).all()
    assert it.compiled.failure_probability <= FAILURE_PROBABILITY


@needs_concrete
def test_keys_and_inputs_are_fresh_and_compressed(tables):
    first, second = (tables.holder.encrypt("x", np.ones((1, 8)))["ciphertexts"] for _ in range(2))
    assert first.nbytes == 8 * 24 and np.count_nonzero(first != second) > 8 * 20
    assert not np.array_equal(tables.client.make_secret()["0"], tables.secret["0"])
    assert tables.key["keys"].nbytes < tables.client.parameters.expanded_key_bytes / 3


@needs_concrete
def test_threads_are_honoured(tables):
    worker, (blank,) = tables.evaluator._worker, tables.evaluator._program.blank_messages
    assert [worker.call("run", blank, threads=threads)[0] for threads in (2, 1)] == [2, 1]


@needs_concrete
def test_malformed_arrays_are_refused(tables):
    request = tables.holder.encrypt("x", np.ones((1, 8)))["ciphertexts"]
    for broken in (request[:-1], request.astype(float), request[0, 0]):
        with pytest.raises(FileError, match="request"):
            tables.evaluator.run({"x": {"ciphertexts": broken}})
    for broken in (tables.key["keys"][:1000], np.zeros_like(tables.key["keys"])):
        with pytest.raises(FileError, match="evaluation key"):
            tables.server.evaluator({"keys": broken}, "cpu", 1)
    with pytest.raises(FileError, match="response"):
        tables.holder.decrypt({"0": request}, 1)
    with pytest.raises(FileError, match="secret key"):
        tables.client.key_holder({"0": request})
    with pytest.raises(InputError, match="range"):
        tables.holder.encrypt("x", np.full((1, 8), 9.0))
    with pytest.raises(OptionError, match="public key"):
        tables.holder.public_key()


@needs_concrete
@pytest.mark.parametrize(
    "path",
    [
        ("keyset", "lweBootstrapKeys", 0, "params", "variance"),
        ("keyset", "lweKeyswitchKeys", 0, "params", "variance"),
        ("keyset", "lweSecretKeys", 1, "params", "lweDimension"),
        ("circuits", 0, "inputs", 0, "typeInfo", "lweCiphertext", "encryption", "variance"),
    ],
)
def test_the_client_refuses_weak_parameters(tables, path):
    place = whole = json.loads(tables.description)
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = type(place[path[-1]])(place[path[-1]] / 2)
    with pytest.raises(FileError, match="128 bits"):
        scheme.load_client(store(scheme.ClientRecord(tables.circuit.ports, json.dumps(whole))))


@needs_concrete
def test_the_server_refuses_parameters_that_are_not_its_circuits(tables):
    ports = replace(
        tables.circuit.ports, outputs=(replace(tables.circuit.ports.outputs[0], bits=7),)
    )
    other = store(scheme.ServerRecord(replace(tables.circuit, ports=ports), tables.description))
    with pytest.raises(FileError, match="other parameters"):
        scheme.load_server(other).evaluator(tables.key, "cpu", 1)


@needs_concrete
def test_cuda_says_what_is_missing(tables):
    if native.Worker().call("gpu_support")[0][0]:
        pytest.skip("Concrete's GPU build is installed")
    with pytest.raises(ResourceError, match="GPU build"):
        tables.server.evaluator(tables.key, "cuda", 1)


@needs_concrete
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"width":40', '"width":3'),
        ('"width":8', '"width":40'),
        ('"integerPrecision":64', '"integerPrecision":32'),
        ('"keyType":"binary"', '"keyType":"ternary"'),
        ('{"modulus":{"native":{}}}', '{"modulus":{"powerOfTwo":{"power":8}}}'),
        ('"compression":"seed"', '"compression":"none"'),
        ('"levelCount":1', '"levelCount":60'),
        ('"inputId":1', '"inputId":0'),
        ('"outputId":0', '"outputId":7'),
        ('"dimensions":[8]', '"dimensions":[80000000]'),
        ('"isSigned":false', '"isSigned":true'),
        ('"packingKeyswitchKeys":[]', '"packingKeyswitchKeys":[{}]'),
        ('"name":"main"', '"name":"main","more":1'),
    ],
)
def test_the_client_checks_every_field_of_its_parameters(tables, old, new):
    assert old in tables.client.description
    record = scheme.ClientRecord(tables.circuit.ports, tables.client.description.replace(old, new))
    with pytest.raises(FileError, match="malformed"):
        scheme.load_client(store(record))


@pytest.mark.parametrize("value", [0.0, -1.0, np.nan, np.inf, 1])
@pytest.mark.parametrize(("ports", "field"), [("entries", "span"), ("exits", "step")])
def test_the_client_checks_the_units_of_its_ports(ports, field, value):
    stored = store(scheme.ClientRecord(table_circuit().ports, "{}"))
    name = stored.meta["ports"][ports][0][field]
    arrays = {**stored.arrays, name: np.full(stored.arrays[name].shape, value)}
    with pytest.raises(FileError, match="valid ClientRecord"):
        scheme.load_client(Stored(stored.meta, arrays))


def test_the_listing_has_a_line_for_each_wire_and_result():
    assert list(listing(table_circuit())) == [
        "%0 = input 'x'  [8]",
        "%1 = sum %0 by 11 weights  [8]",
        "%2 = lookup %1, 2 bits, 3 tables  [8]",
        "%3 = sum %2 by 13 weights  [2]",
        "output 'y' = %3, 8 bits",
    ]


@needs_concrete
def test_ctrl_c_ends_a_run_and_its_worker_and_the_server_goes_on(tables):
    row = np.ones(8)
    expected, request = encrypted(tables, row), {"x": tables.holder.encrypt("x", row[None])}
    worker = psutil.Process(tables.evaluator._worker._process._child.pid)
    worker.suspend()  # so that the run is certain to be under way
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        tables.evaluator.run(request)
    signal.signal(signal.SIGINT, before)
    assert not worker.is_running()
    np.testing.assert_array_equal(encrypted(tables, row), expected)


@needs_concrete
def test_a_forked_child_runs_in_a_worker_of_its_own(tables):
    expected = encrypted(tables, np.ones(8))
    if not (child := os.fork()):
        try:
            os._exit(int((encrypted(tables, np.ones(8)) != expected).any()))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert tables.evaluator._worker.is_running


@needs_concrete
def test_a_process_keeps_its_status_and_its_tmpdir_which_may_hold_a_space(tmp_path):
    script = (
        "import os, runpy, sys, numpy\n"
        f"it = runpy.run_path({__file__!r})\n"
        "sys.addaudithook(lambda e, what: e == 'os.putenv' and b'TMPDIR' in what and print(e))\n"
        "print(len(it['encrypted'](it['parties'](it['table_circuit']()), numpy.ones(8))))\n"
        "print(sorted({'torch', 'concrete'} & set(sys.modules)))\n"
        "sys.exit(7)"
    )
    (folder := tmp_path / "my files; and more").mkdir()
    environment = {**os.environ, "TMPDIR": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (done.returncode, done.stdout.split()) == (7, [b"2", b"[]"])
    assert not list(folder.iterdir())
