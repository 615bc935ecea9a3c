"""Has the client round scores that count whole votes, so that noise breaks no tie between them."""

from dataclasses import replace

import numpy as np

from hecompile.common.arrays import Floats
from hecompile.frontend.trees.rules import HOLDS, RuleSet
from hecompile.ir.graph import Graph
from hecompile.runtime.interface.steps import Interface
from hecompile.runtime.interface.tail import Apply, TailStep

_MOST_VOTERS = 4096


def with_counted_votes(
    graph: Graph, interface: Interface, rules: RuleSet
) -> tuple[Graph, Interface]:
    """Each such output gets a new key, and steps that round it take over the old one."""
    read = {name for step in interface.tail for name in step.sources}
    outputs, steps = {}, list[TailStep]()
    for key, name in graph.outputs.items():
        form = rules.results.get(name) if key in read else None
        if form and (voters := _voters(np.r_[form.matrices[HOLDS].data, form.bias])):
            outputs[f"{key}:noisy"] = name
            steps += [
                Apply(f"{key}:votes", (f"{key}:noisy",), "Mul", (None, voters)),
                Apply(f"{key}:counted", (f"{key}:votes",), "Round", (None,)),
                Apply(key, (f"{key}:counted",), "Div", (None, voters)),
            ]
        else:
            outputs[key] = name
    return Graph(graph.nodes, outputs), replace(interface, tail=(*steps, *interface.tail))


def _voters(weights: Floats) -> float | None:
    """`n`, if every weight is 0 or a multiple of the smallest, and that is `1 / n`."""
    sizes = np.unique(np.abs(weights))
    least = sizes[sizes > 1e-6].min(initial=np.inf)
    voters = round(1 / least)
    is_whole = np.allclose(sizes * voters, np.rint(sizes * voters), rtol=1e-5, atol=1e-3)
    return float(voters) if 1 <= voters <= _MOST_VOTERS and is_whole else None
