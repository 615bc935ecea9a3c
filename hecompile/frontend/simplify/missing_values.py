"""Lets a column be NaN where the model looks for NaN in it, and answers as the model does.

No ciphertext holds NaN. The client sends a zero and a flag instead, and where the model turns the
NaN back into a number, the flag adds the difference between that number and what the zero gave. If
a column's NaN could get any further, the client keeps refusing NaN there.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from hecompile.common.arrays import Floats, Indices
from hecompile.frontend.builder.formula import NAN_AWARE, PARTIAL
from hecompile.frontend.simplify.variables import Flags, Variables, labels_of
from hecompile.ir.factors import Gather
from hecompile.ir.graph import Add, Function, Graph, Input, Linear, Node
from hecompile.ir.interpreter import apply
from hecompile.ir.rewrite import fresh_name
from hecompile.runtime.interface.head import Copy, HeadStep, Missing

_SELECTING = NAN_AWARE | {"Add", "And", "Mul", "Or", "Sub", "Where", "Xor"}
_PROBES = np.array([[0.0], [1.0], [-3.0], [4096.0]])


@dataclass(frozen=True)
class _Repair:
    """The elements of a function that give a number for NaN, with their variables and numbers."""

    elements: Indices
    variables: Indices
    values: Floats


def resolve_missing_values(
    graph: Graph, head: Mapping[str, HeadStep], floats: Collection[str]
) -> tuple[Graph, dict[str, HeadStep]]:
    """`floats` are the inputs whose type has NaN."""
    steps = dict(head)
    if not any(labels_of(node) & NAN_AWARE for node in graph.nodes.values()):
        return graph, steps
    variables = Variables(graph)
    optional, repairs = _follow_nan(variables, floats)
    graph = _without_idle_tests(graph)
    changes = _changes(graph, repairs)
    for name, change in changes.items():
        optional = np.setdiff1d(optional, repairs[name].variables[~np.isfinite(change)])

    nodes: dict[str, Node] = {name: graph.nodes[name] for name in graph.inputs}
    changed = (repairs[name].variables[change != 0] for name, change in changes.items())
    flagged = np.intersect1d(optional, np.concatenate([optional[:0], *changed]))
    flags: dict[str, Indices] = {}
    for name in graph.inputs:
        if isinstance(copy := steps.get(name), Copy):
            columns = np.flatnonzero(np.isin(variables.of[name], optional))
            steps[name] = replace(copy, optional=tuple(columns.tolist()))
            if len(columns := np.flatnonzero(np.isin(variables.of[name], flagged))):
                step = Missing(fresh_name("missing", nodes, graph.nodes), copy.source, columns)
                steps[step.name], nodes[step.name] = step, Input(shape=columns.shape)
                flags[step.name] = variables.of[name][columns]

    def add(node: Node) -> str:
        nodes[key := fresh_name(f"imputed.{len(nodes)}", nodes, graph.nodes)] = node
        return key

    for name, node in graph.nodes.items():
        for source, own in flags.items() if name in repairs else ():
            repair, shape, origin = repairs[name], node.shape, node.origin
            if (chosen := np.isin(repair.variables, own) & (changes[name] != 0)).any():
                places = repair.elements[chosen], np.searchsorted(own, repair.variables[chosen])
                matrix = sparse.csr_array((changes[name][chosen], places), (node.size, len(own)))
                zeros = np.zeros(node.size)
                extra = Linear(source, (Gather(matrix),), zeros, shape=shape, origin=origin)
                node = Add(add(node), add(extra), shape=shape, origin=origin)
        nodes[name] = node
    return Graph(nodes, graph.outputs), steps


def _follow_nan(
    variables: Variables, floats: Collection[str]
) -> tuple[Indices, dict[str, _Repair]]:
    """The variables of the columns that may be NaN, and the functions at which a NaN ends."""
    graph, none = variables.graph, np.zeros(0, np.int64)
    is_nan: dict[str, Flags] = {}
    tested, escaping, repairs = [none], [none], {}
    for name, node in graph.nodes.items():
        is_nan[name] = variables.inherited(name, is_nan) | (name in floats)
        for source, read in variables.read_by(name, variables.are_own(name)):
            escaping.append(variables.of[source][read & is_nan[source]])
        if isinstance(node, Function) and is_nan[name].any():
            if labels_of(node) & NAN_AWARE:
                tested.append(variables.of[name][is_nan[name]])
            values = node.function(np.full((1, node.size), np.nan))[0]
            ended = np.flatnonzero(is_nan[name] & np.isfinite(values))
            repairs[name] = _Repair(ended, variables.of[name][ended], values[ended])
            is_nan[name][ended] = False
    escaping += [variables.of[name][is_nan[name]] for name in graph.outputs.values()]
    return np.setdiff1d(np.concatenate(tested), np.concatenate(escaping)), repairs


def _changes(graph: Graph, repairs: Mapping[str, _Repair]) -> dict[str, Floats]:
    """What a flag has to add to each repaired element, found on a row in which all is missing."""
    row: dict[str, Floats] = {}
    changes = {}
    with np.errstate(all="ignore"):
        for name, node in graph.nodes.items():
            sources = [row[source] for source in node.sources] or [np.zeros((1, node.size))]
            row[name] = np.array(apply(node, *sources))
            if repair := repairs.get(name):
                changes[name] = repair.values - row[name][0, repair.elements]
                row[name][0, repair.elements] = repair.values
    return changes


def _without_idle_tests(graph: Graph) -> Graph:
    """A function that only replaces NaN is affine, unless the model itself can make a NaN."""
    nodes, may_be_nan = dict(graph.nodes), set[str]()
    for name, node in graph.nodes.items():
        labels = labels_of(node)
        if labels & PARTIAL or may_be_nan.intersection(node.sources):
            may_be_nan.add(name)
        if isinstance(node, Function) and labels & NAN_AWARE and labels <= _SELECTING:
            values = node.function(_PROBES * np.ones(node.size))
            bias, slope = values[0], values[1] - values[0]
            if name not in may_be_nan and np.allclose(values, _PROBES * slope + bias, 1e-12, 0):
                scale = () if (slope == 1).all() else (Gather.scale(slope),)
                nodes[name] = Linear(node.source, scale, bias, shape=node.shape, origin=node.origin)
    return Graph(nodes, graph.outputs)
