"""Finds the elements of a graph that are functions of one value, and evaluates them as such.

A variable is an element of an input, or one in which several variables meet. Every other element
is constant, or a function of one variable.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hecompile.common.arrays import Floats, Indices
from hecompile.frontend.builder.formula import Formula
from hecompile.ir.factors import Dense, Factor, Gather, Matrix
from hecompile.ir.graph import Add, Function, Graph, Input, Linear, Maximum, Multiply, Node
from hecompile.ir.interpreter import apply

Flags = NDArray[np.bool_]
CONSTANT = -1
_MOST_TRACED_WEIGHTS = 1 << 20
"""A larger dense layer is taken to mix everything that it reads."""
_BLOCK_ELEMENTS = 1 << 22


class Variables:
    """`of[name]` has the variable behind each element. Variables are numbered as elements are."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.of: dict[str, Indices] = {}
        self.start: dict[str, int] = {}
        self._links = {
            name: _links(node, sum(graph.nodes[source].size for source in node.sources))
            for name, node in graph.nodes.items()
        }
        count = 0
        for name, node in graph.nodes.items():
            self.start[name], own = count, count + np.arange(node.size)
            count += node.size
            if (links := self._links[name]) is None:
                self.of[name] = own
                continue
            read = np.concatenate([self.of[source] for source in node.sources])[links.indices]
            readers = np.repeat(np.arange(node.size), np.diff(links.indptr))[read != CONSTANT]
            read, found = read[read != CONSTANT], np.full(node.size, CONSTANT)
            found[readers] = read
            mixed = readers[found[readers] != read]
            found[mixed] = own[mixed]
            self.of[name] = found

    def are_own(self, name: str) -> Flags:
        """Which of a node's elements are variables."""
        return self.of[name] >= self.start[name]

    def inherited(self, name: str, marks: Mapping[str, Flags]) -> Flags:
        """Which of a node's elements are functions of one variable, through a marked element."""
        node, links = self.graph.nodes[name], self._links[name]
        if links is None:
            return np.zeros(node.size, bool)
        marked = np.concatenate([marks[source] for source in node.sources])
        return np.asarray((links @ marked.astype(np.float64) > 0) & ~self.are_own(name))

    def read_by(self, name: str, chosen: Flags) -> Iterator[tuple[str, Flags]]:
        """Each source of a node, with the elements of it that the chosen ones read."""
        node, links = self.graph.nodes[name], self._links[name]
        sizes = [self.graph.nodes[source].size for source in node.sources]
        if links is not None:
            read = links.T @ chosen.astype(np.float64) > 0
        elif isinstance(node, Linear) and isinstance(first := node.factors[0], Gather):
            read = (abs(first.weight).sum(axis=0) > 0) & chosen.any()
        elif isinstance(node, Function):
            read = chosen
        else:
            read = np.full(sum(sizes), chosen.any())
        return zip(node.sources, np.split(read, np.cumsum(sizes)[:-1]), strict=False)

    def region(self, name: str) -> "Region":
        """The part of the graph between a node and the variables of its elements."""
        variables = np.setdiff1d(self.of[name], CONSTANT)
        needed = {name: np.ones(self.graph.nodes[name].size, bool)}
        nodes: dict[str, Node] = {}
        holders, lanes_of_nodes = {}, {}
        for key, node in reversed(list(self.graph.nodes.items())):
            if key not in needed:
                continue
            own, varies = self.are_own(key), needed[key] & (self.of[key] != CONSTANT)
            lanes_of_nodes[key] = np.where(varies, np.searchsorted(variables, self.of[key]), -1)
            if len(held := np.flatnonzero(needed[key] & own)):
                holders[key] = held, lanes_of_nodes[key][held]
            if not (needed[key] & ~own).any():
                nodes[key] = Input(shape=node.shape)
                continue
            nodes[key] = _sparse(node) if isinstance(node, Linear) else node
            for source, read in self.read_by(key, needed[key] & ~own):
                needed[source] = needed.get(source, False) | read
        lanes = np.maximum(lanes_of_nodes[name], 0)
        return Region(dict(reversed(nodes.items())), holders, lanes_of_nodes, lanes, len(variables))


def _links(node: Node, width: int) -> Matrix | None:
    """What each element reads of the node's sources, side by side. None if that is not traced."""
    identity = sparse.eye_array(node.size, format="csr")
    match node:
        case Linear() if all(map(_is_traced, node.factors)):
            for factor in reversed(node.factors):
                identity = identity @ abs(factor.matrix()).sign()
            links = sparse.csr_array(identity)
            links.eliminate_zeros()
            return links
        case Add() | Multiply():
            return sparse.hstack([identity, identity], format="csr")
        case Function(function=Formula() | Univariate()):
            return identity
        case Maximum(windows=windows):
            starts = np.arange(0, windows.size + 1, windows.shape[1])
            return sparse.csr_array(
                (np.ones(windows.size), windows.ravel(), starts), (node.size, width)
            )
    return None


def _is_traced(factor: Factor) -> bool:
    if isinstance(factor, Dense):
        return factor.weight.size * factor.repeat <= _MOST_TRACED_WEIGHTS
    return isinstance(factor, Gather)


def _sparse(node: Linear) -> Linear:
    """Without weights of zero, through which one variable's NaN would reach the others."""
    matrices = [sparse.csr_array(factor.matrix(), copy=True) for factor in node.factors]
    for matrix in matrices:
        matrix.eliminate_zeros()
    return replace(node, factors=tuple(map(Gather, matrices)))


@dataclass(frozen=True, eq=False)
class Region:
    """Nodes that compute the last of them from some variables, each of which has a lane."""

    nodes: Mapping[str, Node]
    holders: Mapping[str, tuple[Indices, Indices]]
    """The nodes that hold the variables: which elements those are, and their lanes."""
    lanes_of_nodes: Mapping[str, Indices]
    """The lane of each element, or -1 if it is constant or has no part in the result."""
    lanes: Indices
    """The lane of each element of the last node. A constant has the first."""
    width: int

    def walk(self, points: Floats, dtype: str = "float64") -> dict[str, Floats]:
        """Every node's value, given `points[rows, lanes]`, each rounded to the type `dtype`."""
        values: dict[str, Floats] = {}
        with np.errstate(all="ignore"):
            for name, node in self.nodes.items():
                sources = [values[source] for source in node.sources]
                value = apply(node, *sources) if sources else np.zeros((len(points), node.size))
                if isinstance(node, Multiply):
                    # Where is a product with its condition, and must drop a NaN that it rejects.
                    value = np.where(sources[0] == 0, 0, value)
                values[name] = value.astype(dtype).astype(np.float64)
                if name in self.holders:
                    elements, lanes = self.holders[name]
                    values[name][:, elements] = points[:, lanes]
        return values

    def blocks(self, points: Floats) -> list[Floats]:
        """The points in blocks that `walk` takes little memory for."""
        size = len(points) * sum(node.size for node in self.nodes.values())
        return np.array_split(points, max(1, min(size // _BLOCK_ELEMENTS, len(points))))

    def __call__(self, points: Floats, dtype: str = "float64") -> Floats:
        return np.concatenate([self.walk(b, dtype).popitem()[1] for b in self.blocks(points)])


@dataclass(frozen=True, eq=False)
class Univariate:
    """A region as an elementwise function: each column takes its own value of its variable."""

    region: Region
    labels: frozenset[str]
    """Those of the formulas in it."""
    is_stepped: bool
    """Whether it is constant between its jumps."""

    def __call__(self, rows: Floats) -> Floats:
        lanes, result = self.region.lanes, np.empty_like(rows)
        waiting = np.arange(len(lanes))
        while len(waiting):
            points = np.zeros((len(rows), self.region.width))
            points[:, lanes[waiting]] = rows[:, waiting]
            given, own = points[:, lanes[waiting]], rows[:, waiting]
            is_served = ((given == own) | (np.isnan(given) & np.isnan(own))).all(axis=0)
            result[:, waiting[is_served]] = self.region(points)[:, waiting[is_served]]
            waiting = waiting[~is_served]
        return result


def labels_of(node: Node) -> frozenset[str]:
    """The names of the elementwise operations that a node's function is made of."""
    if isinstance(node, Function) and isinstance(node.function, Formula | Univariate):
        return node.function.labels
    return frozenset()
