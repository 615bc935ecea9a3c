"""If, Loop and Scan, which are resolved at compile time: an encrypted value cannot steer them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from hecompile.frontend.builder.algebra import squared_distances
from hecompile.frontend.builder.limits import MAX_NODES, NotConstant, TooLarge
from hecompile.frontend.builder.pointwise import detached
from hecompile.frontend.builder.tensor import Tensor, Value, stack
from hecompile.frontend.operators.registry import Call

Body = Callable[[onnx.GraphProto, Sequence[Any]], list[Any]]
"""Lowers a subgraph on values for its inputs, and returns its outputs."""
MOST_OPEN_STEPS = 4096
"""For a loop that only its own condition ends."""


def _branch(call: Call, lower: Body) -> list[Any]:
    return lower(call.get("then_branch" if call.constant(0).item() else "else_branch"), [])


def _loop(call: Call, lower: Body) -> list[Any]:
    body, state = call.get("body"), list(call.inputs[2:])
    most, going = call.constant(0), call.constant(1)
    count = None if most is None else max(int(most.item()), 0)
    can_stop = going is not None and not _is_passed_on(body, 1, 0)
    steps: Iterable[int]
    if count is None or can_stop:
        steps = range(count if count is not None and count <= MAX_NODES else MOST_OPEN_STEPS)
    else:
        steps = _steps(call, body, count)
    going, done, slices = np.array(True) if going is None else going, 0, []
    for step in steps:
        if not going.item():
            break
        again, *results = lower(body, [np.array(step, np.int64), going, *state])
        if can_stop and not isinstance(going := again, np.ndarray):
            raise NotConstant(
                "ends on a condition that depends on the model's inputs; "
                "export it with a fixed number of steps",
                call.node.output[0],
            )
        state, done = _carried(results[: len(state)]), done + 1
        slices.append(results[len(state) :])
    if going.item() and done != count:
        raise TooLarge(
            f"has not ended after {done:,} steps, which is the limit for a loop that does not "
            "state their number; export it with a fixed number of steps"
        )
    scanned = len(body.output) - 1 - len(state)
    return [*state, *(_stacked([row[i] for row in slices], 0) for i in range(scanned))]


def _scan(call: Call, lower: Body) -> list[Any]:
    if call.opset < 9:
        raise ValueError("it has the form of opset 8; export the model with a later one")
    body, count = call.get("body"), call.get("num_scan_inputs")
    state, scanned = list(call.inputs[:-count]), len(body.output) - len(call.inputs) + count
    axes, backward = (call.get(f"scan_input_{key}", [0] * count) for key in ("axes", "directions"))
    sequences = [
        x.transpose([axis % x.ndim, *(a for a in range(x.ndim) if a != axis % x.ndim)])[
            :: -1 if back else 1
        ]
        for x, axis, back in zip(call.inputs[-count:], axes, backward, strict=True)
    ]
    axes, backward = (call.get(f"scan_output_{k}", [0] * scanned) for k in ("axes", "directions"))
    if _is_distances(body, state, sequences) and axes == backward == [0]:
        return [state[0], squared_distances(state[0], sequences[0]).transpose([1, 0])]
    slices = []
    for step in _steps(call, body, sequences[0].shape[0]):
        results = lower(body, [*state, *(x[step, ...] for x in sequences)])
        state = _carried(results[: len(state)])
        slices.append(results[len(state) :])
    return state + [
        _stacked([row[i] for row in slices][:: -1 if back else 1], axis)
        for i, (axis, back) in enumerate(zip(axes, backward, strict=True))
    ]


CONTROL_FLOW: Mapping[str, tuple[Callable[[Call, Body], list[Any]], str]] = {
    "If": (_branch, "The branch that a constant condition picks"),
    "Loop": (_loop, "Unrolled, if the number of steps does not depend on the inputs' values"),
    "Scan": (_scan, "Unrolled, if the number of steps does not depend on the inputs' values"),
}
"""Each operator's lowering, and what it becomes, for the table in the docs."""


def _steps(call: Call, body: onnx.GraphProto, count: int) -> Iterable[int]:
    if (total := count * max(len(body.node), 1)) > MAX_NODES:
        raise TooLarge(
            f"has {count:,} steps, which unroll to {total:,} nodes, and the limit is "
            f"{MAX_NODES:,}; export it for shorter sequences"
        )
    return call.builder.unrolled(count)


def _carried(state: Sequence[Any]) -> list[Any]:
    return [detached(x) if isinstance(x, Tensor) and x.expression else x for x in state]


def _stacked(slices: Sequence[Value], axis: int) -> Value:
    return stack(slices, axis) if slices else np.zeros(0, np.float32)


def _source(body: onnx.GraphProto, name: str) -> str:
    """The value that `name` is a copy of."""
    for node in reversed(body.node):
        if node.op_type == "Identity" and node.output[0] == name:
            name = node.input[0]
    return name


def _is_passed_on(body: onnx.GraphProto, given: int, returned: int) -> bool:
    return bool(_source(body, body.output[returned].name) == body.input[given].name)


def _is_distances(body: onnx.GraphProto, state: Sequence[Any], sequences: Sequence[Any]) -> bool:
    """Whether the body is how scikit-learn's exporter spells the distances to a table's rows."""
    match state, sequences, [node for node in body.node if node.op_type != "Identity"]:
        case [Tensor(ndim=2)], [np.ndarray(ndim=2)], [difference, total]:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in total.attribute}
            given = [t for t in body.initializer if [t.name] == total.input[1:]]
            axes = (
                onnx.numpy_helper.to_array(given[0]).tolist() if given else attributes.get("axes")
            )
            return (
                (difference.op_type, total.op_type) == ("Sub", "ReduceSumSquare")
                and {*difference.input} == {value.name for value in body.input}
                and (total.input[0], axes) == (difference.output[0], [1])
                and attributes.get("keepdims") == 0
                and [_source(body, y.name) for y in body.output]
                == [body.input[0].name, *total.output]
            )
    return False
