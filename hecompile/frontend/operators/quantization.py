"""Quantized models. Rounding and saturation stay in the graph, as one elementwise function."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from hecompile.frontend.builder.algebra import matmul
from hecompile.frontend.builder.elements import along
from hecompile.frontend.builder.limits import Unsupported
from hecompile.frontend.builder.pointwise import add, apply, detached, multiply, subtract
from hecompile.frontend.builder.provenance import Dequantized, QuantizedScores
from hecompile.frontend.builder.tensor import Tensor, Value, encrypted
from hecompile.frontend.operators.convolution import conv_of
from hecompile.frontend.operators.registry import Call, numbers, operator

_INTEGER = "A dense layer or a convolution"


def _spread(call: Call, values: NDArray[Any], x: Value) -> NDArray[Any]:
    """A scale or a zero point, for the whole tensor, for each slice or for each block."""
    values, axis = numbers(values), call.get("axis", 1)
    if values.size == 1:
        return values.reshape(())
    if block := call.get("block_size"):
        return numbers(np.take(values, np.arange(x.shape[axis]) // block, axis))
    return along(values, axis, x.ndim)


def _limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    unsigned, integer, bits = dtype.name.partition("int")
    if not integer:
        raise Unsupported(f"is supported only for integers, not for {dtype}")
    count = 2.0 ** int(bits)
    return (0.0, count - 1) if unsigned else (-count / 2, count / 2 - 1)


def _grid(scale: NDArray[Any], zero: NDArray[Any], dtype: np.dtype[Any]) -> Dequantized:
    return Dequantized(scale.tobytes(), zero.tobytes(), dtype)


def _quantized(x: Value, scale: NDArray[Any], zero: NDArray[Any], dtype: np.dtype[Any]) -> Value:
    low, high = _limits(dtype)
    steps = apply("Div", x, scale)
    if isinstance(x, Tensor) and x.provenance == _grid(scale, zero, dtype):
        return add(steps, zero).astype(dtype)
    rounded = add(apply("Round", steps), zero)
    return apply("Clip", rounded, low, high).astype(dtype)


@operator("QuantizeLinear", "An elementwise function")
def quantize(call: Call) -> Value:
    x = call.tensor()
    declared = onnx.helper.tensor_dtype_to_np_dtype(
        call.get("output_dtype") or onnx.TensorProto.UINT8
    )
    zero = call.constant(2, np.zeros((), declared))
    y = _quantized(x, _spread(call, call.constant(1), x), _spread(call, zero, x), zero.dtype)
    y = encrypted(y)
    return replace(y, provenance=QuantizedScores(x)) if x.scores else y


@operator("DequantizeLinear", "A scale and a bias", folds=False)
def dequantize(call: Call) -> Value:
    x, dtype = call.inputs[0], call.constant(1).dtype
    if declared := call.get("output_dtype"):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared)
    scale, zero = (_spread(call, call.constant(i, np.zeros(())), x) for i in (1, 2))
    y = multiply(subtract(x, zero), scale).astype(dtype)
    if not isinstance(y, Tensor):
        return y
    if isinstance(x.provenance, QuantizedScores) and _holds_probabilities(x.dtype, scale, zero):
        # The scale must stay on the server, so the client leaves final probabilities unrounded.
        y = replace(y, clear=x.provenance.scores.clear, scores=True)
    return replace(y, provenance=_grid(scale, zero, x.dtype))


def _holds_probabilities(dtype: np.dtype[Any], scale: NDArray[Any], zero: NDArray[Any]) -> bool:
    low, high = _limits(dtype)
    return bool(np.all((zero == low) & ((high - zero) * scale <= 1.01)))


@operator("DynamicQuantizeLinear", "Nothing: the values stay unrounded")
def dynamic_quantize(call: Call) -> list[Value]:
    """Its scale depends on the whole batch, and any scale stands for the same real numbers."""
    return [detached(call.inputs[0]), np.ones((), np.float32), np.zeros((), np.uint8)]


def _centred(call: Call, index: int, zero: int, axis: int) -> Value:
    x = call.inputs[index]
    return subtract(x, _for_axis(call.constant(zero, np.zeros(())), axis, x))


def _for_axis(values: NDArray[Any], axis: int, x: Value) -> NDArray[Any]:
    return along(values, axis, x.ndim) if values.ndim == 1 and values.size > 1 else values


@operator("MatMulInteger", _INTEGER)
def matmul_integer(call: Call) -> Value:
    return matmul(_centred(call, 0, 2, -2), _centred(call, 1, 3, -1)).astype(np.int32)


@operator("ConvInteger", _INTEGER)
def conv_integer(call: Call) -> Value:
    call.constant(1)
    x, weight = encrypted(_centred(call, 0, 2, 1)), numbers(_centred(call, 1, 3, 0))
    return conv_of(call, x, weight, 0.0).astype(np.int32)


def _requantized(call: Call, y: Value) -> Value:
    zero = call.constant(7)
    return _quantized(y, numbers(call.constant(6)), numbers(zero), zero.dtype)


@operator("QLinearMatMul", f"{_INTEGER}, and a function")
def quantized_matmul(call: Call) -> Value:
    a = multiply(_centred(call, 0, 2, -2), _for_axis(call.constant(1), -2, call.inputs[0]))
    b = multiply(_centred(call, 3, 5, -1), _for_axis(call.constant(4), -1, call.inputs[3]))
    return _requantized(call, matmul(a, b))


@operator("QLinearConv", f"{_INTEGER}, and a function")
def quantized_conv(call: Call) -> Value:
    scale = numbers(call.constant(1)) * numbers(call.constant(4))
    weight = numbers(_centred(call, 3, 5, 0)) * _for_axis(scale, 0, call.constant(3))
    x = encrypted(_centred(call, 0, 2, 1))
    return _requantized(call, conv_of(call, x, weight, call.constant(8, 0.0) * scale))
