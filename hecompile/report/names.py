"""The words and numbers that the summary and the page share."""

from collections.abc import Iterable
from itertools import groupby

from rich.filesize import decimal

from hecompile.ir.graph import Function, Multiply, Node, Polynomial
from hecompile.runtime.report import Report

_MOST_NAMED = 12


def kind(node: Node) -> str:
    match node:
        case Multiply() if node.left == node.right:
            return "Square"
        case Polynomial():
            return f"Polynomial {node.coefficients.shape[1] - 1}"
        case Function():
            return node.label
        case _:
            return type(node).__name__


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.{seconds < 10:d}f} s"


def _layers(kinds: Iterable[str]) -> str:
    """In order if they are few, else counted."""
    kinds = list(kinds)
    if len(kinds) <= _MOST_NAMED:
        return f"{len(kinds)}: {', '.join(kinds)}" if kinds else "0"
    counts = sorted(((len(list(run)), name) for name, run in groupby(sorted(kinds))), reverse=True)
    named = ", ".join(f"{count} {name}" for count, name in counts[:_MOST_NAMED])
    return f"{len(kinds)}: {named}{', ...' if len(counts) > _MOST_NAMED else ''}"


def facts(report: Report) -> dict[str, str]:
    """The few lines that say what was compiled."""
    parameters = f"{report.lookups:,} table lookups" if report.lookups is not None else ""
    if report.ring_degree:
        parameters = f"ring degree {report.ring_degree:,}, modulus of {report.modulus_bits} bits"
        parameters += f", {report.bootstraps} bootstraps" if report.bootstraps else ""
    rows = f"{report.measured_rows:,} {'held-out' if report.calibrated else 'made-up'} rows"
    batch = f"{report.batch_size:,} {'row' if report.batch_size == 1 else 'rows'}"
    changed = report.changed_predictions
    return {
        "Layers before": _layers(report.model_layers),
        "Layers after": _layers(layer.kind for layer in report.layers),
        "Back end": f"{report.backend.upper()}: {report.backend_reason}",
        "Depth": str(report.depth),
        "Parameters": parameters,
        "Security": f"{report.security_bits} bits",
        "Sizes": (
            f"request {decimal(report.request_bytes)}, response {decimal(report.response_bytes)}, "
            f"evaluation key {decimal(report.evaluation_key_bytes)}"
        ),
        "Estimate": (
            f"{duration(report.estimated_seconds)} for {batch} on one thread, "
            f"in {decimal(report.estimated_memory_bytes)}"
        ),
        "Task": f"{report.task}, tolerance {report.tolerance:g}",
        "Measured error": (
            ("" if changed is None else f"{changed:.2%} of predictions changed, ")
            + f"relative RMS error {report.relative_error:.2g} (simulated, {rows})"
        ),
    }
