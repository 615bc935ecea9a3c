"""Resize, whose many modes are all linear and act on each axis by itself."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from hecompile.frontend.builder.algebra import weighted_sum
from hecompile.frontend.builder.elements import along
from hecompile.frontend.builder.limits import check_size
from hecompile.frontend.builder.pointwise import add, multiply
from hecompile.frontend.builder.tensor import Tensor, Value
from hecompile.frontend.onnx.sessions import session
from hecompile.frontend.operators.registry import Call, operator

_Array = NDArray[Any]


def _runner(call: Call) -> Callable[[_Array], _Array]:
    names = list(call.node.input)
    constants = {name: call.constant(i) for i, name in enumerate(names) if i and name}
    graph = onnx.helper.make_graph(
        [call.node],
        "resize",
        [onnx.helper.make_tensor_value_info(names[0], onnx.TensorProto.FLOAT, call.tensor().shape)],
        [onnx.helper.make_tensor_value_info(call.node.output[0], onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    run = session(
        onnx.helper.make_model_gen_version(
            graph, opset_imports=[onnx.helper.make_opsetid("", call.opset)]
        )
    )
    return lambda x: run([call.node.output[0]], {names[0]: np.ascontiguousarray(x, np.float32)})[0]


@operator("Resize Upsample", "Data movement or weighted sums")
def resize(call: Call) -> Value:
    """The weights are read off onnxruntime's answers to unit inputs, one axis at a time."""
    x: Tensor = call.tensor()
    call.check_output_sizes()
    run, shape = _runner(call), x.shape
    outside = run(np.zeros(shape))  # What extrapolation fills in.
    coverage = run(np.ones(shape)) - outside
    anchor = np.unravel_index(np.argmax(coverage), coverage.shape)
    for axis, size in enumerate(shape):
        line = (*anchor[:axis], slice(None), *anchor[axis + 1 :])

        def respond(values: _Array, axis: int = axis, line: Any = line) -> _Array:
            return np.asarray(
                (run(np.broadcast_to(along(values, axis, len(shape)), shape)) - outside)[line]
            )

        marks = np.random.default_rng(0).random(size, np.float32)
        if outside.shape[axis] == size and np.allclose(respond(marks), marks, rtol=0, atol=1e-6):
            continue
        check_size((size, outside.shape[axis]))
        weights = np.stack([respond(np.arange(size) == i) for i in range(size)], axis=1)
        x = _along_axis(x, axis, np.where(np.abs(weights) > 1e-6, weights, 0))
    inside = np.abs(coverage) > 1e-6
    return x if inside.all() else add(multiply(x, inside), outside)


def _along_axis(x: Tensor, axis: int, weights: _Array) -> Tensor:
    width = max(1, int(np.count_nonzero(weights, axis=1).max()))
    taps = np.argsort(weights == 0, axis=1, kind="stable")[:, :width]
    weights = np.take_along_axis(weights, taps, axis=1)
    check_size((x.size // x.shape[axis], taps.size))
    blocks = x.view(lambda ids: np.moveaxis(ids, axis, -1)[..., taps])
    nearest = width == 1 and (weights == 1).all()
    y = blocks[..., 0] if nearest else weighted_sum(blocks, weights)
    return y.view(lambda ids: np.moveaxis(ids, -1, axis))
