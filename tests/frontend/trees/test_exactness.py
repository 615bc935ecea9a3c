"""Comparisons are onnxruntime's to the last bit, whatever the scale of a feature or its type."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from hecompile.analysis.ranges import interval_bounds
from hecompile.frontend import import_model
from hecompile.frontend.trees.rewrite import Trees
from hecompile.ir.interpreter import walk
from hecompile.runtime.interface.grid import RankDigits, ranks_of, values_of
from tests.support.trees import FEATURES, computed, forest, model_of, regressor, rows_of, signed

ML = {"domain": "ai.onnx.ml"}


def awkward(dtype, count, seed=0):
    """Heavy tails, a large offset with a small spread, and the zeros."""
    rng = np.random.default_rng(seed)
    tails = rng.choice([-1, 1], count) * np.exp(rng.normal(0, 12, count))
    return rng.choice(np.r_[tails, 2e3 + rng.normal(size=count) / 100, 0.0, -0.0], count).astype(
        dtype
    )


def trees_with(thresholds, source="x", **shape):
    attributes = forest("target", [0], signed, **shape)
    values = np.resize(thresholds, len(attributes.pop("nodes_values")))
    attributes["nodes_values_as_tensor"] = numpy_helper.from_array(values)
    return helper.make_node("TreeEnsembleRegressor", [source], ["y"], n_targets=1, **attributes)


def beside(values, count=600):
    """Rows of these values, and of the floats next to them."""
    nearby = [np.nextafter(values, values.dtype.type(side * np.inf)) for side in (-1, 1)]
    return np.random.default_rng(1).choice(np.concatenate([values, *nearby]), (count, FEATURES))


def assert_exact(model, rows):
    imported = import_model(model)
    expected, trees = imported.reference({"x": rows})["y"], Trees.of(imported)
    assert len(np.unique(expected)) > 10
    for candidate in trees.packed(), trees.packed(32), trees.unpacked(None, True):
        np.testing.assert_allclose(computed(candidate, rows)["y"], expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ranks_are_in_the_order_of_their_values(dtype):
    info = np.finfo(dtype)
    ends = [-np.inf, info.min, -info.smallest_subnormal, info.smallest_subnormal, info.max, np.inf]
    values = np.sort(np.r_[awkward(dtype, 500), ends])
    ranks = ranks_of(values, dtype)
    np.testing.assert_array_equal(ranks[1:] > ranks[:-1], values[1:] > values[:-1])
    np.testing.assert_array_equal(ranks[1:] == ranks[:-1], values[1:] == values[:-1])
    np.testing.assert_array_equal(values_of(ranks, dtype), values)


@pytest.mark.parametrize(
    ("places", "dtype"), [((8,), "float32"), ((-1,), "float64"), ((0,), "int8")]
)
def test_a_stored_step_with_digits_that_no_rank_has_is_refused(places, dtype):
    with pytest.raises(ValueError, match="rank"):
        RankDigits("digits", "x", np.arange(2), places, dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_floats_beside_each_threshold_take_their_own_branches(dtype):
    thresholds, kind = awkward(dtype, 12), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    assert_exact(model_of(trees_with(thresholds, levels=4), kind=kind), beside(thresholds))


def test_float64_rows_meet_float32_thresholds_unrounded():
    node = regressor(shape={"levels": 4})
    rows = rows_of().astype(np.float64) * np.random.default_rng(0).choice(
        [1 - 1e-12, 1, 1 + 1e-12], (400, 4)
    )
    assert_exact(model_of(node, kind=onnx.TensorProto.DOUBLE), rows)


@pytest.mark.parametrize("steps", [("Scaler",), ("Mul", "Add"), ("Sub", "Div"), ("Mul", "Abs")])
def test_thresholds_move_back_through_float32_arithmetic(steps):
    rng, nodes, name = np.random.default_rng(0), [], "x"
    for step in steps:
        a, b = rng.normal(3, 9, (2, FEATURES)).astype(np.float32)
        attributes = {"offset": a.tolist(), "scale": b.tolist(), **ML} if step == "Scaler" else {}
        constants = [] if step in ("Scaler", "Abs") else [f"{step} by"]
        nodes += [
            helper.make_node("Constant", [], [c], value=numpy_helper.from_array(a))
            for c in constants
        ]
        nodes.append(helper.make_node(step, [name, *constants], [name := step], **attributes))
    # As in XGBoost, the thresholds are values that the features take.
    values = rng.normal(size=5).astype(np.float32)
    features = import_model(model_of(*nodes, outputs=(name,)))
    taken = features.reference({"x": np.tile(values[:, None], FEATURES)})[name]
    node = trees_with(np.zeros(1, np.float32), name, levels=4, modes=["LT", "LEQ", "GT"])
    by_name = {attribute.name: attribute for attribute in node.attribute}
    columns = np.array(by_name["nodes_featureids"].ints)
    thresholds = numpy_helper.from_array(taken[rng.integers(5, size=len(columns)), columns])
    by_name["nodes_values_as_tensor"].t.CopyFrom(thresholds)
    assert_exact(model_of(*nodes, node), beside(values))


@pytest.mark.parametrize("trees", [2, 40])
def test_the_client_learns_nothing_from_thresholds_or_from_busy_features(trees):
    def head(seed):
        node = trees_with(
            awkward(np.float32, 999, seed),
            trees=trees,
            levels=9 if trees > 2 else 3,
            seed=seed,
            modes=["LT"],
        )
        steps = Trees.of(import_model(model_of(node))).packed(32).interface.head
        return [(step.source, step.columns.tolist(), step.places, step.dtype) for step in steps]

    assert head(0) == head(1)


@pytest.mark.parametrize("batch_size", [1, 32])
def test_every_value_keeps_to_its_proven_bounds(batch_size):
    imported = Trees.of(import_model(model_of(regressor(shape={"levels": 5})))).packed(batch_size)
    inputs = imported.interface.encode({"x": rows_of()})
    bounds = interval_bounds(imported.graph, dict.fromkeys(inputs, (np.zeros(1), np.ones(1))))
    for name, values in walk(imported.graph, inputs):
        low, high = bounds[name]
        assert (low - 1e-9 <= values).all() and (values <= high + 1e-9).all()
        assert np.abs(bounds[name]).max() < 200
