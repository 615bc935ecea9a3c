"""Swap max-pooling with a rising function beside it: max(f(a), f(b)) == f(max(a, b)).

A true maximum is best taken first, since the function then has fewer elements. A mean that stands
in for it is best taken last, since the function has by then silenced the small values.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from hecompile.analysis.channels import by_channel, variants
from hecompile.common.arrays import Floats
from hecompile.ir.graph import Function, Graph, Maximum, Node
from hecompile.ir.rewrite import with_sources

_POSITIVE = np.geomspace(1e-4, 1e4, 500)
_AXIS = np.concatenate([-_POSITIVE[::-1], _POSITIVE])


def order_pooling(graph: Graph, first: Mapping[str, bool]) -> Graph:
    """`first` says for some maxima whether to take them before the function. Nodes keep names."""
    uses = graph.use_counts()
    nodes: dict[str, Node] = {}
    renamed: dict[str, str] = {}
    for name, original in graph.nodes.items():
        nodes[name] = node = with_sources(original, renamed)
        if not isinstance(node, Function | Maximum):
            continue
        source = node.source
        inner = nodes[source]
        if uses[source] > 1 or source in renamed.values():
            continue
        if isinstance(node, Maximum) and isinstance(inner, Function) and first.get(name):
            if (function := _if_rising(inner)) is None:
                continue
            nodes[name] = replace(node, source=inner.source)
            del nodes[source]
            nodes[source] = replace(inner, source=name, function=function, shape=node.shape)
        elif (
            isinstance(node, Function) and isinstance(inner, Maximum) and first.get(source) is False
        ):
            if (function := _if_rising(node)) is None:
                continue
            shape = nodes[inner.source].shape
            nodes[name] = replace(node, source=inner.source, function=function, shape=shape)
            del nodes[source]
            nodes[source] = replace(inner, source=name)
        else:
            continue
        renamed[name] = source
    return Graph(nodes, {key: renamed.get(name, name) for key, name in graph.outputs.items()})


def _if_rising(node: Function) -> Callable[[Floats], Floats] | None:
    """The function for values of any size, if it is the same on every element and never falls."""
    if variants(node).any():
        return None
    on_column = by_channel(node, np.zeros(node.size, np.int64))
    values = on_column(_AXIS[:, None])
    if not np.isfinite(values).all() or (np.diff(values, axis=0) < 0).any():
        return None
    return lambda rows: on_column(rows.reshape(-1, 1)).reshape(rows.shape)
