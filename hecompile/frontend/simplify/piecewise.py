"""Joins the comparisons and lookups that a model makes of one value into one function of it.

Exporters spell a table of bins, quantiles or calibrated scores as dozens of steps in a row, each of
which would need its own approximation. Together they are one function, often a gentle one.
"""

from collections.abc import Container

import numpy as np

from hecompile.frontend.builder.formula import STEPS, Formula
from hecompile.frontend.simplify.variables import (
    CONSTANT,
    Flags,
    Region,
    Univariate,
    Variables,
    labels_of,
)
from hecompile.ir.factors import Gather
from hecompile.ir.graph import Add, Function, Graph, Linear, Maximum, Multiply, Node
from hecompile.ir.rewrite import fresh_name, merged_origin


def join_piecewise(graph: Graph, columns: Container[str]) -> Graph:
    """`columns` are the inputs on which even a lone step is worth restating."""
    if not any(labels_of(node) & STEPS for node in graph.nodes.values()):
        return graph
    variables = Variables(graph)
    joinable = _joinable(variables)
    nodes: dict[str, Node] = {}
    ends = _ends(graph, joinable)
    for name, node in graph.nodes.items():
        if name in ends:
            region, is_stepped = variables.region(name), joinable[name]
            parts = [graph.nodes[key] for key, n in region.nodes.items() if n.sources]
            on_columns = is_stepped and all(key in columns for key in region.holders)
            if on_columns or sum(isinstance(n, Function | Maximum | Multiply) for n in parts) > 1:
                labels = frozenset().union(*map(labels_of, parts))
                origin = merged_origin(*parts)
                node = Function(
                    _arguments(graph, region, origin, nodes),
                    Univariate(region, labels, is_stepped),
                    "Staircase" if is_stepped else "Piecewise",
                    shape=node.shape,
                    origin=origin,
                )
        nodes[name] = node
    return Graph(nodes, graph.outputs).pruned()


def _joinable(variables: Variables) -> dict[str, bool]:
    """The nodes whose every element is a function with jumps of one variable.

    Each comes with whether it is constant between them. A node of both kinds is left out.
    """
    jumps: dict[str, Flags] = {}
    slopes: dict[str, Flags] = {}
    found = {}
    for name, node in variables.graph.nodes.items():
        own, varies = variables.are_own(name), variables.of[name] != CONSTANT
        jumps[name] = variables.inherited(name, jumps)
        slopes[name] = variables.inherited(name, slopes) | own
        if isinstance(node, Function) and isinstance(node.function, Formula):
            jumps[name] |= bool(node.function.labels & STEPS)
            slopes[name] &= not node.function.is_stepped
        kinds = np.unique(slopes[name][varies])
        if len(kinds) == 1 and jumps[name][varies].all():
            found[name] = not kinds[0]
    return found


def _ends(graph: Graph, joinable: Container[str]) -> set[str]:
    """The joinable nodes that the rest of the graph reads.

    What is linear in just one of them stays a linear map, since that may have more elements.
    """
    behind: dict[str, set[str]] = {}
    read = set(graph.outputs.values())
    for name, node in graph.nodes.items():
        behind[name] = {name}
        if name not in joinable:
            read.update(node.sources)
        elif isinstance(node, Linear | Add):
            behind[name] = set().union(*(behind[source] for source in node.sources))
            if len(behind[name]) > 1:
                behind[name] = {name}
    return {end for name in read if name in joinable for end in behind[name] if end in joinable}


def _arguments(
    graph: Graph, region: Region, origin: tuple[str, ...], nodes: dict[str, Node]
) -> str:
    """Add a node that has the variable of each element of the region, and return its name."""
    shape, total = (len(region.lanes),), ""

    def add(node: Node) -> str:
        nodes[name := fresh_name(f"argument.{len(nodes)}", nodes, graph.nodes)] = node
        return name

    for holder, (elements, lanes) in region.holders.items():
        places = np.full(region.width, -1)
        places[lanes] = elements
        selection = Gather.select(places[region.lanes], graph.nodes[holder].size)
        part = add(Linear(holder, (selection,), np.zeros(shape), shape=shape, origin=origin))
        total = add(Add(total, part, shape=shape, origin=origin)) if total else part
    return total
