"""The integer circuit, in the simulator, against the graph's own meaning."""

from itertools import pairwise

import numpy as np
import pytest

from hecompile.backends.target import Target
from hecompile.backends.tfhe.discretize import discretize
from hecompile.backends.tfhe.tables import Resolution
from hecompile.circuits.tfhe.simulator import simulate
from hecompile.ir.factors import Dense, Gather
from hecompile.ir.graph import Add, Function, Graph, Input, Maximum, Multiply
from hecompile.ir.interpreter import evaluate
from tests.support.graphs import dense, linear, random_graph
from tests.support.tfhe import perceptron, relative_error, relu, rows_for, target_for


def error_of(graph, resolution, target=None):
    circuit = discretize(graph, target or target_for(graph), resolution).circuit
    rows = rows_for(graph, 500)
    found, expected = simulate(circuit, rows), evaluate(graph, rows)
    kept = ~np.isnan(found["y"][:, 0])
    assert kept.mean() > 0.97
    return max(relative_error(found[name][kept], expected[name][kept] + 1e-9) for name in found)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    assert error_of(random_graph(seed, nodes=8), Resolution(8, 10, 2, caution=2)) < 0.03


@pytest.mark.parametrize("function", [relu, np.tanh, np.abs, np.exp, lambda x: np.log(x + 3)])
def test_two_more_bits_cut_the_error_to_less_than_half(function):
    graph = perceptron(function=function)
    errors = [error_of(graph, Resolution(bits, bits + 2, 1)) for bits in (4, 6, 8)]
    assert all(finer < coarser / 2 for coarser, finer in pairwise(errors))
    assert errors[-1] < 0.025


def test_coarse_and_staggered_lookups_each_help():
    graph = perceptron()
    errors = [error_of(graph, Resolution(4, 7, *extra)) for extra in ((0, 0), (1, 0), (1, 1))]
    assert all(finer < 0.7 * coarser for coarser, finer in pairwise(errors))


def test_coarse_lookups_sharpen_a_comparison():
    graph = perceptron(function=lambda x: (x > 0.1).astype(float))
    assert error_of(graph, Resolution(4, 7, 4)) < error_of(graph, Resolution(4, 7, 1)) / 3


def test_without_calibration_the_tables_cover_every_row_in_range():
    graph = perceptron(inputs=4)
    circuit = discretize(graph, target_for(graph, calibrated=False), Resolution(7, 9, 1)).circuit
    rows = {"x": np.random.default_rng(0).choice([-3.0, 3.0], (100, 4))}
    assert relative_error(simulate(circuit, rows)["y"], evaluate(graph, rows)["y"]) < 0.03


@pytest.mark.parametrize("bound", [1.7, 3.0, 10.0, 40.0])
@pytest.mark.parametrize(
    "resolution",
    [Resolution(*r) for r in [(3, 5), (4, 6), (4, 6, 1, 1), (4, 6, 4), (6, 8, 2)]],
)
@pytest.mark.parametrize("function", [relu, np.tanh, lambda x: x, lambda x: np.exp(4 * x)])
def test_every_row_in_range_is_flagged_or_within_two_cells(function, resolution, bound):
    """The rows drive one sum from its least to its greatest value: none wraps or is held back."""
    weight = np.random.default_rng(0).normal(size=(1, 30)) / 5
    nodes = {
        "x": Input(shape=(30,)),
        "a": linear("x", Dense(weight)),
        "y": Function("a", function, "f", shape=(1,)),
    }
    graph = Graph(nodes, {"y": "y"})
    target = target_for(graph, bound)
    target.samples["x"].clip(-bound, bound, out=target.samples["x"])
    circuit = discretize(graph, target, resolution).circuit
    rows = np.linspace(-bound, bound, 4001)[:, None] * np.sign(weight)
    found = simulate(circuit, {"x": rows})["y"][:, 0]

    assert not np.isnan(found[2000])
    sums, found = (rows @ weight[0])[~np.isnan(found)], found[~np.isnan(found)]
    widest = max(np.ptp(sums), bound * np.abs(weight).sum() / 2 ** (4 * resolution.coarse_lookups))
    cell = widest / (2**resolution.lookup_bits - 1)
    slack = np.ptp(found) / 2**resolution.lookup_bits
    assert (function(sums - 2 * cell) - slack <= found).all()
    assert (found <= function(sums + 2 * cell) + slack).all()


def test_a_row_near_a_pole_that_no_sample_row_came_near_is_flagged():
    nodes = {"x": Input(shape=(1,)), "y": Function("x", lambda x: 1 / (x + 2.3), "f", shape=(1,))}
    graph = Graph(nodes, {"y": "y"})
    circuit = discretize(graph, target_for(graph, 2.299), Resolution(6, 8)).circuit
    rows = {"x": np.linspace(-2.299, 2.299, 2000)[:, None]}
    found, expected = simulate(circuit, rows)["y"], evaluate(graph, rows)["y"]
    assert 0 < np.isnan(found).mean() < 0.1
    assert np.nanmax(np.abs(found / expected - 1)) < 0.5


def test_a_row_far_from_the_calibration_rows_is_nan_and_its_neighbours_are_not():
    graph = perceptron()
    circuit = discretize(graph, target_for(graph), Resolution(4, 6, 1)).circuit
    rows = rows_for(graph, 3)
    rows["x"][1] = 3 * np.sign(graph.nodes["a"].factors[0].weight[4])
    assert np.isnan(simulate(circuit, rows)["y"]).all(axis=1).tolist() == [False, True, False]


def test_a_maximum_takes_one_lookup_for_each_pair():
    windows = np.array([[0, 1, 2, 3, 4], [5, 5, 5, 5, 5], [0, 1, 6, 3, 4]])
    graph = Graph({"x": Input(shape=(7,)), "y": Maximum("x", windows, shape=(3,))}, {"y": "y"})
    target = target_for(graph, calibrated=False)
    assert discretize(graph, target, Resolution(8, 10)).circuit.lookups == 4 + 0 + 3
    assert error_of(graph, Resolution(8, 10), target) < 0.05


@pytest.mark.parametrize(("factors", "bits", "lookups"), [(4, 2, 1), (8, 3, 1), (6, 2, 2)])
def test_a_product_of_bits_is_exact(factors, bits, lookups):
    nodes = {"x": Input(shape=(factors,))}
    for at in range(factors):
        # The second element has only one factor that varies, and so needs no lookup.
        chosen = Gather.select(np.array([at, 0 if at == 0 else -1]), factors)
        nodes[f"b{at}"] = linear("x", chosen, bias=np.array([0, at > 0]))
        nodes[f"p{at}"] = Multiply(f"p{at - 1}", f"b{at}", True, shape=(2,)) if at else nodes["b0"]
    graph = Graph(nodes, {"y": f"p{factors - 1}"}).pruned()
    rows = {"x": (np.arange(2**factors)[:, None] >> np.arange(factors) & 1).astype(float)}
    target = Target(
        rows, True, {"x": (np.zeros(factors), np.ones(factors))}, allowances={"y": np.full(2, 1e-3)}
    )
    circuit = discretize(graph, target, Resolution(bits, 7)).circuit
    assert circuit.lookups == lookups
    np.testing.assert_allclose(simulate(circuit, rows)["y"], evaluate(graph, rows)["y"], atol=1e-3)


def test_the_ports_do_not_depend_on_single_weights():
    def ports(nudge):
        graph = perceptron()
        graph.nodes["a"].factors[0].weight[:, 0] += nudge
        (entry,) = discretize(graph, target_for(graph), Resolution(4, 6)).circuit.ports.inputs
        return entry.low.tolist(), entry.span.tolist()

    assert ports(0) == ports(5)


@pytest.mark.parametrize("scale", [0, 1e-9, 1e9])
def test_weights_that_are_zero_tiny_or_huge(scale):
    graph = perceptron()
    first = dense(np.random.default_rng(0), "x", 24, 6)
    graph.nodes["a"] = linear("x", Dense(first.factors[0].weight * scale), bias=first.bias * scale)
    assert error_of(graph, Resolution(6, 8, 1)) < 0.05


def test_each_output_column_has_its_own_unit_and_offset():
    graph = perceptron(outputs=3)
    weight = graph.nodes["y"].factors[0].weight * np.array([[1e5], [1e-3], [1]])
    graph.nodes["y"] = linear("h", Dense(weight), bias=np.array([2e5, 0.05, 1e6]))
    circuit = discretize(graph, target_for(graph), Resolution(7, 9, 1)).circuit
    rows = rows_for(graph, 500)
    found, expected = simulate(circuit, rows)["y"], evaluate(graph, rows)["y"]
    assert (
        np.sqrt(np.nanmean((found - expected) ** 2, axis=0)) < 0.03 * expected.std(axis=0)
    ).all()


def test_the_ports_do_not_follow_the_most_extreme_sample_row():
    graph = perceptron()

    def ports(stretch):
        target = target_for(graph)
        target.samples["x"][0] = stretch * np.sign(graph.nodes["a"].factors[0].weight[0])
        (port,) = discretize(graph, target, Resolution(5, 7)).circuit.ports.outputs
        return port.bits, *port.first, *port.step

    assert len({ports(0.5 + step / 500) for step in range(6)}) <= 2


@pytest.mark.parametrize(("digits", "bits", "lookups"), [(3, 2, 1), (5, 2, 2), (5, 4, 1)])
def test_a_comparison_by_digits_settles_several_in_one_lookup(digits, bits, lookups):
    """The input has two flags for each digit: below the threshold's, and equal to it."""

    def flag(at):
        return linear("x", Gather.select(np.array([at]), 2 * digits))

    nodes = {"x": Input(shape=(2 * digits,)), "below0": flag(0)}
    for at in range(1, digits):
        nodes |= {f"lower{at}": flag(2 * at), f"same{at}": flag(2 * at + 1)}
        nodes[f"both{at}"] = Multiply(f"same{at}", f"below{at - 1}", True, shape=(1,))
        nodes[f"below{at}"] = Add(f"lower{at}", f"both{at}", shape=(1,))
    numbers = np.arange(3**digits)
    places = numbers[:, None] // 3 ** np.arange(digits) % 3
    rows = {"x": np.stack([places < 1, places == 1], axis=2).reshape(len(numbers), -1) * 1.0}
    bounds = {"x": (np.zeros(2 * digits), np.ones(2 * digits))}
    target = Target(rows, True, bounds, allowances={"y": np.full(1, 0.1)})
    made = discretize(Graph(nodes, {"y": f"below{digits - 1}"}), target, Resolution(bits, 7))

    assert made.circuit.lookups == sum(made.lookups.values()) == lookups
    assert (simulate(made.circuit, rows)["y"][:, 0] == (numbers < 3**digits // 2)).all()
