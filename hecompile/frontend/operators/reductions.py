"""Reductions, softmax, and the ranking of scores."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from hecompile.frontend.builder.algebra import dense, on_client, reduce, weighted_sum
from hecompile.frontend.builder.limits import check_size
from hecompile.frontend.builder.pointwise import apply, multiply, subtract
from hecompile.frontend.builder.softmax import log_sum_exp, softmax
from hecompile.frontend.builder.tensor import (
    Tensor,
    Value,
    concatenate,
    encrypted,
    from_blocks,
    to_blocks,
)
from hecompile.frontend.operators.registry import Call, operator
from hecompile.runtime.interface.functions import BLOCK_FUNCTIONS

_MOST_RIVALS = 32  # every pair is compared
_CLIENT = "Computed by the client, at the end of a model"


def _sum(blocks: Value) -> Tensor:
    return reduce("Sum", encrypted(blocks))


def _product(blocks: Value) -> Value:
    while (half := blocks.shape[-1] // 2) > 0:
        pairs = multiply(blocks[..., :half], blocks[..., half : 2 * half])
        blocks = concatenate([pairs, blocks[..., 2 * half :]], -1)
    return blocks[..., 0]


REDUCTIONS: Mapping[str, Callable[[Tensor], Value]] = {
    "L1": lambda x: _sum(apply("Abs", x)),
    "L2": lambda x: apply("Sqrt", _sum(multiply(x, x))),
    "LogSum": lambda x: apply("Log", _sum(x)),
    "LogSumExp": log_sum_exp,
    "Max": lambda x: reduce("Max", x),
    "Mean": lambda x: reduce("Mean", x),
    "Min": lambda x: reduce("Min", x),
    "Prod": _product,
    "Sum": _sum,
    "SumSquare": lambda x: _sum(multiply(x, x)),
}


@operator("ReduceMean ReduceProd ReduceSum ReduceSumSquare", "Exact arithmetic")
@operator("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp", "A sum and elementwise functions")
@operator("ReduceMax ReduceMin", "A maximum")
def reduction(call: Call) -> Value:
    x = call.tensor()
    axes = list({int(axis) % x.ndim for axis in np.ravel(call.constant(1, call.get("axes", [])))})
    if not axes and not call.get("noop_with_empty_axes"):
        axes = list(range(x.ndim))
    result = REDUCTIONS[call.node.op_type.removeprefix("Reduce")](to_blocks(x, axes))
    if call.node.op_type == "ReduceLogSumExp":
        result = replace(encrypted(result), notes={"log sum of": x})
    return _with_axes(call, result, x, axes)


def _with_axes(call: Call, result: Value, x: Tensor, axes: list[int]) -> Value:
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return result.reshape(kept) if call.get("keepdims") else result


@operator("CumSum", "A dense layer")
def cumulative_sum(call: Call) -> Value:
    x, axes = call.tensor(), [call.constant(1).item()]
    width = x.shape[axes[0]]
    check_size((width, width))
    earlier = np.tri(width, k=-call.get("exclusive"))
    sums = dense(to_blocks(x, axes), earlier.T if call.get("reverse") else earlier)
    return from_blocks(encrypted(sums), x.shape, axes)


@operator("LogSoftmax Softmax", "The client's at the end; else functions and products", folds=False)
@operator("Hardmax", _CLIENT, folds=False)
def normalized_scores(call: Call) -> Value:
    x, axis, name = call.inputs[0], call.get("axis"), call.node.op_type
    axes = [axis] if call.opset >= 13 else list(range(x.ndim))[axis:]
    if isinstance(x, np.ndarray):  # ONNX's reference knows only the newer meaning of `axis`.
        result = BLOCK_FUNCTIONS[name](to_blocks(x, axes)).astype(x.dtype)
        return from_blocks(np.asarray(result), x.shape, axes)
    if name == "Hardmax":
        return from_blocks(on_client(name, to_blocks(x, axes), x.dtype), x.shape, axes)
    return softmax(x, axes, logarithm=name == "LogSoftmax")


def _winner(blocks: Tensor, sign: float, last_wins_ties: bool) -> Tensor:
    """On the server: the position of the score that beats every other."""
    count = blocks.shape[-1]
    first, second = np.triu_indices(count, 1)
    lead = weighted_sum(blocks[..., np.c_[first, second]], np.array([sign, -sign]))
    first_wins = apply("Greater" if last_wins_ties else "GreaterOrEqual", lead, 0.0)
    order, each = np.arange(float(count)), np.eye(count)
    wins = dense(first_wins, (each[first] - each[second]).T, order)
    return weighted_sum(encrypted(apply("Greater", wins, count - 1.5)), order)


@operator(
    "ArgMax ArgMin", f"The client's at the end; else comparisons, of up to {_MOST_RIVALS} scores"
)
def position_of_extreme(call: Call) -> Value:
    x = call.tensor()
    axes = [call.get("axis") % x.ndim]
    blocks = to_blocks(x, axes)
    position: Value = on_client(call.node.op_type, blocks)
    if call.get("select_last_index"):
        position = subtract(blocks.shape[-1] - 1.0, on_client(call.node.op_type, blocks[..., ::-1]))
    if blocks.term is not None and 1 < blocks.shape[-1] <= _MOST_RIVALS:
        sign = 1.0 if call.node.op_type == "ArgMax" else -1.0
        winner = _winner(blocks, sign, call.get("select_last_index"))
        position = replace(encrypted(position), term=winner.term)
    return _with_axes(call, position, x, axes)


@operator("TopK", _CLIENT)
def top_k(call: Call) -> list[Value]:
    x, axes = call.tensor(), [call.get("axis")]
    count = int(np.ravel(call.constant(1, call.get("k")))[0])
    blocks, largest = to_blocks(x, axes), call.get("largest", 1)
    values = on_client("Sort", blocks, x.dtype)[..., :: -1 if largest else 1]
    positions = on_client("Descending" if largest else "Ascending", blocks)
    shape = list(x.shape)
    shape[axes[0]] = count
    return [from_blocks(y[..., :count], shape, axes) for y in (values, positions)]
