"""A finished job's report."""

from collections.abc import Iterator
from math import ceil

from hecompile.analysis.accuracy import Accuracy
from hecompile.compiler.input_ranges import is_only_compared
from hecompile.compiler.job import Job, Result
from hecompile.compiler.sample import HELD_OUT_SHARE
from hecompile.ir.graph import Input
from hecompile.report.names import kind
from hecompile.runtime.report import LayerReport, Report

_FEWEST_ROWS = 100
_THIN_MARGIN = 1.1
_RULE_OF_THREE = 3
"""If no prediction in n rows changed, fewer than 3 / n will, with 95% confidence."""


def describe(job: Job, result: Result, backend_reason: str) -> Report:
    figures, accuracy, options = result.lowered.figures, result.accuracy, job.options
    costs = {layer.node: layer for layer in figures.layers}
    layers = tuple(
        LayerReport(
            name,
            kind(node),
            node.origin,
            node.size,
            costs[name].depth if name in costs else None,
            costs[name].seconds if name in costs else 0.0,
        )
        for name, node in job.graph.nodes.items()
        if not isinstance(node, Input)
    )
    named = ("ring_degree", "modulus_bits", "bootstraps", "lookups")
    return Report(
        backend=result.lowered.backend,
        backend_reason=backend_reason,
        depth=figures.depth,
        security_bits=options.security,
        batch_size=options.batch_size,
        task=job.judge.task,
        tolerance=options.tolerance,
        disagreement=accuracy.disagreement,
        changed_predictions=accuracy.changed,
        relative_error=accuracy.error,
        measured_rows=accuracy.rows,
        calibrated=job.sample.calibrated,
        request_bytes=figures.request_bytes,
        response_bytes=figures.response_bytes,
        evaluation_key_bytes=figures.evaluation_key_bytes,
        estimated_seconds=figures.estimated_seconds,
        estimated_memory_bytes=figures.estimated_memory_bytes,
        **{
            name: ceil(float(figures.parameters[name]))
            for name in named
            if name in figures.parameters
        },
        parameters=dict(figures.parameters),
        model_layers=tuple(layer.operator for layer in job.imported.layers),
        layers=layers,
        passes=job.passes,
        notes=tuple(_notes(job, accuracy)),
    )


def _notes(job: Job, accuracy: Accuracy) -> Iterator[str]:
    sample, interface, tolerance = job.sample, job.imported.interface, job.options.tolerance
    if not sample.calibrated:
        is_bounded = (s.tokens or is_only_compared(interface, s) for s in interface.inputs)
        if not job.options.input_range and not all(is_bounded):
            yield "Inputs are taken to lie in [-1, 1]. Pass --input-range if they do not."
        yield "Accuracy was measured on made-up rows. Pass --calibration to use real ones."
        return
    needed = ceil(_RULE_OF_THREE / tolerance) if accuracy.changed is not None else _FEWEST_ROWS
    if sample.held_out < needed:
        yield (
            f"Too few calibration rows to support the figure: {sample.held_out:,} were held out, "
            f"and a tolerance of {tolerance:g} needs {needed:,}. Pass at least "
            f"{ceil(needed / HELD_OUT_SHARE):,} rows in all."
        )
    elif accuracy.excess > _THIN_MARGIN:
        yield f"The margin is thin: the program has {accuracy}."
