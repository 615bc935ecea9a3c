"""report.html: one page that needs no other file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jinja2 import Environment, PackageLoader, StrictUndefined

from hecompile.analysis.accuracy.clauses import Clause
from hecompile.common.text import printable
from hecompile.ir.graph import Graph, Node
from hecompile.passes.approximate.fit import Fit
from hecompile.report import diagram, plot, scatter
from hecompile.report.names import CLAUSE_TITLES, duration, facts, kind
from hecompile.runtime.report import LayerReport, Report

_MOST_ROWS = 120
_MOST_PLOTS = 96


def page(
    report: Report,
    before: Graph,
    operators: Mapping[str, str],
    after: Graph,
    fits: Sequence[Fit],
    clauses: Sequence[Clause] = (),
) -> str:
    """`operators` has the operator of each of the model's layers, by name."""

    def operator(node: Node) -> str:
        return ", ".join(
            dict.fromkeys(operators[n] for n in node.origin if n in operators)
        ) or kind(node)

    environment = Environment(
        loader=PackageLoader("hecompile.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["duration"] = duration
    environment.filters["spec"] = format
    layers, plots = _by_origin(report.layers), plot.plots(fits)
    return environment.get_template("page.html").render(
        report=report,
        facts=facts(report),
        before=diagram.diagram(before, operator, by_layer=True),
        after=diagram.diagram(after, kind, by_layer=False),
        titles=CLAUSE_TITLES,
        scatters=scatter.scatters(clauses),
        row=diagram.ROW,
        layers=layers[:_MOST_ROWS],
        other_layers=layers[_MOST_ROWS:],
        slowest=max((layer.estimated_seconds for layer in layers), default=0) or 1,
        plots=plots[:_MOST_PLOTS],
        other_plots=len(plots[_MOST_PLOTS:]),
        width=plot.WIDTH,
        height=plot.HEIGHT,
    )


def _by_origin(layers: Sequence[LayerReport]) -> list[LayerReport]:
    """Too many steps to read are summed by kind and origin."""
    if len(layers) <= _MOST_ROWS:
        return list(layers)
    sums: dict[object, LayerReport] = {}
    for layer in layers:
        if earlier := sums.get((layer.kind, layer.origin)):
            layer = replace(
                layer,
                size=earlier.size + layer.size,
                depth=layer.depth or earlier.depth,
                estimated_seconds=earlier.estimated_seconds + layer.estimated_seconds,
            )
        sums[layer.kind, layer.origin] = layer
    return list(sums.values())
