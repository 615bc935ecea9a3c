"""Has the client send a column on a logarithmic scale, where the model straightens its long tail.

A logarithm, a power transform or a map to quantiles bends sharply in a tiny part of such a column's
range. As a function of the column's logarithm it is gentle, and its constants stay on the server.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from hecompile.common.arrays import Floats
from hecompile.frontend.simplify.variables import Univariate, labels_of
from hecompile.frontend.trees.conditions import Comparisons
from hecompile.frontend.trees.dependence import ancestry
from hecompile.ir.graph import Add, Function, Graph, Input, Linear, Node
from hecompile.ir.interpreter import evaluate
from hecompile.ir.rewrite import fresh_name, with_sources
from hecompile.runtime.interface.head import Copy, HeadStep
from hecompile.runtime.interface.logarithms import Logarithm, compressed, expanded


@dataclass(frozen=True, eq=False)
class _OfLogarithm:
    function: Callable[[Floats], Floats]

    def __call__(self, rows: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return self.function(expanded(rows))


def on_logarithms(graph: Graph, head: Mapping[str, HeadStep]) -> tuple[Graph, dict[str, HeadStep]]:
    """The graph and the client's steps. Trees compare the columns themselves, exactly."""
    steps = dict(head)
    functions = {name: node for name, node in graph.nodes.items() if isinstance(node, Function)}
    if any(isinstance(node.function, Comparisons) for node in functions.values()):
        return graph, steps
    nodes: dict[str, Node] = {}
    twins: dict[str, str] = {}
    for name, node in graph.nodes.items():
        if isinstance(node, Function) and _straightens(node):
            selection = ancestry(graph, node.source)
            if _only_selects(selection, head):
                for key, part in selection.nodes.items():
                    if key not in twins:
                        twin = twins[key] = fresh_name(f"{key}.log", nodes, graph.nodes)
                        nodes[twin] = with_sources(part, twins)
                        if isinstance(copy := head.get(key), Copy):
                            columns, optional = np.arange(part.size), bool(copy.optional)
                            steps[twin] = Logarithm(twin, copy.source, columns, optional)
                node = replace(
                    node, source=twins[node.source], function=_OfLogarithm(node.function)
                )
        nodes[name] = node
    return Graph(nodes, graph.outputs), steps


def _straightens(node: Function) -> bool:
    if isinstance(node.function, Univariate):
        return not node.function.is_stepped
    return bool(labels_of(node) & {"Log", "Log1p"})


def _only_selects(graph: Graph, head: Mapping[str, HeadStep]) -> bool:
    """Whether the graph only copies from inputs in which all columns, or none, may be NaN."""
    sizes = {name: graph.nodes[name].size for name in graph.inputs}
    for name, size in sizes.items():
        if not isinstance(step := head[name], Copy) or len(step.optional) not in (0, size):
            return False
    if not all(isinstance(node, Input | Linear | Add) for node in graph.nodes.values()):
        return False
    rng = np.random.default_rng(0)
    rows = {name: rng.uniform(1, 9, (1, size)) for name, size in sizes.items()}
    (plain,) = evaluate(graph, rows).values()
    (found,) = evaluate(graph, {name: compressed(x) for name, x in rows.items()}).values()
    return np.allclose(compressed(plain), found, rtol=1e-12, atol=0)
