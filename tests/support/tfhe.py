"""Small graphs and models for the tests of TFHE."""

from importlib.util import find_spec

import numpy as np
import pytest

from hecompile.backends.target import Target
from hecompile.ir.graph import Function, Graph, Input
from tests.support.graphs import dense

needs_concrete = pytest.mark.skipif(not find_spec("concrete"), reason="needs the extra tfhe")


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
    return Target(rows_for(graph, 1000, 0), calibrated, {n: (-e, e) for n, e in edges.items()})


def relative_error(found, expected):
    return np.sqrt(np.mean((found - expected) ** 2) / np.mean(expected**2))
