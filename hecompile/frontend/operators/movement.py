"""Operators that only move data, and those that read a shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hecompile.common.arrays import Indices
from hecompile.frontend.builder.algebra import weighted_sum
from hecompile.frontend.builder.limits import Unsupported, check_size
from hecompile.frontend.builder.pointwise import apply, multiply
from hecompile.frontend.builder.tables import flags
from hecompile.frontend.builder.tensor import (
    Tensor,
    Value,
    concatenate,
    encrypted,
    move,
    stack,
    to_blocks,
)
from hecompile.frontend.operators.registry import Call, operator

MOVED = "Data movement"


def run_on_ids(call: Call, data: Sequence[int]) -> list[Value]:
    """Run the node with ids in place of the inputs at `data`. The others must be constant."""
    inputs = [None if i in data else call.constant(i) for i in range(len(call.inputs))]
    call.check_output_sizes()

    def rearrange(*ids: Any) -> list[Any]:
        replaced = dict(zip(data, ids, strict=True))
        return call.run([replaced.get(i, value) for i, value in enumerate(inputs)])

    return move(rearrange, *(call.inputs[i] for i in data))


@operator(
    "Compress DepthToSpace Expand GatherND Reshape ReverseSequence Slice "
    "SpaceToDepth Split Squeeze Tile Transpose Trilu",
    MOVED,
)
def rearranged(call: Call) -> list[Value]:
    return run_on_ids(call, [0])


@operator("GatherElements", f"{MOVED}; comparisons and products if the indices are computed")
def gather_elements(call: Call) -> list[Value]:
    data, indices = call.inputs
    if not isinstance(indices, Tensor):
        return run_on_ids(call, [0])
    axis = call.get("axis") % data.ndim
    count = data.shape[axis]
    # Each index chooses among the elements of its line along the axis.
    lines = data[tuple(slice(None if a == axis else n) for a, n in enumerate(indices.shape))]
    options = to_blocks(lines, [axis]).reshape(
        [*lines.shape[:axis], 1, *lines.shape[axis + 1 :], count]
    )
    wrapped = apply("Wrap", indices, 0.0, float(count)) if not indices.scores else indices
    chosen = multiply(flags(encrypted(wrapped).astype(np.int64), np.arange(count)), options)
    return [weighted_sum(encrypted(chosen), 1.0).astype(data.dtype)]


@operator("Flatten", MOVED)
def flatten(call: Call) -> Value:
    x = call.tensor()
    return x.reshape([int(np.prod(x.shape[: call.get("axis")])), -1])


@operator("Unsqueeze", MOVED, folds=False)
def unsqueeze(call: Call) -> list[Value]:
    axes = tuple(np.ravel(call.constant(1, call.get("axes"))))
    return move(lambda ids: [np.expand_dims(ids, axes)], call.inputs[0])


@operator("Concat", MOVED)
def concat(call: Call) -> Value:
    call.check_output_sizes()
    return concatenate([x for x in call.inputs if x.size or x.ndim > 1], call.get("axis"))


@operator("ScatterElements ScatterND", f"{MOVED}, without a reduction")
def scatter(call: Call) -> list[Value]:
    if call.get("reduction", "none") != "none":
        raise Unsupported("is supported only without a reduction")
    return run_on_ids(call, [0, 2])


def cropped(ids: Indices, margins: Indices) -> Indices:
    """Less `margins[axis] = (before, after)` on the last axes."""
    sizes = ids.shape[ids.ndim - len(margins) :]
    return ids[(..., *(slice(a, max(n - b, 0)) for (a, b), n in zip(margins, sizes, strict=True)))]


@operator("Pad", MOVED, folds=False)
def pad(call: Call) -> list[Value]:
    x, mode = call.inputs[0], call.get("mode")
    axes = np.ravel(call.constant(3, np.arange(x.ndim)))
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[axes] = np.reshape(call.constant(1, call.get("pads")), (2, -1)).T
    growth = np.maximum(widths, 0)
    check_size(growth.sum(axis=1) + x.shape)

    def padded(ids: Any, filler: Any) -> list[Any]:
        if mode == "constant":
            return [
                cropped(np.pad(ids, growth, constant_values=filler.ravel()[0]), growth - widths)
            ]
        return [np.pad(cropped(ids, growth - widths), growth, mode)]

    return move(padded, x, call.value(2, np.array(call.get("value", 0), x.dtype)))


@operator("Identity", "Nothing", folds=False)
def identity(call: Call) -> list[Any]:
    return [call.inputs[0]]


@operator("Dropout", "Nothing", folds=False)
def dropout(call: Call) -> list[Value]:
    if call.constant(2, False) and call.constant(1, 0.5):
        raise Unsupported("is in training mode; call model.eval() before exporting")
    return [call.inputs[0], np.ones(call.inputs[0].shape, bool)]


@operator("Shape", "A constant", folds=False)
def shape(call: Call) -> Value:
    return np.array(call.inputs[0].shape[call.get("start") : call.get("end")], np.int64)


@operator("Size", "A constant", folds=False)
def size(call: Call) -> Value:
    return np.array(call.inputs[0].size, np.int64)


@operator("SequenceConstruct", MOVED)
def sequence_construct(call: Call) -> list[Any]:
    return [list(call.inputs)]


@operator("SequenceEmpty", MOVED, folds=False)
def sequence_empty(call: Call) -> list[Any]:
    return [[]]


@operator("SequenceInsert", MOVED, folds=False)
def sequence_insert(call: Call) -> list[Any]:
    items, item = call.inputs[:2]
    at = call.constant(2, np.array(len(items))).item()
    return [[*items[:at], item, *items[at:]]]


@operator("SequenceLength", "A constant", folds=False)
def sequence_length(call: Call) -> Value:
    return np.array(len(call.inputs[0]), np.int64)


@operator("SequenceAt", MOVED)
def sequence_at(call: Call) -> list[Value]:
    return [call.inputs[0][call.constant(1).item()]]


@operator("SplitToSequence", MOVED)
def split_to_sequence(call: Call) -> list[Any]:
    split = [call.constant(i) for i in range(1, len(call.inputs))]
    return [move(lambda ids: call.run([ids, *split])[0], call.inputs[0])]


@operator("ConcatFromSequence", MOVED)
def concat_from_sequence(call: Call) -> Value:
    parts: list[Tensor] = call.inputs[0]
    return (stack if call.get("new_axis") else concatenate)(parts, call.get("axis"))
