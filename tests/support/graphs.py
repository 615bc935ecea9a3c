"""Small graphs, for tests of passes."""

import numpy as np

from hecompile.ir.factors import Convolution, Dense, Gather
from hecompile.ir.graph import Add, Graph, Input, Linear, Multiply, Polynomial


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
