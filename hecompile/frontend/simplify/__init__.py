"""Rewrites of the imported graph that see across several operators, and keep it exact.

They rest on `variables`, which finds the parts of a graph that are functions of one value. A
rewrite that only makes the graph cheaper, whatever model it came from, belongs in
`hecompile.passes`.
"""

from collections.abc import Mapping

from hecompile.frontend.simplify.long_tails import on_logarithms
from hecompile.frontend.simplify.missing_values import resolve_missing_values
from hecompile.frontend.simplify.piecewise import join_piecewise
from hecompile.frontend.simplify.staircases import compare_on_inputs
from hecompile.ir.graph import Graph
from hecompile.runtime.interface.directions import Direction
from hecompile.runtime.interface.head import HeadStep


def simplified(
    graph: Graph, head: Mapping[str, HeadStep], dtypes: Mapping[str, str]
) -> tuple[Graph, dict[str, HeadStep]]:
    """The graph, and the client's step for each of its inputs.

    `dtypes` has the type of each of the model's inputs that may hold any number of that type.
    """
    floats = {name for name, dtype in dtypes.items() if "float" in dtype}
    # A norm spreads a NaN over its whole vector.
    floats -= {
        s.source for s in head.values() if isinstance(s, Direction) and s.name in graph.nodes
    }
    columns = {
        name: "float64" if dtype == "float64" else "float32"
        for name, dtype in dtypes.items()
        if dtype not in ("bool", "object")
    }
    graph = join_piecewise(graph, columns)
    graph, steps = resolve_missing_values(graph, head, floats)
    return on_logarithms(compare_on_inputs(graph, columns), steps)
