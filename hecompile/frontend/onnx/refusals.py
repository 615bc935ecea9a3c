"""The one message that says why a model cannot be compiled, and what would mend it."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from hecompile.common.text import printable
from hecompile.errors import ModelError
from hecompile.frontend.onnx.loading import OLDEST_OPSET, opsets
from hecompile.frontend.onnx.ordering import fed_inputs, needed

_MOST_LAYERS = 8


@dataclass(frozen=True)
class Problem:
    """Why one node, or one output, is refused."""

    operator: str
    layer: str
    reason: str
    mixes_rows: bool = False
    not_constant: str | None = None
    """The value that would have to be a constant."""
    drawn_from: tuple[str, ...] = ()
    """For a random draw, the computed values that it reads."""


def refusal(
    model: onnx.ModelProto, problems: Sequence[Problem], sound_outputs: Sequence[str]
) -> ModelError:
    """`sound_outputs` are those that no refused node leads to."""
    layers = defaultdict(list)
    for problem in problems:
        layers[problem.operator, problem.reason].append(repr(problem.layer))
    lines = ["the model cannot be computed under encryption:"]
    for (operator, reason), names in layers.items():
        more = f" and {len(names) - _MOST_LAYERS:,} more" * (len(names) > _MOST_LAYERS)
        lines.append(f"  {printable(operator)} ({', '.join(names[:_MOST_LAYERS])}{more}) {reason}")
    return ModelError("\n".join([*lines, *_advice(model, problems, sound_outputs)]))


def _advice(model: onnx.ModelProto, problems: Sequence[Problem], sound: Sequence[str]) -> list[str]:
    if opsets(model).get("", OLDEST_OPSET) < OLDEST_OPSET:
        return [f"Export the model with opset {OLDEST_OPSET} or later."]
    advice = []
    if settings := _settings(model.graph, problems):
        options = _options("--fix", [f"{name}=VALUE" for name in settings])
        advice.append(f"If it is the same for every row, give the setting's value: {options}")
    if sound:
        advice.append(f"The other outputs do not need this: {_options('--outputs', sound)}")
    elif problems[0].drawn_from:
        options = _options("--outputs", problems[0].drawn_from)
        advice.append(f"Compile what it draws from, and draw after decrypting: {options}")
    if any(problem.mixes_rows for problem in problems) and _has_two_free_axes(model.graph):
        advice.append("If a free axis is a length and not the batch, pass calibration rows.")
    start = "Or replace" if advice else "Replace"
    return [*advice, f"{start} these nodes, or compute them outside the model; see docs/models.md."]


def _settings(graph: onnx.GraphProto, problems: Sequence[Problem]) -> list[str]:
    """The inputs that would mend every problem as constants, unless they are all the inputs."""
    if not all(problem.not_constant for problem in problems):
        return []
    values = [problem.not_constant for problem in problems if problem.not_constant]
    # Shapes are constants already.
    nodes = [node for node in graph.node if node.op_type not in ("Shape", "Size")]
    read = {*values, *(name for _, reads in needed(nodes, values) for name in reads)}
    inputs = [value.name for value in fed_inputs(graph)]
    settings = [name for name in inputs if name in read]
    return settings if len(settings) < len(inputs) else []


def _has_two_free_axes(graph: onnx.GraphProto) -> bool:
    """With a first axis of 1 as well, the one free axis may be a length."""
    for value in fed_inputs(graph):
        sizes = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        if sum(size <= 0 for size in sizes) + (sizes[:1] == [1]) > 1:
            return True
    return False


def _options(option: str, values: Sequence[str]) -> str:
    return printable(" ".join(f"{option} {shlex.quote(value)}" for value in values))
