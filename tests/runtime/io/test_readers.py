from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import hecompile
from hecompile import InputError
from hecompile.runtime.interface.steps import ModelInput
from hecompile.runtime.io.readers import read_rows, row_shapes

ROWS = np.arange(48).reshape(2, 2, 4, 3)


def shaped(*shape):
    return [ModelInput("in", shape, "float32")]


INPUT = shaped(2, 4, 3)


@pytest.mark.parametrize("dtype", ["u1", ">i2", "i8", "f2", ">f4", "f8", "longdouble"])
@pytest.mark.parametrize("order", "CF")
def test_npy_of_any_real_dtype(tmp_path, dtype, order):
    np.save(tmp_path / "x.npy", ROWS.astype(dtype, order=order))
    np.testing.assert_array_equal(read_rows(tmp_path / "x.npy", INPUT)["in"], ROWS)


@pytest.mark.parametrize(
    "arrays", [{"in": ROWS, "x": -ROWS}, {"y": [1, 2], "x": ROWS}, {"arr_0": ROWS}]
)
def test_npz_by_name_or_x_or_alone(tmp_path, arrays):
    np.savez_compressed(tmp_path / "x.npz", **arrays)
    np.testing.assert_array_equal(read_rows(tmp_path / "x.npz", INPUT)["in"], ROWS)


def test_an_archive_too_large_for_memory_is_read_through_a_scratch_file(tmp_path):
    rows = np.arange(24 * 100_000, dtype=np.float32).reshape(-1, 24)
    np.savez(tmp_path / "x.npz", rows)
    np.testing.assert_array_equal(read_rows(tmp_path / "x.npz", shaped(24))["in"], rows)


def test_row_shapes_need_no_model(tmp_path):
    np.save(tmp_path / "a.npy", ROWS)
    np.savez(tmp_path / "a.npz", x=ROWS, y=[1, 2])
    (tmp_path / "a.csv").write_text("Title\n;a;b\n0;1,5;2\n")
    assert row_shapes(tmp_path / "a.npy") == {"": (2, 4, 3)}
    assert row_shapes(tmp_path / "a.npz") == {"": (2, 4, 3), "x": (2, 4, 3), "y": ()}
    assert row_shapes(tmp_path / "a.csv") == {"": (2,)}


def test_files_that_hold_no_rows_are_refused(tmp_path):
    np.savez(tmp_path / "two.npz", a=ROWS, b=ROWS)
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    (tmp_path / "book.xlsx").touch()
    (tmp_path / "empty").mkdir()
    expected = {
        "two.npz": r"name them \['in'\]",
        "objects.npy": "Python objects",
        "book.xlsx": "must be in a .npy",
        "empty": "no images",
        "absent.npy": "No such file",
    }
    for name, message in expected.items():
        with pytest.raises(hecompile.Error, match=message):
            read_rows(tmp_path / name, INPUT)


def test_text_in_numpy_files(tmp_path):
    inputs = [ModelInput("word", (1,), "object"), ModelInput("n", (), "int64")]
    np.savez(tmp_path / "x.npz", word=np.array(["é", "bc"]), n=[1, 2])
    rows = read_rows([tmp_path / "x.npz"] * 2, inputs, divisor=2)
    assert rows["word"].tolist() == [["é"], ["bc"]] * 2 and rows["n"].tolist() == [0.5, 1] * 2


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".csv", ".parquet", ".png", ".tif"])
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_a_mutated_file_is_read_or_refused(tmp_path, suffix, data):
    path = tmp_path / f"x{suffix}"
    {
        ".npy": lambda: np.save(path, ROWS),
        ".npz": lambda: np.savez_compressed(path, ROWS),
        ".csv": lambda: np.savetxt(path, ROWS.reshape(2, -1), "%.1f", ","),
        ".parquet": lambda: pd.DataFrame(ROWS.reshape(2, -1)).rename(columns=str).to_parquet(path),
        ".tif": lambda: Image.fromarray(ROWS[0].astype(np.uint8)).save(path),
        ".png": lambda: Image.fromarray(ROWS[0].astype(np.uint8)).save(path),
    }[suffix]()
    content = path.read_bytes()
    start = data.draw(st.integers(0, len(content)))
    stop = start + data.draw(st.sampled_from([0, 1, 4, len(content)]))
    path.write_bytes(content[:start] + data.draw(st.binary(max_size=4)) + content[stop:])
    with suppress(InputError):
        assert read_rows(path, INPUT)["in"].shape[1:] == (2, 4, 3)
