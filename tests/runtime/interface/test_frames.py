"""Data frames, Arrow tables, record arrays and files find a model's columns in the same way."""

import numpy as np
import pandas as pd
import pyarrow
import pytest

from hecompile import InputError
from hecompile.runtime.interface.columns import with_names
from hecompile.runtime.interface.rows import arrange
from hecompile.runtime.interface.steps import ModelInput
from hecompile.runtime.interface.vocabulary import Vocabulary
from hecompile.runtime.io.readers import read_rows, row_shapes

INPUTS = [
    ModelInput("size", (2,), "float32", columns=("height", "größe")),
    ModelInput("Net_pay", (1,), "float32"),
    ModelInput("home", (1,), "object", vocabularies=(Vocabulary(("nan", "rent"), "nan"),)),
]
FRAME = pd.DataFrame(
    {
        "id": ["x", "y"],
        "HOME": pd.Categorical(["rent", None]),
        "net-pay": pd.array([5, None], "Int64"),
        "Gro\u0308ße": [3, 4],
        " Height": [1.5, 2.5],
    },
    index=[7, 3],
)


@pytest.fixture(params=["pandas", "arrow", "records", "csv", "parquet"])
def read(request, tmp_path):
    def read(frame, inputs, **options):
        if request.param in ("csv", "parquet"):
            getattr(frame, f"to_{request.param}")(path := tmp_path / f"rows.{request.param}")
            return read_rows(path, inputs, **options)
        if request.param == "arrow":
            frame = pyarrow.Table.from_pandas(frame, preserve_index=False)
        elif request.param == "records":
            frame = frame.to_records(index=False)
        return arrange(frame, inputs, **options)

    return read


def test_columns_are_found_by_name_for_several_inputs(read):
    rows = read(FRAME, INPUTS)
    assert rows["size"].tolist() == [[1.5, 3], [2.5, 4]]
    np.testing.assert_array_equal(rows["Net_pay"], [[5], [np.nan]])
    assert rows["home"].tolist() == [["rent"], ["nan"]]
    assert not rows.unreadable


def test_an_owner_may_bring_only_whole_inputs(read):
    assert list(read(FRAME[["id", "HOME"]], INPUTS, partial=True)) == ["home"]
    with pytest.raises(InputError, match=r"\['größe'\] are missing"):
        read(FRAME[["HOME", " Height"]], INPUTS, partial=True)


@pytest.mark.parametrize("names", [["a", "b"], ["age", "b"], ["pay (k)", "age (y)"]])
@pytest.mark.parametrize("sizes", [(1, 1), (2,)])
def test_other_names_are_refused(read, names, sizes):
    inputs = [
        ModelInput(n, (size,), "float32") for n, size in zip(("age", "pay"), sizes, strict=False)
    ]
    inputs = with_names(inputs, {"age": ["age", "pay"]} if len(sizes) == 1 else {})
    with pytest.raises(InputError, match="missing or repeated"):
        read(pd.DataFrame([[1.5, 2]], columns=names), inputs)


def test_one_input_of_several_is_not_read_from_anothers_column(read):
    age, _ = with_names([ModelInput(name, (1,), "float32") for name in ("age", "pay")], {})
    with pytest.raises(InputError, match=r"\['age'\] are missing"):
        read(pd.DataFrame({"pay": [1.5]}), [age])


def test_names_that_differ_only_in_case_stay_apart(read):
    inputs = with_names([ModelInput(name, (), "float32") for name in "Xx"], {})
    rows = read(pd.DataFrame({"x": [1.5], "X": [2.5]}), inputs)
    assert (rows["x"].item(), rows["X"].item()) == (1.5, 2.5)


def test_a_column_may_hold_whole_arrays(tmp_path):
    images = np.arange(12.0).reshape(2, 2, 3)
    frame = pd.DataFrame({"id": [1, 2], "image": images.tolist()})
    inputs = [ModelInput("image", (2, 3), "float32")]
    frame.to_parquet(tmp_path / "a.parquet")
    frame[["image"]].to_parquet(tmp_path / "b.parquet")
    np.testing.assert_array_equal(arrange(frame, inputs)["image"], images)
    np.testing.assert_array_equal(read_rows(tmp_path / "a.parquet", inputs)["image"], images)
    assert row_shapes(tmp_path / "b.parquet") == {"": (2, 3)}


def test_codes_that_were_parsed_as_numbers_find_their_words():
    inputs = [ModelInput("zip", (), "object", vocabularies=(Vocabulary(("007", "12", "True")),))]
    rows = arrange([7, 12.0, 5, True, np.nan, b"12"], inputs)
    assert rows["zip"].tolist() == ["007", "12", "5", "True", "", "12"]


def test_masked_values_are_missing_and_dates_are_refused():
    inputs = [ModelInput("x", (), "float32")]
    masked = np.ma.masked_equal([1, -999], -999)
    np.testing.assert_array_equal(arrange(masked, inputs)["x"], [1, np.nan])
    with pytest.raises(InputError, match="'x' holds datetime64"):
        arrange(pd.DataFrame({"x": pd.to_datetime(["2024-01-01"])}), inputs)
