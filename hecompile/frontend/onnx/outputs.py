"""Where the rows are in a model's outputs, and which node or client step gives each output."""

from typing import Any

import numpy as np

from hecompile.frontend.builder.elements import batch_axis, elements_of, rows_of
from hecompile.frontend.builder.graph_builder import GraphBuilder
from hecompile.frontend.builder.limits import MixesRows, Unsupported
from hecompile.frontend.builder.tensor import Tensor, stack
from hecompile.frontend.onnx.batching import Batching, plain
from hecompile.frontend.operators.ml import ScoreMap
from hecompile.frontend.operators.text import as_numbers
from hecompile.runtime.interface.steps import ModelOutput


def model_output(
    builder: GraphBuilder, batching: Batching, name: str, value: Any
) -> tuple[ModelOutput, int | None]:
    """The output that has this value, and its batch axis. A sequence is stacked into one array."""
    value, columns = (value.scores, value.classes) if isinstance(value, ScoreMap) else (value, ())
    if isinstance(value, list):
        if len({(getattr(x, "shape", None), getattr(x, "dtype", None)) for x in value}) != 1:
            raise Unsupported("is a sequence whose items differ in shape or type")
        if isinstance(value[0], ScoreMap):
            raise Unsupported("is a sequence of maps; export the model with zipmap=False")
        value = stack([as_numbers(x) for x in value], 0)
    if not (value := as_numbers(value)).size:
        raise Unsupported("is empty")
    if not isinstance(value, Tensor):
        if batching.dynamic or value.dtype.kind == "O":
            raise Unsupported("does not depend on the model's inputs")
        value = Tensor.of(builder, builder.elements.constant(value), value.dtype)
    batch = batching.rows
    ids = value.ids if value.clear is None else value.clear
    if batch > 1:
        axis = batch_axis(rows_of(ids), batch)
        if axis is None or not rows_of(ids).any():
            raise MixesRows
    else:
        likely = [a for a in batching.axes.values() if a is not None]
        axis = next((a for a in (*likely, 0) if likely and ids.shape[a : a + 1] == (1,)), None)
    first, *others = (
        np.split(elements_of(ids), batch, axis) if axis is not None else [elements_of(ids)]
    )
    if not all(np.array_equal(first, other) for other in others):
        raise MixesRows
    shape = tuple(size for i, size in enumerate(first.shape) if i != axis or size > 1)
    source = builder.select(first, shape) if value.clear is None else builder.tail.select(first)
    return ModelOutput(name, source, shape, plain(value.dtype).name, columns), axis
