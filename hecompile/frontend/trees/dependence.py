"""The one variable that each element of a graph depends on, and its value as ONNX rounds it."""

from collections.abc import Mapping

import numpy as np
from scipy import sparse

from hecompile.common.arrays import Floats, Indices, Values
from hecompile.ir.graph import Add, Graph, Linear, Maximum, Multiply
from hecompile.ir.interpreter import apply

CONSTANT, MIXED = -1, -2
"""In place of a variable's number: an element that depends on none, or on several."""


def ancestry(graph: Graph, name: str) -> Graph:
    """The node `name` and those that it is computed from, with no other input."""
    needed, waiting = {name}, [name]
    while waiting:
        sources = set(graph.nodes[waiting.pop()].sources) - needed
        needed |= sources
        waiting += sources
    return Graph({key: node for key, node in graph.nodes.items() if key in needed}, {name: name})


def variables_of(graph: Graph, inputs: Mapping[str, Indices]) -> Indices:
    """The variable behind each element of the graph's last node, given those of its inputs."""
    found: dict[str, Indices] = {}
    for name, node in graph.nodes.items():
        variables = found[node.sources[0]] if node.sources else inputs[name]
        match node:
            case Linear():
                for factor in node.factors:
                    matrix = sparse.csr_array(factor.matrix() != 0)
                    variables = _joined(variables[matrix.indices], matrix.indptr)
            case Add() | Multiply():
                pairs = np.c_[variables, found[node.right]]
                variables = _joined(pairs.ravel(), np.arange(0, pairs.size + 1, 2))
            case Maximum(windows=windows):
                starts = np.arange(0, windows.size + 1, windows.shape[1])
                variables = _joined(variables[windows.ravel()], starts)
        found[name] = variables
    return variables


def _joined(variables: Indices, starts: Indices) -> Indices:
    """For each run of `variables`, the one that it holds besides constants."""
    runs = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    joined = np.full(len(starts) - 1, CONSTANT)
    varies = variables != CONSTANT
    joined[runs[varies]] = variables[varies]
    joined[runs[varies & (variables != joined[runs])]] = MIXED
    return joined


def replay(graph: Graph, inputs: Values, dtype: str) -> Floats:
    """The value of the graph's last node, rounding after each node as the model itself does."""
    values, largest = dict(inputs), float(np.finfo(dtype).max)
    with np.errstate(all="ignore"):
        for name, node in graph.nodes.items():
            value = apply(node, *(values[source] for source in node.sources or [name]))
            # An infinity would turn the zeros of a dense layer into NaN.
            values[name] = value.clip(-largest, largest).astype(dtype).astype(np.float64)
    return values[name]
