import numpy as np

from hecompile.analysis.ranges import interval_bounds, observed_bounds
from hecompile.ir.graph import Function, Graph, Input, Maximum, Multiply
from tests.support.graphs import random_graph


def test_interval_bounds_hold_whatever_is_observed():
    rng = np.random.default_rng(0)
    low, high = rng.uniform(-1, 0, 16), rng.uniform(0, 1, 16)
    rows = np.vstack(
        [rng.uniform(low, high, (50, 16)), np.where(rng.random((50, 16)) < 0.5, low, high)]
    )
    for seed in range(60):
        graph = random_graph(seed)
        proven = interval_bounds(graph, {"x": (low, high)})
        for name, (least, most) in observed_bounds(graph, {"x": rows}).items():
            assert (proven[name][0] <= least + 1e-9).all()
            assert (proven[name][1] >= most - 1e-9).all()


def test_bounds_of_squares_functions_and_maxima_are_tight():
    nodes = {
        "x": Input(shape=(2,)),
        "square": Multiply("x", "x", shape=(2,)),
        "abs": Function("x", np.abs, "Abs", shape=(2,)),
        "max": Maximum("x", np.array([[0, 1]]), shape=(1,)),
    }
    bounds = interval_bounds(Graph(nodes, {}), {"x": (np.array([-1.0, 2]), np.array([3.0, 4]))})
    np.testing.assert_array_equal(bounds["square"], [[0, 4], [9, 16]])
    np.testing.assert_array_equal(bounds["abs"], [[0, 2], [3, 4]])
    np.testing.assert_array_equal(bounds["max"], [[2], [4]])
