from dataclasses import replace

import numpy as np
import pytest

from hecompile.ir.graph import Graph
from hecompile.passes.order_pooling import order_pooling
from tests.support.graphs import error_between, normal_rows, small_cnn


@pytest.mark.parametrize("wanted", [False, True])
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_either_order_gives_the_same_values(seed, given, wanted):
    graph = small_cnn(seed, pool_first=given)
    ordered = order_pooling(graph, {"pool": wanted})

    assert (ordered.nodes["pool"].source == "conv") == wanted
    assert error_between(ordered, graph, normal_rows(graph, 5)) == 0


@pytest.mark.parametrize("function", [np.abs, lambda x: x + np.arange(108)])
def test_a_function_that_falls_or_differs_by_element_stays(function):
    graph = small_cnn()
    nodes = {**graph.nodes, "relu": replace(graph.nodes["relu"], function=function)}

    assert order_pooling(Graph(nodes, graph.outputs), {"pool": True}).nodes == nodes


def test_a_value_that_others_read_stays():
    graph = Graph(small_cnn().nodes, {"y": "last", "z": "relu"})

    assert order_pooling(graph, {"pool": True}).nodes == graph.nodes
