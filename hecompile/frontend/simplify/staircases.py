"""Restates a staircase function of an input column as a sum of comparisons with its edges.

Such comparisons are exact, as those of trees are, and the edges stay on the server. Bisection finds
each edge to the last bit, with the model's own rounding.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hecompile.common.arrays import Floats, Indices
from hecompile.frontend.builder.formula import STEPS, Formula
from hecompile.frontend.builder.tables import Table
from hecompile.frontend.simplify.variables import Region, Univariate, labels_of
from hecompile.frontend.trees.conditions import Comparisons
from hecompile.ir.factors import Gather
from hecompile.ir.graph import Function, Graph, Linear, Node
from hecompile.ir.rewrite import fresh_name
from hecompile.runtime.interface.grid import ranks_of, values_of

_MOST_COLUMNS, _MOST_EDGES = 1 << 10, 1 << 14
"""Past these, the client's digits would cost more than an approximation does."""
_FARTHEST = 1e30
"""No column is searched beyond this, so that scaling it does not overflow."""


def compare_on_inputs(graph: Graph, columns: Mapping[str, str]) -> Graph:
    """`columns` gives the float type of each input that may be compared."""
    nodes: dict[str, Node] = {}
    for name, node in graph.nodes.items():
        match node:
            case Function(function=Univariate(region=region, is_stepped=True)) if (
                region.holders.keys() <= columns.keys() and region.width <= _MOST_COLUMNS
            ):
                dtype = max(columns[holder] for holder in region.holders)
                stem = fresh_name(name, nodes, graph.nodes)
                nodes.update(_as_comparisons(name, stem, node, region, dtype) or {name: node})
            case _:
                nodes[name] = node
    return Graph(nodes, graph.outputs)


def _as_comparisons(
    name: str, stem: str, node: Function, region: Region, dtype: str
) -> dict[str, Node] | None:
    if (found := _edges(region, dtype)) is None:
        return None
    lanes, edges = found
    last = region(np.full((1, region.width), _FARTHEST), dtype)[0]
    rows, before = _side_by_side(region, lanes, values_of(edges - np.uint64(1), dtype))
    after = _side_by_side(region, lanes, values_of(edges, dtype))[1]
    below, above = region(before, dtype), region(after, dtype)
    if not all(np.isfinite(values).all() for values in (last, below, above)):
        return None

    # An edge's comparison adds what each element of its lane loses there.
    edge, element = (Gather.select(lanes, region.width).weight @ _members(region).T).nonzero()
    losses = (below - above)[rows[edge], element]
    jumps = sparse.csc_array((losses, (element, edge)), shape=(node.size, len(edges)))
    jumps.eliminate_zeros()
    if not len(kept := np.flatnonzero(np.diff(jumps.indptr))):
        return None

    # NaN takes the side of each edge that gives it the value that the model gives it.
    differs = below != region(np.full((1, region.width), np.nan), dtype)
    is_like_nan = (differs @ _members(region))[rows, lanes] == 0
    first_like = np.full(region.width, len(edges))
    np.minimum.at(first_like, lanes[is_like_nan], np.flatnonzero(is_like_nan))
    if_missing = np.arange(len(edges)) >= first_like[lanes]

    first = np.zeros(region.width, np.int64)
    first[region.lanes] = np.arange(node.size)
    shape, origin = (len(kept),), node.origin
    selection = Gather.select(first[lanes[kept]], node.size)
    thresholds = values_of(edges[kept], dtype)
    comparisons = Comparisons(thresholds, np.zeros(shape, bool), if_missing[kept], dtype)
    weights = Gather(sparse.csr_array(jumps[:, kept]))
    compared, bits = f"{stem}.compared", f"{stem}.below"
    return {
        compared: Linear(node.source, (selection,), np.zeros(shape), shape=shape, origin=origin),
        bits: Function(compared, comparisons, "comparison", shape=shape, origin=origin),
        name: Linear(bits, (weights,), last, shape=node.shape, origin=origin),
    }


def _members(region: Region) -> Any:
    """`[elements, lanes]`: ones where an element is a function of a lane's variable."""
    return Gather.select(region.lanes, region.width).weight


def _side_by_side(region: Region, lanes: Indices, values: Floats) -> tuple[Indices, Floats]:
    """The row of each value, and the fewest points that hold them. `lanes` must ascend."""
    rows = np.arange(len(lanes)) - np.searchsorted(lanes, lanes)
    points = np.zeros((rows.max(initial=0) + 1, region.width))
    points[rows, lanes] = values
    return rows, points


def _edges(region: Region, dtype: str) -> tuple[Indices, NDArray[np.uint64]] | None:
    """The lane and the rank of each first value past a jump, in order; None if there are many.

    A narrow bin has the same value on both sides. So an interval is halved for as long as any of
    the region's comparisons or lookups, which all go one way, differs between its ends.
    """
    owners = _hash_weights(region)

    def state(lanes: Indices, ranks: NDArray[np.uint64]) -> Floats:
        rows, points = _side_by_side(region, lanes, values_of(ranks, dtype))
        states = [_state(region, owners, block, dtype) for block in region.blocks(points)]
        return np.asarray(np.concatenate(states)[rows, lanes])

    lanes = np.arange(region.width)
    ranks = np.tile(ranks_of(np.array([-_FARTHEST, _FARTHEST]), dtype), (region.width, 1))
    states = np.c_[state(lanes, ranks[:, 0]), state(lanes, ranks[:, 1])]
    while True:
        differs = states[:, 0] != states[:, 1]
        lanes, ranks, states = lanes[differs], ranks[differs], states[differs]
        if len(lanes) > _MOST_EDGES:
            return None
        if ((widths := ranks[:, 1] - ranks[:, 0]) == 1).all():
            return lanes, ranks[:, 1]
        middle = ranks[:, 0] + widths // np.uint64(2)
        between = state(lanes, middle)
        ranks = np.c_[ranks[:, 0], middle, middle, ranks[:, 1]].reshape(-1, 2)
        states = np.c_[states[:, 0], between, between, states[:, 1]].reshape(-1, 2)
        lanes = np.repeat(lanes, 2)


def _hash_weights(region: Region) -> dict[str, Any]:
    """For each node with steps, `[elements, lanes]` with a random whole weight for each element."""
    rng, lanes = np.random.default_rng(0), region.lanes_of_nodes
    return {
        name: sparse.diags_array(rng.integers(1, 1 << 24, node.size) * 1.0)
        @ Gather.select(lanes[name], region.width).weight
        for name, node in region.nodes.items()
        if labels_of(node) & STEPS
    }


def _state(region: Region, owners: Mapping[str, Any], points: Floats, dtype: str) -> Floats:
    """For each point and lane, a hash of the side that each step of the region is on."""
    values, state = region.walk(points, dtype), np.zeros(points.shape)
    for name, weights in owners.items():
        node = region.nodes[name]
        assert isinstance(node, Function) and isinstance(node.function, Formula)
        steps = (
            step for step in node.function.trace(values[node.source]) if step[0].label in STEPS
        )
        for number, (step, operands, result) in enumerate(steps, 1):
            if isinstance(step.function, Table):
                result = step.function.pieces(operands[0]) * 1.0
            elif step.label == "Equal":
                result = np.where(result, 1, 2 * (operands[0] > operands[1]))
            state += number * (np.broadcast_to(result, (len(points), node.size)) @ weights)
    return state
