"""Before any search: does the exact graph compute what onnxruntime does?

No polynomial or parameter can make up for a difference here, so its cause is named at once.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx

from hecompile.analysis.accuracy import SCORE_SLACK, Accuracy, Judge
from hecompile.analysis.accuracy.clauses import Clause
from hecompile.analysis.accuracy.meaning import Answers
from hecompile.analysis.accuracy.promise import Promise
from hecompile.analysis.accuracy.quantities import Columns
from hecompile.common.arrays import Arrays
from hecompile.errors import AccuracyError
from hecompile.frontend import Imported
from hecompile.ir.interpreter import walk
from hecompile.ir.rewrite import take

_NARROW_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_QUANTIZING = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul")
_SWAMPING, _PROBED_ROWS = 2.0**50, 16
_EXPLAINED = 0.2
"""A disturbance explains the difference if it moves the model by this share of it."""


def require_exact(judge: Judge, imported: Imported, rows: Arrays) -> None:
    """`judge` is for the exact graph of `imported`, and `rows` are its rows of model inputs."""
    accuracy = _against_model(judge, judge.meaning.read(judge.exact))
    if accuracy.measured_excess <= 1:
        return
    cause, remedies = _cause(judge, imported, rows, accuracy)
    lines = [
        f"the tolerance of {judge.tolerance:g} is not met: even in exact arithmetic, without "
        f"encryption, the model differs from its run in onnxruntime, with {accuracy}.",
        f"The cause: {cause}.",
        "What to try:",
        *(f"  {remedy}" for remedy in (*remedies, *larger_tolerance(accuracy, judge.tolerance))),
    ]
    raise AccuracyError("\n".join(lines))


def larger_tolerance(accuracy: Accuracy, tolerance: float) -> list[str]:
    """The advice to accept this accuracy, if any tolerance would."""
    enough = 1.1 * accuracy.excess * tolerance
    return [f"--tolerance {enough:.2g}"] if enough < 0.5 and not accuracy.diverged else []


def probability_clauses(promise: Promise, found: Answers) -> Iterator[Clause]:
    """On the outputs that the promise covers only through the scores behind them."""
    limit = SCORE_SLACK * promise.tolerance
    for name, expected in promise.model.outputs.items():
        if expected.dtype.kind == "f" and name not in promise.meaning.quantities:
            positions = expected.shape[1] if expected.ndim > 2 else 1
            shape = (len(expected), -1, 1)
            weights = np.repeat(promise.by_position(positions), expected[0].size // positions, 1)
            pooled = expected.reshape(shape).astype(np.float64)
            columns = Columns(name, ("",), pooled, weights.reshape(shape), limit)
            yield from columns.clauses("column", found.outputs[name].reshape(shape))


def _against_model(judge: Judge, found: Answers) -> Accuracy:
    promise = judge.promise()
    clauses = (*promise.clauses(found), *probability_clauses(promise, found))
    return Accuracy(len(judge.weights), 0, clauses, judge.task)


def _cause(
    judge: Judge, imported: Imported, rows: Arrays, accuracy: Accuracy
) -> tuple[str, list[str]]:
    def is_explained_by(inputs: Arrays) -> bool:
        moved = _against_model(judge, replace(judge.model, outputs=imported.reference(inputs)))
        return moved.measured_excess >= _EXPLAINED * accuracy.measured_excess

    for name, values in walk(judge.graph, take(judge.inputs, slice(_PROBED_ROWS))):
        if (largest := np.abs(values).max()) > _SWAMPING:
            layers = ", ".join(map(repr, judge.graph.nodes[name].origin))
            return (
                f"values of {largest:.2g} in {layers} swamp those that are added to them",
                ["a smaller constant in that layer, if it stands for infinity"],
            )
    graph = imported.reference.model.graph
    casts = [a.i for node in graph.node for a in node.attribute if a.name == "to"]
    if any(kind in _NARROW_FLOATS for kind in (*casts, *(t.data_type for t in graph.initializer))):
        return "the model rounds its values to 16-bit floats", ["exporting it in float32"]
    if any(node.op_type in _QUANTIZING for node in graph.node):
        return "the model rounds its values to integers", ["exporting it without quantization"]
    if is_explained_by(rows):
        return "the model's outputs differ from run to run", ["exporting it in evaluation mode"]

    rng, nudged = np.random.default_rng(0), dict(rows)
    for spec in imported.interface.inputs:
        if np.dtype(spec.dtype).kind == "f":
            values = np.asarray(rows[spec.name], np.float32)
            steps = rng.choice(np.array([-1, 1], np.float32), values.shape) * (values != 0)
            nudged[spec.name] = values + steps * np.spacing(values)
    if is_explained_by(nudged):
        return (
            "the model's own float32 rounding, since a change in the last bit of its inputs moves "
            "its outputs about as far",
            ["centring large inputs before the model, so that it subtracts no large numbers"],
        )
    return (
        "the model loses its precision in float32 between its layers, as where it adds and then "
        "subtracts a large number, or else hecompile misreads one of its operators",
        ["exporting it without that step; if it has none, please report this model as a fault"],
    )
