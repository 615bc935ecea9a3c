import numpy as np
import pytest
from scipy import special

from hecompile.ir.graph import Graph, Input
from tests.support.graphs import judge_of


def identity(size):
    return Graph({"x": Input(shape=(size,))}, {"y": "x"})


def finishing(function):
    return lambda outputs: {"y": function(outputs["y"])}


@pytest.mark.parametrize(
    ("size", "function", "task"),
    [
        (1, np.positive, "regression"),
        (1, lambda x: np.maximum(x, 0), "regression"),
        (1, np.exp, "regression"),
        (1, lambda x: x.astype(np.float16), "regression"),
        (1, special.expit, "classification"),
        (1, lambda x: (x > 0).astype(np.int64), "classification"),
        (3, np.positive, "classification"),
    ],
)
def test_one_unbounded_value_is_a_regression(size, function, task):
    assert judge_of(identity(size), 0.01, None, finish=finishing(function)).task == task


def test_a_regression_is_held_to_its_relative_error():
    judge = judge_of(identity(2), 0.01)
    near, far = (judge.measure({"y": judge.inputs["x"] * gain}) for gain in (1.008, 1.012))

    assert near.disagreement == pytest.approx(0.008)
    assert near.passes and not far.passes


@pytest.mark.parametrize("function", [special.expit, np.tanh])
def test_a_bounded_score_changes_its_prediction_at_its_middle(function):
    judge = judge_of(identity(1), 0.01, None, finish=finishing(function))
    x = judge.inputs["x"]

    assert judge.measure({"y": x + 0.1}).changed == np.mean((x > -0.1) & (x < 0))


def test_scores_must_be_close_even_if_no_prediction_changes():
    judge = judge_of(identity(3), 0.01, "classification")
    accuracy = judge.measure({"y": judge.inputs["x"] * 1.2})

    assert accuracy.changed == 0
    assert not accuracy.passes


def test_luck_on_a_few_rows_does_not_pass():
    judge = judge_of(identity(4), 0.01, "classification", count=30)
    x = judge.inputs["x"]
    noisy = x + 0.06 * np.random.default_rng(0).normal(size=x.shape)
    lucky = np.where((noisy.argmax(axis=1) == x.argmax(axis=1))[:, None], noisy, x)

    accuracy = judge.measure({"y": lucky})

    assert accuracy.measured_excess < 1 < accuracy.excess


@pytest.mark.parametrize("wild", [np.nan, 1e6])
@pytest.mark.parametrize(("count", "passes"), [(1000, False), (2000, True)])
def test_one_row_in_two_thousand_may_diverge(count, passes, wild):
    judge = judge_of(identity(3), 0.01, "classification", count=count)
    outputs = judge.inputs["x"].copy()
    outputs[5, 1] = wild

    accuracy = judge.measure({"y": outputs})

    assert (accuracy.diverged, accuracy.passes) == (1, passes)
