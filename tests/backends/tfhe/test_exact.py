"""Circuits of small whole numbers are right on every row, by Python's own integers."""

from itertools import product

import numpy as np
import pytest

from hecompile.backends.tfhe.exact.translate import exact_circuit
from hecompile.circuits.tfhe.simulator import simulate
from hecompile.ir.factors import Dense
from hecompile.ir.graph import Add, Function, Graph, Input, Maximum, Multiply
from tests.support.graphs import linear
from tests.support.tfhe import encrypted, needs_concrete, parties, relu


def circuit_of(nodes, low, high, size=1):
    graph = Graph({"x": Input(shape=(size,)), **nodes}, {"y": "y"})
    found = exact_circuit(graph, {"x": (np.full(size, float(low)), np.full(size, float(high)))})
    return found and found.circuit


def of_one(function):
    return {"y": Function("x", function, "f", shape=(1,))}


def weighted(source, weights, bias=0.0):
    return linear(source, Dense(np.array(weights, float)), bias=np.full(len(weights), bias))


MIXED = {
    "a": weighted("x", [[1, 0, 0], [2, -3, 0]], 1),
    "b": weighted("x", [[0, 1, 0], [0, 0, 6]]),
    "p": Multiply("a", "b", shape=(2,)),
    "m": Maximum("x", np.array([[0, 1, 2], [1, 2, 2]]), shape=(2,)),
    "s": Add("p", "m", shape=(2,)),
    "r": Function("s", relu, "Relu", shape=(2,)),
    "y": weighted("r", [[5, -1], [0, 0.5], [0, 0]], 10**6),
}


def mixed(x, y, z):
    r, s = max((x + 1) * y + max(x, y, z), 0), max((2 * x - 3 * y + 1) * 6 * z + max(y, z), 0)
    return [10**6 + 5 * r - s, 10**6 + s / 2, 10**6]


@pytest.mark.parametrize(
    ("function", "low", "high", "most_lookups"),
    [
        (lambda x: x - 7410 * (x > 5), -8, 7, 1),
        (lambda x: 1 * (x > 12345), -30000, 30000, 16),
        (lambda x: 1 * (x == 77), 0, 255, 20),
        (abs, -2000, 2000, 19),
        (lambda x: x % 7, -128, 127, 20),
        (lambda x: x**3, -40, 40, 11),
        (lambda x: 3 * x + 2, -40, 40, 0),
        (lambda x: x // 3, 5, 5, 0),
    ],
)
def test_a_function_is_right_on_every_integer(function, low, high, most_lookups):
    circuit, numbers = circuit_of(of_one(function), low, high), range(low, high + 1)
    found = simulate(circuit, {"x": np.array(numbers, float)[:, None]})["y"][:, 0]
    assert found.tolist() == [function(x) for x in numbers]
    assert circuit.lookups <= most_lookups


def test_sums_products_and_maxima_are_right_on_every_row():
    rows = list(product(range(-4, 6), repeat=3))
    found = simulate(circuit_of(MIXED, -4, 5, 3), {"x": np.array(rows, float)})["y"]
    assert found.tolist() == [mixed(*row) for row in rows]


def test_fractions_may_occur_on_the_way():
    nodes = {"t": weighted("x", [[0.1, 0.3]], 0.05), "y": Function("t", np.floor, "f", shape=(1,))}
    rows = list(product(range(30), repeat=2))
    found = simulate(circuit_of(nodes, 0, 29, 2), {"x": np.array(rows, float)})["y"][:, 0]
    assert found.tolist() == [(a + 3 * b) // 10 for a, b in rows]


@pytest.mark.parametrize(
    ("nodes", "bound"),
    [
        (of_one(np.tanh), 8),
        (of_one(np.reciprocal), 8),
        (of_one(np.sign), 10**7),
        ({"y": weighted("x", [[0.01234]])}, 8),
    ],
)
def test_other_graphs_are_left_to_the_search(nodes, bound):
    assert circuit_of(nodes, -bound, bound) is None


@needs_concrete
@pytest.mark.slow
def test_encryption_is_exact_too():
    it = parties(circuit_of(MIXED, -4, 5, 3))
    for row in [(5, -4, 5), (3, 2, -4)]:
        assert encrypted(it, np.array(row, float)).tolist() == mixed(*row)
