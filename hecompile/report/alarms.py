"""A graph as the report shows it, with each alarm's nodes as one step."""

from dataclasses import replace

import numpy as np

from hecompile.ir.graph import Function, Graph
from hecompile.passes.approximate.alarm import PREFIX, alarms_of


def alarm_parts(graph: Graph, name: str) -> list[str]:
    """The nodes of the alarm that ends in `name`. Any other node stands alone."""
    sources = graph.nodes[name].sources if name.startswith(PREFIX) else ()
    return [
        name,
        *(part for s in sources if s.startswith(PREFIX) for part in alarm_parts(graph, s)),
    ]


def with_alarms_joined(graph: Graph) -> Graph:
    """Only for show: each alarm is a function of the first value that it watches."""
    nodes = dict(graph.nodes)
    for name in (graph.outputs[key] for key in alarms_of(graph)):
        parts = [graph.nodes[part] for part in alarm_parts(graph, name)]
        watched = [s for part in parts for s in part.sources if not s.startswith(PREFIX)]
        origin = tuple(dict.fromkeys(layer for s in watched for layer in graph.nodes[s].origin))
        nodes[name] = Function(watched[0], np.asarray, "Alarm", shape=(1,), origin=origin)
    return replace(graph, nodes=nodes).pruned()
