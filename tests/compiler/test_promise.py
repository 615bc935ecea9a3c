"""Whole compilations with default options, judged on new rows by onnxruntime and plain numpy."""

import numpy as np
import onnxruntime
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.neural_network import MLPClassifier

import hecompile
from tests.support.frontend import model
from tests.support.networks import normal, reference

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def errors_by_column(found, expected):
    assert np.isnan(found).any(axis=1).mean() < 0.002
    return np.sqrt(np.nanmean((found - expected) ** 2, axis=0)) / expected.std(axis=0)


def network(ending, outputs, **constants):
    text = f"""(float[N, 6] x) => (float[N, {outputs}] y) {{
        h = MatMul(x, w1)  a = Relu(h)  z = MatMul(a, w2)  {ending} }}"""
    return model(text, w1=(6, 10), w2=(10, outputs), **constants)


def run(source, rows):
    session = onnxruntime.InferenceSession(source.SerializeToString())
    return session.run(None, {session.get_inputs()[0].name: rows})


def test_quantities_of_unknown_meaning_keep_their_own_scales_and_offsets():
    scale, offset = np.float32([1.234e5, 0.01234, 0.4321]), np.float32([1.1e6, 0.05123, 12.34])
    source = network("s = Mul(z, k) y = Add(s, b)", 3, k=scale, b=offset)
    rows = normal(2000, seed=1)

    found = hecompile.compile(source, normal(1500)).simulate(rows)

    assert errors_by_column(found, reference(source, rows)).max() <= 0.01


@pytest.mark.parametrize("regressor", [Ridge(), GradientBoostingRegressor(n_estimators=5)])
def test_a_regressor_keeps_a_small_spread_on_a_large_offset_under_encryption(regressor):
    known, rows = normal(600), normal(64, seed=1)
    source = to_onnx(regressor.fit(known, 12 + 0.05 * known[:, 0]), known[:1])

    program = hecompile.compile(source, known, batch_size=64)

    assert program.report.task == "regression"
    assert errors_by_column(program.predict(rows, threads=1), run(source, rows)[0]).max() <= 0.01


def test_a_heavy_tail_behind_an_exponential_is_answered():
    source, rows = network("y = Exp(z)", 1), normal(3000, seed=1)
    expected = reference(source, rows)

    found = hecompile.compile(source, normal(3000)).simulate(rows)

    highest = expected[:, 0] > np.quantile(expected, 0.99)
    assert errors_by_column(found, expected).max() <= 0.01
    np.testing.assert_allclose(found[highest], expected[highest], atol=0.25 * expected.std())


@pytest.mark.parametrize("chance", [1, 0.2], ids=["found at a half", "never at a half"])
def test_a_network_keeps_its_rare_alerts(chance):
    known, rows = normal(12_000), normal(40_000, seed=1)
    is_odd = np.abs(known[:, 0] * known[:, 1]) > 3.5
    labels = is_odd & (np.random.default_rng(0).random(len(known)) < chance)
    trained = MLPClassifier((12,), learning_rate_init=0.01, max_iter=12, random_state=0)
    source = to_onnx(trained.fit(known, labels), known[:1], options={"zipmap": False})
    expected = run(source, rows)[1][:, 1]

    found = hecompile.compile(source, known).simulate(rows)["probabilities"][:, 1]

    for threshold in np.quantile(expected, [0.9, 0.99, 0.995]):
        assert np.mean(found[expected > threshold] > threshold) >= 0.95
    if chance == 1:
        assert (expected > 0.5).sum() > 50
        assert np.mean(found[expected > 0.5] > 0.5) >= 0.95
