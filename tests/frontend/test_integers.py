"""Whole numbers: casts, overflow, division, and comparisons that noise must not tip."""

import numpy as np
import pytest
from onnx import TensorProto

from hecompile.ir.interpreter import evaluate
from tests.support.frontend import checked, model

WIDE = np.array([[0, 1, -1, 127], [128, 255, 256, -129], [300, 40_000, -40_000, 70_000]])


def ending(name, inside):
    """With a learned weight after it, the server must compute the value."""
    return f"f = Cast<to=1>({name})  y = Mul(f, gain)" if inside else f"y = Identity({name})"


def of_type(kind, body, inside, **weights):
    text = f"({kind}[N,4] x) => (y) {{ {body}  {ending('v', inside)} }}"
    return model(text, gain=np.float32(0.7310586), **weights)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("kind", ["int64", "int32", "float"])
@pytest.mark.parametrize("target", ["INT8", "UINT8", "INT16", "UINT16", "BOOL"])
def test_a_narrowing_cast_wraps(kind, target, inside):
    rows = WIDE * 1.001 if kind == "float" else WIDE
    source = of_type(kind, f"v = Cast<to={getattr(TensorProto, target)}>(x)", inside)
    checked(source, rows.astype({"float": "float32"}.get(kind, kind)), 1e-7)


def test_a_negative_number_wraps_to_32_unsigned_bits():
    checked(of_type("int64", f"v = Cast<to={TensorProto.UINT32}>(x)", True), WIDE, 1e-7)


@pytest.mark.parametrize("operator", ["Add", "Sub", "Mul"])
@pytest.mark.parametrize("kind", ["uint8", "int8", "int16"])
def test_arithmetic_on_few_bits_wraps(kind, operator):
    source = of_type(kind, f"v = {operator}(x, c)", True, c=np.array([100, 3, 120, 7], kind))
    checked(source, WIDE.astype(kind), 1e-7)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    "body", ["v = Div(x, c)", "a = Abs(x)  b = Add(a, c)  m = Mul(b, c)  v = Div(m, b)"]
)
def test_division_is_exact_at_multiples(body, inside):
    rows = np.array([[49, 98, -49, 48], [0, 147, -50, 49 * 107]])
    checked(of_type("int64", body, inside, c=49), rows, 1e-7)


@pytest.mark.parametrize("operator", ["ReduceMean", "ReduceL2"])
def test_a_reduction_of_integers_cuts_off_its_fraction(operator):
    checked(of_type("int64", f"v = {operator}(x, axes)", True, axes=[1]), WIDE[:2], 1e-7)


def test_noise_does_not_break_a_tie_of_weighted_votes():
    text = """(bool[N,3] a, bool[N,3] b) => (y) {
        f = Cast<to=1>(a)  g = Cast<to=1>(b)  p = Mul(f, third)  q = Mul(g, third)  s = Sum(p, q)
        y = ArgMax<axis=1>(s)
    }"""
    rows = {"a": np.eye(3, dtype=bool), "b": np.eye(3, dtype=bool)[[1, 2, 0]]}
    imported = checked(model(text, third=np.float32(1 / 3)), rows)
    exact = evaluate(imported.graph, imported.interface.encode(rows))
    noisy = imported.interface.finish({name: y + np.arange(3) / 100 for name, y in exact.items()})
    np.testing.assert_array_equal(noisy["y"].ravel(), [0, 1, 0])


@pytest.mark.parametrize("operands", ["s, c", "c, s"])
@pytest.mark.parametrize("operator", ["Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"])
def test_noise_does_not_tip_a_comparison_of_whole_numbers(operator, operands):
    body = f"r = ReduceSum(x, axes)  s = Relu(r)  v = {operator}({operands})"
    rows = np.int32([[1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]])
    imported = checked(of_type("int32", body, False, axes=[1], c=np.int32(3)), rows)
    exact = evaluate(imported.graph, imported.interface.encode({"x": rows}))
    for noise in (-0.01, 0.01):
        noisy = imported.interface.finish({name: y + noise for name, y in exact.items()})
        np.testing.assert_array_equal(noisy["y"], imported.reference({"x": rows})["y"])
