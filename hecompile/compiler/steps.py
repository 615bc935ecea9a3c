"""The steps that rewrite a job's graph, each with its line for the report."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from hecompile.analysis.accuracy import Accuracy
from hecompile.analysis.depth import depth
from hecompile.analysis.ranges import interval_bounds
from hecompile.common.progress import announce
from hecompile.compiler.job import Job
from hecompile.ir.graph import Function, Graph, Linear, Maximum, Node, Polynomial
from hecompile.passes.approximate.degrees import find_degrees
from hecompile.passes.approximate.replace import Style
from hecompile.passes.fitting.layerwise import rows_to_fit
from hecompile.passes.fuse_linear import fuse_linear
from hecompile.passes.round_weights import quantize

_THINNEST_MARGIN = 2
_EXPONENTS = (2, 3, 4, 6, 8)
_SHARE_BEFORE_ROUNDING = 0.5
"""How much of the tolerance polynomials may use if weights are to be rounded as well."""


def hand_to_client(job: Job) -> Job:
    """The front end has done this already, so there is only the telling."""
    layers = [layer.operator for layer in job.imported.layers if layer.on_client]
    return job.after("hand to client", f"{_listed(layers)} left the circuit") if layers else job


def fuse(job: Job) -> Job:
    fused = fuse_linear(job.graph)
    judge = replace(job.judge, graph=fused)
    return job.after("fuse linear", _compared(job.graph, fused), graph=fused, judge=judge)


def approximate(job: Job) -> Job:
    nodes = job.graph.nodes
    if not any(isinstance(node, Function | Maximum) for node in nodes.values()):
        return job
    quantizes = job.options.quantize == "pow2"
    bounds = job.sample.bounds(job.imported)
    proven = None if job.sample.calibrated else interval_bounds(job.graph, bounds)
    style = Style(proven=proven, binary_scales=quantizes)
    rows = job.sample.for_fitting(job.imported)
    outcome = find_degrees(
        job.graph, rows, job.judge, style, _SHARE_BEFORE_ROUNDING if quantizes else 1
    )
    fitted, accuracy = outcome.best.approximation, outcome.best.accuracy
    # Real rows that meet the tolerance will do. The report tells of the thin margin.
    is_borne_out = job.sample.calibrated and accuracy.measured_excess <= 1
    if accuracy.excess > (_THINNEST_MARGIN if is_borne_out else 1):
        blame = ", ".join(f"{layer}, {share:.0%}" for layer, share in outcome.blame[:5])
        raise job.refusal(
            f"the best polynomials leave {accuracy}.\n"
            f"Layers at fault, with their share of the error: {blame}",
            *job.larger_tolerance(accuracy),
            *["more calibration rows, and none that are unlike the rest"] * job.sample.calibrated,
            "a smoother function in those layers, or normalization before them",
        )
    counts = Counter(_replacement(nodes[name], degree) for name, degree in fitted.degrees.items())
    replaced = "; ".join(text + f" ({n} times)" * (n > 1) for text, n in counts.items())
    change = (
        f"{replaced}. Chosen in {outcome.trials} {'trial' if outcome.trials == 1 else 'trials'}: "
        f"depth {depth(fitted.graph)}, with {accuracy}"
    )
    return job.after("approximate", change, graph=fitted.graph, fits=fitted.fits)


def round_weights(job: Job) -> Job:
    if job.options.quantize == "none":
        return job
    rows = rows_to_fit(job.graph, job.sample.for_fitting(job.imported))
    has_series = any(isinstance(node, Polynomial) for node in job.graph.nodes.values())

    @cache
    def attempt(exponents: int, coefficients: bool) -> tuple[Graph, Accuracy]:
        announce(f"Rounding weights to {exponents} powers of two")
        rounded = quantize(job.graph, rows, exponents, coefficients)
        return rounded, job.judge.test(rounded)

    coefficients = has_series and attempt(_EXPONENTS[-1], True)[1].passes
    for exponents in _EXPONENTS:
        graph, accuracy = attempt(exponents, coefficients)
        if accuracy.passes:
            break
    else:
        cause = f"weights that are powers of two leave {accuracy}"
        raise job.refusal(cause, *job.larger_tolerance(accuracy), "--quantize none")
    before, after = (
        sum(
            (f.weight != 0).sum()
            for n in g.nodes.values()
            if isinstance(n, Linear)
            for f in n.factors
        )
        for g in (job.graph, graph)
    )
    change = f"{after:,} of {before:,} weights are left, with {exponents} powers of two to a filter"
    if has_series:
        change += "; polynomial coefficients are " + (
            "rounded too" if coefficients else "not rounded, since that breaks the tolerance"
        )
    return job.after("round to powers of two", f"{change}; {accuracy}", graph=graph)


def _replacement(node: Node, degree: int) -> str:
    if isinstance(node, Function):
        return f"{node.label} by degree {degree}"
    return "Maximum by the scaled mean" if degree == 1 else f"Maximum by degree {degree}"


def _compared(before: Graph, after: Graph) -> str:
    layers = [len(graph.nodes) - len(graph.inputs) for graph in (before, after)]
    return f"{layers[0]} nodes became {layers[1]}, and depth {depth(before)} became {depth(after)}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
