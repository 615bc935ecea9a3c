import numpy as np
import pytest

from hecompile import InputError
from hecompile.runtime.interface.documents import TokenCounts, Tokenize
from hecompile.runtime.interface.head import Category, Copy, OneHot
from hecompile.runtime.interface.rows import arrange, check, name_rows, screen, slabs
from hecompile.runtime.interface.steps import Interface, ModelInput
from hecompile.runtime.interface.vocabulary import Vocabulary

IMAGE = [ModelInput("x", (3, 2, 4), "float32")]
PAIR = [ModelInput("a", (2,), "float32"), ModelInput("b", (), "int64")]
UNIT = (np.zeros(1), np.ones(1))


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


WORDS = Vocabulary(("a", "b", "nan"), "nan")
MIXED = Interface(
    (
        ModelInput("x", (2,), "float32", missing=True, columns=("pay", "age")),
        ModelInput("id", (), "int64"),
        ModelInput("kind", (), "object", vocabularies=(WORDS,)),
        ModelInput("note", (), "object"),
        ModelInput("label", (), "float32", is_used=False),
    ),
    (
        Copy("x", "x", optional=(0,)),
        OneHot("ids", "id", np.array([0]), np.array([0.0, 2.0]), strict=True),
        Category("kinds", "kind", np.array([0]), WORDS, strict=True, unanswered=("nan",)),
        TokenCounts(
            "n",
            "note",
            np.array([0]),
            (Tokenize("", (), 1, False),),
            (("a",),),
            np.array([0]),
            1,
            0,
        ),
    ),
    (),
    (),
)
RANGES = dict.fromkeys(("x", "id", "kind", "note", "label"), (np.zeros(1), np.full(1, 9.0)))


def mixed_rows(count):
    ramp = np.arange(count) / count
    rows = {"x": np.c_[np.full(count, np.nan), ramp], "id": np.zeros(count)}
    rows |= {"kind": np.full(count, "a"), "note": np.full(count, "aab"), "label": ramp - 5}
    return {name: array.astype(object) for name, array in rows.items()}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", np.nan, "no value in column 'age'"),
        ("x", 10, "holds 10 in column 'pay', which may be 0 to 9"),
        ("x", -np.inf, "outside the compiled range"),
        ("x", "n.a.", "holds 'n.a.' in column 'pay', which is not a number"),
        ("id", 0.5, "whole numbers"),
        ("id", 1, "none of the model's 2 ids"),
        ("kind", "c", "holds 'c', and the model knows 'a', 'b'"),
        ("kind", None, "holds nothing"),
        ("kind", 3, "holds 3, which is not text"),
        ("note", "a" * 10, "has one 10 times"),
    ],
)
def test_a_bad_row_is_named_once_and_replaced_from_its_chunk(name, value, message):
    rows = mixed_rows(8)
    rows[name][[2, 3, 4]] = value
    screened = screen(arrange(rows, MIXED.inputs), MIXED, RANGES)
    assert np.flatnonzero(screened.bad).tolist() == [2, 3, 4]
    assert message in screened.message and screened.message.count("rows 2-4 ") == 1
    (slab,) = screened.slabs(2)
    assert (slab["x"][:, 1] * 8).tolist() == [0, 1, 0, 0, 5, 5, 6, 7]
    assert not screen(slab, MIXED, RANGES).bad.any()

    rows[name][[0, 1]] = value
    with pytest.raises(InputError, match="rows 0-4"):
        screen(arrange(rows, MIXED.inputs), MIXED, RANGES)


def test_an_input_that_the_model_ignores_may_be_anything_or_absent():
    rows = mixed_rows(4)
    rows["label"][:] = "good"
    assert not screen(arrange(rows, MIXED.inputs), MIXED, RANGES).bad.any()
    del rows["label"]
    assert arrange(rows, MIXED.inputs)["label"].shape == (4,)


def test_a_message_stays_short_however_many_rows_are_bad():
    assert name_rows(np.arange(10**6) % 4 < 2).endswith(
        "396-397 and 499,800 more (counting from 0)"
    )
