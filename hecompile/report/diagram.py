"""A graph as one column of boxes, with arcs for the connections that skip a box."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from hecompile.ir.graph import Graph, Input, Node

ROW = 34
_MOST_BOXES = 120
_WIDEST_ARC = 56


@dataclass(frozen=True)
class Box:
    kind: str
    origin: str
    size: int
    repeats: int
    """How many nodes it stands for, as when a recurrent layer is unrolled."""
    style: str


@dataclass(frozen=True)
class Diagram:
    boxes: list[Box]
    arcs: list[tuple[int, int, int]]
    """From one box to another, and how far out it bends. Neighbours have a straight line."""
    hidden: int


def diagram(graph: Graph, kind: Callable[[Node], str], by_layer: bool) -> Diagram:
    """Nodes of one kind and origin share a box, if asked or if they are too many."""
    merges = by_layer or len(graph.nodes) > _MOST_BOXES
    rows: dict[object, int] = {}
    row_of: dict[str, int] = {}
    last: dict[int, tuple[str, Node]] = {}
    for name, node in graph.nodes.items():
        key = (kind(node), node.origin) if merges and not isinstance(node, Input) else name
        row_of[name] = rows.setdefault(key, len(rows))
        last[row_of[name]] = name, node
    repeats = Counter(row_of.values())
    boxes = [
        Box(
            kind(node),
            name if isinstance(node, Input) else ", ".join(node.origin),
            node.size,
            1 if by_layer else repeats[row],
            type(node).__name__.lower(),
        )
        for row, (name, node) in list(last.items())[:_MOST_BOXES]
    ]
    edges = {(row_of[s], row_of[name]) for name, node in graph.nodes.items() for s in node.sources}
    arcs = [
        (start, end, 0 if end == start + 1 else min(10 + 7 * abs(end - start), _WIDEST_ARC))
        for start, end in sorted(edges)
        if start != end and max(start, end) < _MOST_BOXES
    ]
    return Diagram(boxes, arcs, sum(n for row, n in repeats.items() if row >= _MOST_BOXES))
