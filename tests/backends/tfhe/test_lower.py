"""Whole models through the compiler, with the TFHE back end."""

import sys

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import GradientBoostingClassifier

import hecompile
from hecompile.errors import AccuracyError, DivergenceError, OptionError, ResourceError
from hecompile.frontend import import_model
from tests.support.frontend import model
from tests.support.tfhe import needs_concrete, relative_error

pytestmark = needs_concrete

ROWS = np.random.default_rng(0).normal(size=(1000, 16)).astype(np.float32)


def network(function="Relu"):
    body = f"a = MatMul(x, v) h = {function}(a) y = MatMul(h, w)"
    text = f"(float[N, 16] x) => (float[N, 2] y) {{ {body} }}"
    return model(text, v=(16, 5), w=(5, 2))


def compiled(source, rows=ROWS, **options):
    return hecompile.compile(source, rows, **{"backend": "tfhe", "task": "regression", **options})


def expected_of(source, rows):
    imported = import_model(source)
    return imported.reference({imported.interface.inputs[0].name: rows})


def test_a_tighter_tolerance_gets_wider_lookups():
    loose, tight = (compiled(network(), tolerance=t).report for t in (0.3, 0.03))
    assert loose.parameters["lookup_bits"] <= 4 < tight.parameters["lookup_bits"]
    assert tight.disagreement <= 0.03 < loose.disagreement <= 0.3
    assert max(r.parameters["failure_probability"] for r in (loose, tight)) <= 2**-40


def test_a_cnn_runs_from_its_files_and_matches_the_simulator(tmp_path):
    source = model(
        """(float[N, 1, 4, 4] x) => (float[N, 3] y) {
            c = Conv(x, k)  r = Relu(c)  p = MaxPool<kernel_shape = [2, 2]>(r)
            f = Flatten(p)  y = MatMul(f, w)
        }""",
        k=(2, 1, 3, 2),
        w=(4, 3),
    )
    rows = ROWS.reshape(-1, 1, 4, 4)
    compiled(source, rows, tolerance=0.13).save(tmp_path)
    assert b"\x7fELF" not in (tmp_path / "server.hec").read_bytes()

    client, unpickled = hecompile.Client.load(tmp_path / "client.hec"), []
    key, request = client.evaluation_key, client.encrypt(rows[:2])
    sys.addaudithook(lambda event, _: event == "pickle.find_class" and unpickled.append(event))
    server = hecompile.Server.load(tmp_path / "server.hec", key, threads=1)
    assert not unpickled

    # Noise tips a value into the next cell now and then, in the simulator as under encryption.
    found = client.decrypt(server.run(request))
    for row, result in zip(rows, found, strict=False):
        draws = hecompile.load(tmp_path).simulate(np.repeat(row[None], 3000, axis=0))
        assert np.abs(draws - result).max(axis=1).min() <= 0.02 * np.abs(draws).max()


def test_trees_are_exact_but_for_the_last_rounding():
    rows = ROWS[:, :3]
    learner = GradientBoostingClassifier(n_estimators=4, learning_rate=0.7, random_state=0)
    source = to_onnx(learner.fit(rows, rows.prod(axis=1) > 0), rows[:1])
    program = hecompile.compile(source, rows, backend="tfhe")
    assert program.report.parameters["lookup_bits"] == 2
    found, simulated = program.predict(rows[:3]), program.simulate(rows[:3])
    for name, expected in expected_of(source, rows[:3]).items():
        np.testing.assert_allclose(found[name], expected, atol=2e-3)
        np.testing.assert_allclose(found[name], simulated[name], atol=1e-3)


def test_a_linear_model_of_two_inputs_needs_no_lookup():
    text = "(float[N, 16] a, float[N, 16] b) => (float[N, 2] y) { d = Sub(a, b) y = MatMul(d, w) }"
    source, rows = model(text, w=(16, 2)), {"a": ROWS, "b": ROWS[::-1]}
    program, few = compiled(source, rows), {name: x[:3] for name, x in rows.items()}
    assert program.report.lookups == 0
    assert relative_error(program.predict(few), import_model(source).reference(few)["y"]) < 0.01


def test_auto_takes_tfhe_for_a_step_that_polynomials_miss():
    program = compiled(network("Sign"), backend="auto", tolerance=0.03)
    assert program.report.backend == "tfhe"
    assert "CKKS" in program.report.backend_reason


def test_long_tails_move_the_alarms_outward():
    rows = np.random.default_rng(0).standard_t(3, (3000, 16)).astype(np.float32)
    program = compiled(network("Tanh"), rows, tolerance=0.1)
    assert np.isnan(program.simulate(rows)).any(axis=1).mean() <= 1e-3


def test_a_row_that_leaves_the_tables_is_named():
    source = network()
    program = compiled(source, tolerance=0.3, input_range=(-8, 8))
    weight = np.frombuffer(source.graph.initializer[0].raw_data, np.float32).reshape(16, 5)
    with pytest.raises(DivergenceError) as raised:
        program.predict(np.array([ROWS[0], 8 * np.sign(weight[:, 0])]))
    assert raised.value.rows == [1]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"security": 192}, OptionError, "128 bits"),
        ({"tolerance": 1e-5}, AccuracyError, "lookups of 8 bits"),
        ({"tolerance": 0.3, "memory_bytes": 10**8}, ResourceError, "memory"),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        compiled(network(), **options)


def test_an_argmax_inside_a_network_becomes_lookups():
    body = "i = ArgMax<axis=1>(x)  f = Cast<to=1>(i)  y = Mul(f, v)"
    source = model(f"(float[N, 3] x) => (float[N, 2] y) {{ {body} }}", v=(2,))
    rows = np.argsort(ROWS[:, :3], axis=1).astype(np.float32)
    program = compiled(source, rows, tolerance=0.05)
    assert program.report.lookups
    assert relative_error(program.predict(rows[:6]), expected_of(source, rows[:6])["y"]) < 0.05
