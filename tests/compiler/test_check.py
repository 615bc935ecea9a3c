import json

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

import hecompile
from hecompile import cli
from tests.support.frontend import model
from tests.support.networks import normal, reference, two_layers


def linear(weights, tail="Identity"):
    text = f"(float[N, 6] x) => (float[N, 3] y) {{ z = MatMul(x, w) y = {tail}(z) }}"
    source = model(text, w=(6, 3))
    source.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32(weights), "w"))
    return source


WEIGHTS = normal(6, seed=3, width=3)
RETRAINED = WEIGHTS + [0, 0.2, 0] * normal(6, seed=4, width=3)


@pytest.fixture(scope="module")
def program():
    return hecompile.compile(linear(WEIGHTS), normal(1000), task="regression", batch_size=256)


@pytest.fixture
def run(program, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    program.save("p")
    np.save("x.npy", normal(400, seed=1))
    onnx.save(linear(WEIGHTS), "same.onnx")
    onnx.save(linear(RETRAINED), "other.onnx")
    return lambda line: (cli.run(line.split()), capsys.readouterr().out)


@pytest.mark.parametrize("encrypt", [False, True])
def test_a_program_keeps_its_promise_to_its_own_model(program, encrypt):
    check = program.check(linear(WEIGHTS), normal(256, seed=1), encrypt, threads=1)

    assert check.passes and check.simulated != encrypt
    assert [c.subject for c in check.clauses if c.kind == "column"] == ["0", "1", "2"]


def test_the_figures_are_those_that_onnxruntime_gives(program):
    rows, other = normal(400, seed=1), linear(RETRAINED)
    expected = reference(other, rows)
    error = np.sqrt(np.mean((program.simulate(rows) - expected) ** 2, 0)) / expected.std(0)

    broken = program.check(other, rows).broken

    assert {clause.subject for clause in broken} == {"1"}
    assert broken[0].measured == pytest.approx(error[1], rel=0.01)


def test_the_command_exits_with_3_and_names_the_column(run):
    (kept, said), (broken, told) = (
        run(f"check p x.npy --model {m}.onnx") for m in ("same", "other")
    )

    assert (kept, broken) == (0, 3)
    assert "is kept (simulated, on 400 rows)" in said
    assert "is broken" in told and "in y[1]" in told


def test_json_has_every_clause(run):
    status, text = run("check p x.npy --model other.onnx --json")
    result = json.loads(text)

    assert (status, result["passes"], result["rows"]) == (3, False, 400)
    assert {c["subject"] for c in result["clauses"] if c["is_broken"]} == {"1"}


@pytest.mark.parametrize(("bad", "passes"), [(2, True), (40, False)])
def test_unanswered_rows_are_named_and_may_be_few(program, bad, passes):
    rows = normal(400, seed=1)
    rows[:bad] = 1e6

    check = program.check(linear(WEIGHTS), rows)

    assert (check.unanswered_rows, check.passes) == (tuple(range(bad)), passes)


def test_a_model_of_another_shape_or_ending_is_refused(program):
    with pytest.raises(hecompile.ModelError, match="compiled from"):
        program.check(two_layers(outputs=4), normal(10))
    with pytest.raises(hecompile.ModelError, match="different steps"):
        classifier = hecompile.compile(linear(WEIGHTS, "Softmax"), normal(500))
        classifier.check(linear(WEIGHTS, "Sigmoid"), normal(10))


def test_text_labels_alone_are_checked_by_class():
    rows = normal(2000)

    def trained(threshold):
        labels = np.where(rows[:, 0] > threshold, "fraud", "fine")
        source = to_onnx(
            LogisticRegression().fit(rows, labels), rows[:1], options={"zipmap": False}
        )
        del source.graph.output[1:]
        return source

    program, new = hecompile.compile(trained(2), rows), normal(6000, seed=1)

    assert program.check(trained(2), new).passes
    assert "fraud" in {c.subject for c in program.check(trained(2.15), new).broken}


def test_chosen_outputs_and_fixed_inputs_are_remembered():
    text = """(float[N, 6] x, float[1] gain) => (float[N, 3] y, float[N, 3] z) {
        z = MatMul(x, w)  y = Mul(z, gain) }"""
    source = model(text, w=(6, 3))

    program = hecompile.compile(source, normal(800), outputs=["y"], fixed={"gain": 2.5})

    assert program.check(source, normal(300, seed=1)).passes


@pytest.mark.parametrize("classes", [2, 4])
def test_each_class_of_each_output_is_listed_once(classes):
    rows = normal(1000)
    source = to_onnx(LogisticRegression().fit(rows, rows[:, :classes].argmax(axis=1)), rows[:1])

    clauses = hecompile.compile(source, rows).check(source, normal(500, seed=1)).clauses

    listed = [(c.output, c.subject) for c in clauses if c.kind == "class"]
    outputs = ("output_label", "output_probability")
    assert sorted(listed) == [(output, str(k)) for output in outputs for k in range(classes)]
    assert any(c.kind == "threshold" for c in clauses) == (classes == 2)
