"""Multiplicative depth: how many levels of a ciphertext the graph uses up."""

import networkx as nx

from hecompile.ir.graph import Add, Graph, Input, Linear, Node, Polynomial


def levels(node: Node) -> int:
    """What one node costs. A function or maximum that is still to be replaced counts as one."""
    match node:
        case Input() | Add() | Linear(factors=()):
            return 0
        case Polynomial():
            degree = node.coefficients.shape[1] - 1
            is_one_power = not node.coefficients[:, :-1].any() and degree > 1
            is_one_power = is_one_power and (node.coefficients[:, -1] == 1).all()
            return (degree - 1 if is_one_power else degree).bit_length()
        case _:
            return 1


def digraph(graph: Graph) -> nx.DiGraph:
    """The data flow. An edge weighs the levels of the node that it enters."""
    flow = nx.DiGraph()
    flow.add_nodes_from(graph.nodes)
    flow.add_weighted_edges_from(
        (source, name, levels(node))
        for name, node in graph.nodes.items()
        for source in node.sources
    )
    return flow


def depth(graph: Graph) -> int:
    return int(nx.dag_longest_path_length(digraph(graph)))
