"""Small graphs, for tests of passes."""

from itertools import pairwise

import numpy as np

from hecompile.analysis.accuracy import Judge
from hecompile.ir.factors import Convolution, Dense, Gather
from hecompile.ir.graph import Add, Function, Graph, Input, Linear, Maximum, Multiply, Polynomial
from hecompile.ir.interpreter import evaluate
from hecompile.runtime.interface.steps import Interface, ModelOutput


def linear(source, *factors, bias=0.0, shape=None):
    size = factors[-1].output_size
    return Linear(source, factors, np.zeros(size) + bias, shape=shape or (size,))


def dense(rng, source, inputs, outputs):
    weight = rng.normal(size=(outputs, inputs)) / np.sqrt(inputs)
    return linear(source, Dense(weight), bias=0.3 * rng.normal(size=outputs))


def convolution(rng, source, shape, channels, groups=1):
    weight = rng.normal(size=(channels, shape[0] // groups, 3, 3)) / np.sqrt(9 * shape[0])
    factor = Convolution(weight, shape, (1, 1), ((1, 1), (1, 1)), (1, 1), groups)
    bias = np.repeat(0.3 * rng.normal(size=channels), shape[1] * shape[2])
    return linear(source, factor, bias=bias, shape=factor.output_shape)


def random_graph(seed, nodes=12):
    """Every kind of polynomial node and factor, wired at random, on values of shape (4, 2, 2)."""
    rng = np.random.default_rng(seed)
    shape, size = (4, 2, 2), 16
    makers = [
        lambda a, b: dense(rng, a, size, size),
        lambda a, b: linear(a, Dense(rng.normal(size=(4, 4)) / 2, repeat=4)),
        lambda a, b: convolution(rng, a, shape, 4, groups=int(rng.choice([1, 2, 4]))),
        lambda a, b: linear(a, Gather.scale(np.repeat(rng.choice([0, 1, -0.5], 4), 4)), bias=0.1),
        lambda a, b: linear(a, Gather.scale(np.tile(rng.normal(size=4), 4))),
        lambda a, b: linear(a, Gather.select(rng.integers(-1, size, size), size)),
        lambda a, b: linear(a, Gather.select(np.roll(np.arange(size), 4), size)),
        lambda a, b: Linear(a, (), np.full(size, rng.choice([0, 0.5])), shape=shape),
        lambda a, b: Add(a, b, shape=shape),
        lambda a, b: Add(a, b, shape=shape),
        lambda a, b: Multiply(a, b, shape=shape),
        lambda a, b: Polynomial(a, rng.normal(size=(2, 3)) / 4, np.arange(size) % 2, shape=shape),
    ]
    graph = {"x": Input(shape=shape)}
    for index in range(nodes):
        sources = rng.choice(list(graph)[-3:], 2).tolist()
        graph[f"n{index}"] = makers[rng.integers(len(makers))](*sources)
    return Graph(graph, {"y": f"n{nodes - 1}", "z": str(rng.choice(list(graph)))}).pruned()


def relu(rows):
    return np.maximum(rows, 0)


def max_pool(source, shape, width=2):
    channels, height, length = shape
    grid = np.arange(np.prod(shape)).reshape(channels, height // width, width, -1, width)
    windows = grid.transpose(0, 1, 3, 2, 4).reshape(-1, width**2)
    pooled = (channels, height // width, length // width)
    return Maximum(source, windows, shape=pooled, origin=("pool",))


def perceptron(seed=0, function=relu, sizes=(8, 16, 12, 4)):
    rng = np.random.default_rng(seed)
    nodes = {"x": Input(shape=sizes[:1])}
    for index, (inputs, outputs) in enumerate(pairwise(sizes)):
        if index:
            name = f"f{index}"
            nodes[name] = Function(list(nodes)[-1], function, "F", shape=(inputs,), origin=(name,))
        nodes[f"dense{index}"] = dense(rng, list(nodes)[-1], inputs, outputs)
    return Graph(nodes, {"y": list(nodes)[-1]})


def small_cnn(seed=0, width=2, pool_first=False):
    rng, shape = np.random.default_rng(seed), (3, 6, 6)
    nodes = {"x": Input(shape=(2, 6, 6)), "conv": convolution(rng, "x", (2, 6, 6), 3)}
    pooled = max_pool("conv" if pool_first else "relu", shape, width)
    if pool_first:
        nodes |= {"pool": pooled, "relu": Function("pool", relu, "Relu", shape=pooled.shape)}
    else:
        nodes |= {"relu": Function("conv", relu, "Relu", shape=shape), "pool": pooled}
    nodes["last"] = convolution(rng, list(nodes)[-1], pooled.shape, 2)
    return Graph(nodes, {"y": "last"})


def normal_rows(graph, count, seed=1):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=(count, graph.nodes[name].size)) for name in graph.inputs}


def error_between(graph, original, rows):
    found, expected = (evaluate(g, rows)["y"] for g in (graph, original))
    return np.sqrt(np.mean((found - expected) ** 2) / np.mean(expected**2))


def judge_of(graph, tolerance, task="regression", count=600):
    outputs = tuple(
        ModelOutput(key, key, graph.nodes[name].shape, "float64")
        for key, name in graph.outputs.items()
    )
    rows = normal_rows(graph, count, seed=2)
    return Judge.of(graph, Interface((), (), (), outputs), rows, tolerance, task)
