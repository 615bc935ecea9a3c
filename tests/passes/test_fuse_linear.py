import numpy as np
import pytest

from hecompile.analysis.depth import depth
from hecompile.ir.chains import work
from hecompile.ir.factors import Convolution, Dense, Gather
from hecompile.ir.graph import Add, Graph, Input, Linear, Multiply
from hecompile.ir.interpreter import evaluate
from hecompile.passes.fuse_linear import fuse_linear
from tests.support.graphs import convolution, dense, linear, random_graph

SHAPE = (2, 4, 4)


def fused_and_checked(graph):
    fused = fuse_linear(graph)
    rng = np.random.default_rng(0)
    rows = {name: rng.uniform(-1, 1, (3, graph.nodes[name].size)) for name in graph.inputs}
    expected, found = evaluate(graph, rows), evaluate(fused, rows)
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=1e-9, atol=1e-9)
    return fused


def factor_kinds(graph):
    maps = [node for node in graph.nodes.values() if isinstance(node, Linear)]
    return [[type(factor) for factor in node.factors] for node in maps]


def test_random_graphs_keep_their_function_and_never_deepen():
    for seed in range(150):
        graph = random_graph(seed)
        assert depth(fused_and_checked(graph)) <= depth(graph)


@pytest.mark.parametrize("scale", [[2.0, -0.5], [0.0, 0.0], [1.0, 1.0]])
def test_channel_scales_fold_into_a_convolution(scale):
    scaling = Gather.scale(np.repeat(scale, 16))
    nodes = {
        "x": Input(shape=SHAPE),
        "before": linear("x", scaling, bias=0.5),
        "conv": convolution(np.random.default_rng(0), "before", SHAPE, 2),
        "after": linear("conv", scaling),
    }
    assert factor_kinds(fused_and_checked(Graph(nodes, {"y": "after"}))) == [[Convolution]]


def test_a_scale_passes_through_a_residual_sum():
    nodes = {
        "x": Input(shape=SHAPE),
        "conv": convolution(np.random.default_rng(0), "x", SHAPE, 2),
        "sum": Add("conv", "x", shape=SHAPE),
        "scaled": linear("sum", Gather.scale(np.repeat([2.0, 3.0], 16)), bias=1.0),
    }
    fused = fused_and_checked(Graph(nodes, {"y": "scaled"}))
    assert depth(fused) == 1
    assert factor_kinds(fused) == [[Convolution], [Gather]]


def test_a_convolution_passes_through_a_concatenation():
    nodes = {
        "a": Input(shape=(1, 4, 4)),
        "b": Input(shape=(1, 4, 4)),
        "top": linear("a", Gather.select(np.r_[0:16, [-1] * 16], 16)),
        "bottom": linear("b", Gather.select(np.r_[[-1] * 16, 0:16], 16)),
        "both": Add("top", "bottom", shape=SHAPE),
        "conv": convolution(np.random.default_rng(0), "both", SHAPE, 3),
    }
    fused = fused_and_checked(Graph(nodes, {"y": "conv"}))
    assert depth(fused) == 1
    assert factor_kinds(fused) == [[Convolution], [Convolution]]


def test_slices_of_a_shared_map_repeat_no_work():
    nodes = {
        "x": Input(shape=(20,)),
        "gates": dense(np.random.default_rng(0), "x", 20, 40),
        "first": linear("gates", Gather.select(np.arange(20), 40)),
        "second": linear("gates", Gather.select(np.arange(20, 40), 40)),
        "product": Multiply("first", "second", shape=(20,)),
        "scaled": linear("product", Gather.scale(np.full(20, 3.0)), bias=1.0),
    }
    fused = fused_and_checked(Graph(nodes, {"y": "scaled"}))
    assert depth(fused) == 2
    assert sum(work(n.factors) for n in fused.nodes.values() if isinstance(n, Linear)) == 800


def test_a_bottleneck_stays_two_factors():
    rng = np.random.default_rng(0)
    nodes = {"x": Input(shape=(50,)), "h": dense(rng, "x", 50, 2), "y": dense(rng, "h", 2, 50)}
    assert factor_kinds(fused_and_checked(Graph(nodes, {"y": "y"}))) == [[Dense, Dense]]
