"""A program finds its columns by the names that the calibration rows gave them."""

import numpy as np
import onnx.parser
import pandas as pd
import pytest

import hecompile
from hecompile.runtime.io.readers import read_rows

MODEL = onnx.parser.parse_model(
    """
    <ir_version: 8, opset_import: ["" : 17]>
    g (float[N, 3] x) => (float[N, 1] y) <float[3, 1] w = {1, 10, 100}> { y = MatMul(x, w) }
    """
)
CALIBRATION = pd.DataFrame(
    np.random.default_rng(0).uniform(0, 4, (300, 3)), columns=["Age", "blood sugar", "bmi"]
)


def compiled(calibration, folder):
    hecompile.compile(MODEL, calibration).save(folder / "program")
    return hecompile.load(folder / "program")


def answer(program, text, folder):
    (folder / "rows.csv").write_text(text)
    return program.simulate(read_rows(folder / "rows.csv", program.interface.inputs)).item()


@pytest.fixture(scope="module", params=["table", "frame"])
def program(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    CALIBRATION.to_csv(folder / "train.csv")
    return compiled(CALIBRATION if request.param == "frame" else folder / "train.csv", folder)


@pytest.mark.parametrize(
    "text",
    [
        "bmi,age,blood sugar\n3,1,2",
        "Visits\n\npatient;BMI;Blood_Sugar;AGE;label\nAda;3;2;1;0",
        "bmi,age,blood sugar\nkg/m2,years,mmol\n3,1,2",
        "0,1,2\n1.0,2,3",
        "1,2,3",
    ],
)
def test_tables(program, text, tmp_path):
    assert answer(program, text, tmp_path) == pytest.approx(321, abs=0.5)


def test_data_frames(program):
    frame = pd.DataFrame({"id": ["Ada"], "bmi": [3], "blood sugar": [2], "Age": [1]})
    assert program.predict(frame).item() == pytest.approx(321, abs=0.5)
    assert program.predict(frame.iloc[0]).item() == pytest.approx(321, abs=0.5)
    with pytest.raises(hecompile.InputError, match="'age'"):
        program.predict(frame.drop(columns="Age"))


@pytest.mark.parametrize(
    "text",
    [
        "years,blood sugar,bmi\n1,2,3",
        "bmi,blood sugar,years\n3,2,1",
        "age,age,blood sugar,bmi\n0,1,2,3",
        "bmi,blood sugar\n3,2",
    ],
)
def test_a_column_in_doubt_is_named(program, text, tmp_path):
    with pytest.raises(hecompile.InputError, match=r"\['age'\] are missing or repeated"):
        answer(program, text, tmp_path)


def test_other_names_are_never_taken_by_position(program, tmp_path):
    with pytest.raises(hecompile.InputError, match=r"missing or repeated among \['a', 'b', 'c'\]"):
        answer(program, "a,b,c\n1,2,3", tmp_path)
    with pytest.raises(hecompile.InputError, match="missing or repeated"):
        program.predict(CALIBRATION.add_suffix(" (new)"))


@pytest.mark.parametrize("names", [[0, 1, 2], ["a", "a", "b"]])
def test_counted_or_repeated_names_are_not_kept(names, tmp_path):
    CALIBRATION.set_axis(names, axis=1).to_csv(tmp_path / "train.csv", index=False)
    assert compiled(tmp_path / "train.csv", tmp_path).interface.inputs[0].columns == ()
