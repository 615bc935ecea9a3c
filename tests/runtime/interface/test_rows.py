import numpy as np
import pytest

from hecompile import InputError
from hecompile.runtime.interface.rows import Range, arrange, check, slabs
from hecompile.runtime.interface.steps import ModelInput

IMAGE = [ModelInput("x", (3, 2, 4), "float32")]
PAIR = [ModelInput("a", (2,), "float32"), ModelInput("b", (), "int64")]
UNIT = Range(np.zeros(1), np.ones(1))


@pytest.mark.parametrize(
    ("shape", "count"),
    [((5, 3, 2, 4), 5), ((5, 24), 5), ((5, 1, 3, 2, 4), 5), ((3, 2, 4), 1), ((24,), 1)],
)
def test_rows_take_the_models_shape(shape, count):
    rows = np.arange(count * 24).reshape(shape)
    np.testing.assert_array_equal(arrange(rows, IMAGE)["x"], rows.reshape(count, 3, 2, 4))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.ones((5, 2, 4, 3)), r"takes \(rows, 3, 2, 4\) or \(rows, 24\)"),
        (np.ones(48), "has shape"),
        (1.0, "has shape"),
        (np.ones((0, 24)), "no rows"),
        (np.ones((1, 24), complex), "real numbers"),
        ([["a"] * 24], "real numbers"),
        ([[1, 2], [3]], "not an array of numbers"),
        ({"y": np.ones(24)}, r"inputs are \['x'\]"),
    ],
)
def test_rows_that_do_not_fit_are_refused(rows, message):
    with pytest.raises(InputError, match=message):
        arrange(rows, IMAGE)


def test_several_inputs_go_by_name_and_need_equal_rows():
    assert list(arrange({"b": [1, 2]}, PAIR, partial=True)) == ["b"]
    for rows in (np.ones((2, 3)), {"b": [1, 2]}, {"a": np.ones((3, 2)), "b": [1, 2]}):
        with pytest.raises(InputError):
            arrange(rows, PAIR)


def test_a_data_frame_gives_each_input_its_column():
    class Frame:
        columns = ("id", "b", "a")

        def __getitem__(self, name):
            return np.full((3, 2 if name == "a" else 1), len(name))

    assert [array.shape for array in arrange(Frame(), PAIR).values()] == [(3, 2), (3,)]


def test_one_message_names_every_bad_row():
    a, b = np.full((600_000, 2), 0.5), np.ones(600_000)
    a[[1, 599_999], 0], a[4:7, 1], a[9, 0], b[3] = np.nan, 255, -np.inf, 0.5
    with pytest.raises(InputError) as raised:
        check(arrange({"a": a, "b": b}, PAIR), PAIR, {"a": UNIT, "b": UNIT})
    absent, outside, fractional = str(raised.value).splitlines()
    assert "NaN or empty in rows 1, 599999 " in absent
    assert "rows 4-6, 9 " in outside and "255 at element 1, which may be 0 to 1" in outside
    assert "'b' takes whole numbers" in fractional and "row 3 " in fractional


def test_a_missing_value_passes_where_the_model_has_a_meaning_for_it():
    inputs = [ModelInput("x", (2,), "float32", missing=True)]
    with pytest.raises(InputError, match=r"^input 'x' is outside the compiled range in row 1 "):
        check({"x": np.array([[np.nan, 1], [np.nan, 2]])}, inputs, {"x": UNIT})


def test_slabs_cover_the_rows_in_whole_chunks_and_spare_a_private_map(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((3000, 1000), np.uint8))
    rows = np.load(tmp_path / "x.npy", mmap_mode="c")
    rows[:] = 7
    parts = [slab["x"] for slab in slabs({"x": rows}, 300)]
    assert [len(part) for part in parts] == [900, 900, 900, 300]
    assert (rows == 7).all()
