"""A model that even exact arithmetic cannot follow is refused at once, with the cause."""

import pytest

import hecompile
from tests.support.frontend import model
from tests.support.networks import normal


def through(lines, tail="Identity"):
    text = f"(float[N, 6] x) => (float[N, 3] y) {{ {lines} z = MatMul(h, w) y = {tail}(z) }}"
    return model(text, w=(6, 3))


LARGE = "k = Constant<value_float=1e7>()"


@pytest.mark.parametrize(
    ("lines", "offset", "tail", "cause"),
    [
        ("a = Cast<to=10>(x) h = Cast<to=1>(a)", 500, "Identity", "16-bit floats"),
        (f"{LARGE} a = Add(x, k) h = Sub(a, k)", 0, "Identity", "adds and then subtracts"),
        (f"{LARGE} a = Add(x, k) h = Sub(a, k)", 0, "Softmax", "adds and then subtracts"),
    ],
)
def test_the_refusal_names_the_cause(lines, offset, tail, cause):
    with pytest.raises(hecompile.AccuracyError, match=f"(?s)exact arithmetic.*{cause}") as refusal:
        hecompile.compile(through(lines, tail), normal(500) + offset)

    assert "TFHE" not in str(refusal.value)


def test_rounding_within_the_tolerance_is_no_cause_for_refusal():
    source = through("a = Cast<to=10>(x) h = Cast<to=1>(a)")

    report = hecompile.compile(source, normal(500), task="regression").report

    assert 0 < report.relative_error < 0.01


def test_rows_too_wide_for_the_memory_are_refused_before_any_is_made():
    source = model("(float[N, 1, 1048576] x) => (float[N, 1, 1] y) { y = GlobalAveragePool(x) }")

    with pytest.raises(hecompile.ResourceError, match="--memory"):
        hecompile.compile(source, memory_bytes=10**8)
