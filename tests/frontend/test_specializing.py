"""`--outputs` and `--fix`, and the refusals that name them."""

import re
import shlex

import numpy as np
import onnx
import pytest

import hecompile
from hecompile.cli import main
from hecompile.errors import ModelError, OptionError
from hecompile.frontend import import_model
from tests.support.frontend import checked, model

POLICY = """(float[N,4] x, float[N,2] noise) => (float[N,2] action, float[N,2] mean) {
    mean = MatMul(x, w)  draw = RandomNormalLike(mean)  s = Mul(draw, noise)  action = Add(mean, s)
}"""
DRAWN = (
    "(float[N,4] x) => (int32[N,1] action) { logits = MatMul(x, w)  action = Multinomial(logits) }"
)
BRANCHING = """(float[N,4] x, int64 rate) => (float[N,2] y) {
    fast = Equal(rate, high)
    y = If(fast) <
        then_branch = a () => (float[N,2] one) { one = MatMul(x, w) },
        else_branch = b () => (float[N,2] other) { n = Neg(x)  other = MatMul(n, w) }
    >
}"""
ROWS = np.random.default_rng(0).uniform(-1, 1, (200, 4)).astype(np.float32)


def built(text):
    return model(text, w=(4, 2), high=16_000)


def weights(source):
    return onnx.numpy_helper.to_array(source.graph.initializer[0])


def command(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["hecompile", *map(str, arguments)])
    try:
        main()
    except SystemExit as exit:
        return exit.code or 0
    return 0


@pytest.mark.parametrize(
    ("text", "advice"),
    [(POLICY, "--outputs mean"), (DRAWN, "--outputs logits"), (BRANCHING, "--fix rate=VALUE")],
)
def test_following_a_refusals_advice_compiles_the_model(
    tmp_path, monkeypatch, capsys, text, advice
):
    onnx.save(source := built(text), path := tmp_path / "model.onnx")
    assert command(monkeypatch, path) == 1
    (given,) = re.findall(r"--\w+ \S+", capsys.readouterr().err)
    assert given == advice
    assert command(monkeypatch, path, *shlex.split(given.replace("VALUE", "16000"))) == 0
    found = hecompile.load(tmp_path / "model.fhe").simulate(ROWS)
    np.testing.assert_allclose(found, ROWS @ weights(source), atol=0.02)


@pytest.mark.parametrize(
    "text",
    [
        "(float[N,4] x) => (y) { y = NonZero(x) }",
        "(float[N,4] x, int64[2] shape) => (y) { r = Reshape(x, shape)  y = NonZero(r) }",
        "(int64[1] size) => (y) { y = ConstantOfShape(size) }",
    ],
)
def test_no_option_is_advised_that_would_not_mend_it(text):
    with pytest.raises(ModelError) as refusal:
        import_model(built(text))
    assert "--" not in str(refusal.value) and "calibration" not in str(refusal.value)


@pytest.mark.parametrize(("rate", "sign"), [(16_000, 1), (8_000.0, -1), (np.int64(3), -1)])
def test_a_fixed_input_picks_its_branch(rate, sign):
    source = built(BRANCHING)
    program = hecompile.compile(source, ROWS, fixed={"rate": rate})
    assert [spec.name for spec in program.interface.inputs] == ["x"]
    np.testing.assert_allclose(program.simulate(ROWS), sign * ROWS @ weights(source), atol=0.02)
    assert len(source.graph.input) == 2


@pytest.mark.parametrize("state", [0.25, [0.5, -1.0]])
def test_a_fixed_value_spreads_over_the_batch(state):
    text = """(float[N,4] x, float[1,N,2] state) => (y) {
        a = MatMul(x, w)  s = Squeeze(state, zero)  y = Concat<axis=1>(a, s)
    }"""
    imported = checked(model(text, w=(4, 2), zero=[0]), ROWS, fixed={"state": state})
    np.testing.assert_array_equal(
        imported.reference({"x": ROWS})["y"][:, 2:], np.ones((200, 2)) * state
    )


def test_outputs_come_in_the_order_asked_for():
    text = "(float[N,4] x) => (a, b, c) { a = Relu(x)  b = Sin(x)  c = Tanh(x) }"
    assert [o.name for o in checked(built(text), outputs=["c", "a"]).interface.outputs] == [
        "c",
        "a",
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"outputs": ["z"]}, "no output 'z'; it has 'y'"),
        ({"outputs": []}, "one or more names"),
        ({"fixed": {"speed": 1}}, "no input 'speed' to fix; it has 'x', 'rate'"),
        ({"fixed": {"rate": 0.5}}, "holds int64"),
        ({"fixed": {"rate": "fast"}}, "holds int64"),
        ({"fixed": {"rate": [1, 2]}}, "does not fit"),
        ({"fixed": {"rate": 1, "x": 0}}, "no input to encrypt"),
        ({"fixed": ["rate"]}, "fixed must be"),
        ({"parameters_from": 3}, "a program, or the path of one"),
    ],
)
def test_an_option_that_does_not_fit_the_model(options, cause):
    with pytest.raises(OptionError, match=cause):
        hecompile.compile(built(BRANCHING), **options)


def test_a_sequence_of_like_tensors_comes_back_as_one_array():
    text = "(float[N,4] x) => (y) { a = MatMul(x, w)  b = Tanh(a)  y = SequenceConstruct(a, b, a) }"
    assert checked(built(text)).interface.outputs[0].shape == (3, 2)
