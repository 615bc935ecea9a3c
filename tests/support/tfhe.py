"""Small graphs and models for the tests of TFHE."""

from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

from hecompile.backends.target import Target
from hecompile.circuits.tfhe.native import Worker
from hecompile.ir.graph import Function, Graph, Input
from hecompile.ir.interpreter import evaluate
from hecompile.runtime.formats.records import store
from hecompile.runtime.schemes import tfhe as scheme
from tests.support.graphs import dense

needs_concrete = pytest.mark.skipif(not find_spec("concrete"), reason="needs the extra tfhe")


def parties(circuit):
    """A client with its keys, and a server, for a circuit."""
    compiled = Worker().compile(circuit)
    description = compiled.description
    record = scheme.ServerRecord(circuit, description)
    client = scheme.load_client(store(scheme.ClientRecord.of(record)))
    server = scheme.load_server(store(record))
    secret = client.make_secret()
    key = dict(client.key_holder(secret).evaluation_key())
    holder, evaluator = client.key_holder(secret), server.evaluator(key, "cpu", 1)
    return SimpleNamespace(**locals())


def encrypted(it, row):
    """The output `y` of those `parties` for one row of `x`."""
    return it.holder.decrypt(it.evaluator.run({"x": it.holder.encrypt("x", row[None])}), 1)["y"][0]


def relu(x):
    return np.maximum(x, 0)


def perceptron(inputs=24, hidden=6, outputs=3, function=relu):
    rng = np.random.default_rng(0)
    nodes = {
        "x": Input(shape=(inputs,)),
        "a": dense(rng, "x", inputs, hidden),
        "h": Function("a", function, "f", shape=(hidden,)),
        "y": dense(rng, "h", hidden, outputs),
    }
    return Graph(nodes, {"y": "y"})


def rows_for(graph, count, seed=1, deviation=0.5):
    rng = np.random.default_rng(seed)
    return {
        name: rng.normal(0, deviation, (count, graph.nodes[name].size)).clip(-3, 3)
        for name in graph.inputs
    }


def target_for(graph, bound=3.0, calibrated=True):
    edges = {name: np.full(graph.nodes[name].size, bound) for name in graph.inputs}
    samples, bounds = rows_for(graph, 1000, 0), {name: (-e, e) for name, e in edges.items()}
    allowances = {key: 2e-3 * y.std(axis=0) + 1e-12 for key, y in evaluate(graph, samples).items()}
    return Target(samples, calibrated, bounds, allowances=allowances)


def relative_error(found, expected):
    return np.sqrt(np.mean((found - expected) ** 2) / np.mean(expected**2))
