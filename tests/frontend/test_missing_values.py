"""NaN is answered as the model answers it, or refused; it is never taken for a zero."""

import numpy as np
import pytest

from hecompile.errors import InputError
from hecompile.runtime.formats.records import restore, store
from hecompile.runtime.interface.directions import Direction
from hecompile.runtime.interface.steps import Interface
from tests.support.frontend import checked, kinds, model

IMPUTE = "ai.onnx.ml.Imputer<imputed_value_floats=[0.7, -0.9], replaced_value_float=nan>"
SCALE = "ai.onnx.ml.Scaler<offset=[0.3, 2.0], scale=[1.5, -0.4]>"
ROWS = np.float32([[np.nan, 0.5], [0.1, 0.2], [-1, np.nan], [np.nan, np.nan], [0, 0], [2, -3]])


def scored(body, width=2):
    text = f"(float[N,2] x) => (float[] y) {{ {body}  y = MatMul(h, w) }}"
    numbers = {"fill": np.float32(0.731), "low": np.float32(-0.4)}
    return model(text, w=(width, 1), square=(2, 2), gains=(2,), zero=[0], one=[1], **numbers)


def with_flags(test):
    return f"i = {IMPUTE}(x)  {test}  g = Cast<to=1>(m)  h = Concat<axis=1>(i, g)"


@pytest.mark.parametrize(
    ("body", "width"),
    [
        (with_flags("m = IsNaN(x)"), 4),
        (with_flags("m = Equal(x, x)"), 4),
        (with_flags(f"s = {SCALE}(x)  m = IsNaN(s)"), 4),
        (with_flags("m = IsNaN(i)"), 4),
        ("m = IsNaN(x)  h = Where(m, fill, x)", 2),
        ("m = Equal(x, x)  h = Where(m, x, fill)", 2),
        ("m = IsNaN(x)  n = Not(m)  h = Where(n, x, fill)", 2),
        (f"s = {SCALE}(x)  h = {IMPUTE}(s)", 2),
        ("a = Identity(x)  b = Expand(x, one)  m = IsNaN(a)  h = Where(m, fill, b)", 2),
    ],
)
def test_tests_for_nan_and_replacements_are_linear(body, width):
    imported = checked(scored(body, width), ROWS)
    assert imported.interface.inputs[0].missing
    assert set(kinds(imported)) == {"Linear", "Add"}


@pytest.mark.parametrize(
    ("body", "width"),
    [
        (with_flags("m = Greater(x, low)"), 4),
        (with_flags("m = Less(x, fill)"), 4),
        (f"t = Tanh(x)  h = {IMPUTE}(t)", 2),
        (f"i = {IMPUTE}(x)  h = Mul(i, i)", 2),
        (f"i = {IMPUTE}(x)  m = Greater(i, low)  h = Cast<to=1>(m)", 2),
    ],
)
def test_functions_before_and_beside_an_imputer_see_the_nan(body, width):
    checked(scored(body, width), ROWS)


@pytest.mark.parametrize(
    "body",
    [
        f"i = {IMPUTE}(x)  h = Add(i, x)",
        f"d = MatMul(x, square)  h = {IMPUTE}(d)",
        f"i = {IMPUTE}(x)  d = MatMul(x, square)  m = IsNaN(d)  h = Where(m, fill, i)",
    ],
)
def test_a_nan_that_would_spread_is_refused(body):
    imported = checked(scored(body), ROWS[~np.isnan(ROWS).any(axis=1)])
    assert not imported.interface.inputs[0].missing


def test_only_the_imputed_columns_may_be_missing():
    impute = IMPUTE.replace("0.7, -0.9", "0.7")
    body = f"a, b = Split<axis=1, num_outputs=2>(x)  i = {impute}(a)  h = Concat<axis=1>(i, b)"
    imported = checked(scored(body), ROWS[:2])
    with pytest.raises(InputError, match=r"NaN in columns \[1\]"):
        imported.interface.encode({"x": ROWS})


@pytest.mark.parametrize(
    "body",
    [
        "f = Log(x)  m = IsNaN(f)  h = Where(m, fill, f)",
        "f = Sqrt(x)  m = IsNaN(f)  h = Where(m, fill, f)",
        "f = Reciprocal(x)  m = IsInf(f)  h = Where(m, fill, f)",
    ],
)
def test_a_model_may_catch_its_own_nan_or_infinity(body):
    rows = np.float32([[-1, 0.5], [2, -3]] + [[0, 1]] * ("IsInf" in body))
    checked(scored(body), rows)


def test_a_marker_that_is_a_number_is_found_after_a_cast():
    impute = "ai.onnx.ml.Imputer<imputed_value_floats=[0.25], replaced_value_float=-1.0>"
    checked(scored(f"f = Floor(x)  h = {impute}(f)"), np.float32([[-0.5, 1], [0.5, -2]]))


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
@pytest.mark.parametrize("start", ["Identity(x)", "Mul(x, gains)", "Mul(low, x)", "Tanh(x)"])
def test_a_row_of_zeros_stays_zero_when_normalized(norm, start):
    source = scored(f's = {start}  h = ai.onnx.ml.Normalizer<norm="{norm}">(s)')
    imported = checked(source, np.float32([[0, 0], [0, -2], [3, 1], [1e-9, 2e-9]]))
    is_sent = norm != "MAX" and start != "Tanh(x)"
    assert is_sent == any(isinstance(step, Direction) for step in imported.interface.head)
    assert restore(Interface, store(imported.interface)).outputs == imported.interface.outputs


def test_a_norm_beside_an_imputer_keeps_nan_out():
    body = f'i = {IMPUTE}(x)  n = ai.onnx.ml.Normalizer<norm="L2">(x)  h = Add(i, n)'
    assert not checked(scored(body), ROWS[4:]).interface.inputs[0].missing
