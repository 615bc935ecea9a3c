import numpy as np
import pytest

from hecompile.errors import FileError
from hecompile.runtime.formats.records import restore, store
from hecompile.runtime.interface.head import Copy, Missing, OneHot
from hecompile.runtime.interface.steps import Interface, ModelInput, ModelOutput
from hecompile.runtime.interface.tail import Apply, Blockwise, Lookup, Select


def interface(function="Sigmoid"):
    head = (
        Copy("x", "x", optional=(0,)),
        Missing("absent", "x", np.array([0])),
        OneHot("flags", "x", np.array([1]), np.array([2.0, 3.0]), strict=True),
    )
    tail = (
        Apply("p", ("score",), function, (None,)),
        Select("both", ("p",), np.array([0.5]), np.array([1, 0])),
        Blockwise("best", ("both",), "ArgMax", 2),
        Lookup("name", ("best",), np.array([0.0, 1.0]), np.array([1.0, 0.0]), 0.0),
    )
    outputs = (
        ModelOutput("p", "p", (1,), "float32"),
        ModelOutput("best", "best", (), "int64"),
        ModelOutput("name", "name", (), "object"),
    )
    built = Interface((ModelInput("x", (2,), "float32"),), head, tail, outputs, ("yes", "no"))
    return restore(Interface, store(built))


def test_the_head_encodes_within_its_bounds():
    encoded = interface().encode({"x": np.array([[np.nan, 3], [5, 2]])})
    assert {name: rows.tolist() for name, rows in encoded.items()} == {
        "x": [[0, 3], [5, 2]],
        "absent": [[1], [0]],
        "flags": [[0, 1], [1, 0]],
    }
    bounds = interface().bounds({"x": (np.array([4.0, 2.0]), np.array([6.0, 3.0]))})
    for name, (low, high) in bounds.items():
        assert ((low <= encoded[name]) & (encoded[name] <= high)).all()


def test_the_tail_gives_typed_outputs():
    outputs = interface().finish({"score": np.array([[np.log(3)], [-np.log(3)]])})
    np.testing.assert_allclose(outputs["p"], [[0.75], [0.25]])
    assert (outputs["p"].dtype, outputs["best"].dtype) == (np.float32, np.int64)
    assert outputs["name"].tolist() == ["yes", "no"]
    assert interface().finish({"score": np.empty((0, 1))})["p"].shape == (0, 1)


def test_a_diverged_row_never_gets_a_label():
    outputs = interface().finish({"score": np.array([[1.0], [np.nan]])})
    np.testing.assert_array_equal(outputs["best"], [1, np.nan])
    assert outputs["name"].tolist() == ["yes", ""]


def test_only_listed_functions_run():
    with pytest.raises(FileError, match="compile the model again"):
        interface("eval").finish({"score": np.zeros((1, 1))})


@pytest.mark.parametrize(
    "damage",
    [
        lambda meta: meta["head"][0].update(source="y"),
        lambda meta: meta["head"][0].update(optional=[2]),
        lambda meta: meta["head"][1].update(columns=meta["head"][2]["values"]),
        lambda meta: meta["inputs"][0].update(dtype="object"),
        lambda meta: meta["inputs"][0].update(columns=["only one"]),
    ],
)
def test_steps_that_do_not_fit_their_inputs_are_refused_as_they_load(damage):
    stored = store(interface())
    damage(stored.meta)
    with pytest.raises(FileError, match="valid Interface"):
        restore(Interface, stored)
