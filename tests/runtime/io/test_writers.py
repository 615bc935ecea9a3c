import csv
import io
import json
import sys

import numpy as np
import pyarrow.parquet
import pytest

from hecompile import OptionError, ResourceError
from hecompile.cli.answers import deliver
from hecompile.runtime.interface.results import Results
from hecompile.runtime.interface.steps import Interface, ModelOutput
from hecompile.runtime.io.writers import write_results, writer

LABELS = ("007", "=1+1", 'a,"b"\n', "-1")


@pytest.fixture
def results():
    outputs = (
        ModelOutput("file", "class", (), "object"),
        ModelOutput("id", "class", (), "int64"),
        ModelOutput("p", "scores", (2,), "float32", ("no", "yes")),
    )
    values = {"class": np.array([[0], [1], [2], [3], [np.nan]]), "scores": np.full((5, 2), 0.1)}
    return Results(Interface((), (), (), outputs, LABELS), [values], 5)


def test_csv_keeps_labels_as_text_and_marks_a_diverged_row(tmp_path, results):
    write_results(tmp_path / "y.csv", results)
    lines = (tmp_path / "y.csv").read_text().splitlines()
    assert lines[:2] == ['"file","id","p_no","p_yes"', '"007",0,0.1,0.1']
    assert lines[-1] == '"",nan,nan,nan'
    with open(tmp_path / "y.csv", newline="") as file:
        assert [row[0] for row in csv.reader(file)][2:5] == ["'=1+1", 'a,"b"\n', "-1"]


def test_json_is_strict_and_has_null_for_a_diverged_row(tmp_path, results):
    write_results(tmp_path / "y.json", results)
    assert json.loads((tmp_path / "y.json").read_text(), parse_constant=pytest.fail) == {
        "file": [*LABELS, None],
        "id": [0, 1, 2, 3, None],
        "p": [[0.1, 0.1]] * 4 + [[None, None]],
    }


def test_npz_loads_without_pickle(tmp_path, results):
    write_results(tmp_path / "y.npz", results)
    with np.load(tmp_path / "y.npz") as saved:
        assert saved["file"].tolist() == [*LABELS, ""]
        np.testing.assert_array_equal(saved["id"], [0, 1, 2, 3, np.nan])


@pytest.mark.parametrize(("name", "message"), [("y.npy", "use .npz"), ("y.xlsx", "must end")])
def test_a_format_that_cannot_hold_the_outputs_is_refused(tmp_path, results, name, message):
    with pytest.raises(OptionError, match=message):
        write_results(tmp_path / name, results)
    assert not list(tmp_path.iterdir())


def test_parquet_has_typed_columns_and_null_for_a_diverged_row(tmp_path, results):
    write_results(tmp_path / "y.parquet", results)
    table = pyarrow.parquet.read_table(tmp_path / "y.parquet")
    assert list(map(str, table.schema.types)) == ["string", "int64", "float", "float"]
    scores = [np.float32(0.1)] * 4 + [None]
    assert table.to_pydict() == {
        "file": [*LABELS, None],
        "id": [0, 1, 2, 3, None],
        "p_no": scores,
        "p_yes": scores,
    }


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "ascii"])
@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_pipe_gets_the_files_bytes_and_a_terminal_no_control_character(
    tmp_path, monkeypatch, encoding, is_terminal
):
    labels = ("Zürich\xa0Nord", "東京\u3000都", "a\u200cb", "\x1b[2Jx\ty")
    interface = Interface((), (), (), (ModelOutput("y", "y", (), "object"),), labels)
    results = Results(interface, [{"y": np.arange(4.0)[:, None]}], 4)
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stdout", stream)
    deliver(lambda: results, interface, None, [], as_json=False)
    stream.flush()
    write_results(tmp_path / "y.csv", results)
    if is_terminal:
        assert rb"\x1b[2Jx\ty" in stream.buffer.getvalue()
    else:
        assert stream.buffer.getvalue() == (tmp_path / "y.csv").read_bytes()


def test_parquet_without_its_extra_is_refused_before_any_work(results, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ResourceError, match="extra 'parquet'"):
        writer("y.parquet", results.interface)
