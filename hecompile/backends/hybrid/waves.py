"""A graph in waves, whose nodes need nothing from one another and so share their messages."""

import hashlib
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.ir.factors import Gather
from hecompile.ir.graph import Add, Graph, Input, Linear, Node
from hecompile.ir.rewrite import fresh_name, with_sources


def digest(*arrays: NDArray[Any]) -> bytes:
    """The same for equal arrays, and for no others."""
    total = hashlib.sha256(repr([(a.dtype, a.shape) for a in arrays]).encode())
    for array in arrays:
        total.update(array.tobytes())
    return total.digest()


def with_single_factors(graph: Graph) -> Graph:
    """With at most one factor in each linear node, and equal selections made once."""
    nodes: dict[str, Node] = {}
    known: dict[tuple[str, bytes], str] = {}
    renamed: dict[str, str] = {}

    def place(name: str, node: Node) -> str:
        match node:
            case Linear(factors=(Gather(weight=matrix),)):
                content = digest(matrix.indptr, matrix.indices, matrix.data, node.bias)
                name = known.setdefault((node.source, content), name)
        nodes.setdefault(name, node)
        return name

    for name, original in graph.nodes.items():
        node = with_sources(original, renamed)
        while isinstance(node, Linear) and len(node.factors) > 1:
            size = node.factors[0].output_size
            part = Linear(node.source, node.factors[:1], np.zeros(size), shape=(size,))
            source = place(fresh_name(name, graph.nodes, nodes), replace(part, origin=node.origin))
            node = replace(node, source=source, factors=node.factors[1:])
        renamed[name] = place(name, node)
    return Graph(nodes, {key: renamed[name] for key, name in graph.outputs.items()})


def is_local(node: Node) -> bool:
    """Whether the node only moves, scales or adds values."""
    if isinstance(node, Linear):
        return all(isinstance(factor, Gather) for factor in node.factors)
    return isinstance(node, Add | Input)


def waves(graph: Graph) -> list[list[str]]:
    """The nodes as early as each can be. Waves of local nodes alternate with those of others."""
    numbers: dict[str, int] = {}
    members = defaultdict[int, list[str]](list)
    for name, node in graph.nodes.items():
        latest = max((numbers[source] for source in node.sources), default=0)
        numbers[name] = latest + latest % 2 + (not is_local(node))
        members[numbers[name]].append(name)
    return [members[number] for number in sorted(members)]
