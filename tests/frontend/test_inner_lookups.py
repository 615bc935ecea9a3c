"""Bins, tables and rankings of values inside a model."""

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import BernoulliNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    Binarizer,
    KBinsDiscretizer,
    OrdinalEncoder,
    PowerTransformer,
    QuantileTransformer,
    StandardScaler,
)

import hecompile
from hecompile.errors import ModelError
from hecompile.frontend import import_model
from hecompile.ir.graph import Function
from hecompile.runtime.formats.records import store
from tests.support.estimators import CLASS, NUMBERS, QUANTITY, WITH_GAPS, exported
from tests.support.frontend import checked, model

AGES = np.rint(NUMBERS * 7 + 40)
"""Many rows lie exactly on an edge of their bins."""


def functions(imported):
    return [node.label for node in imported.graph.nodes.values() if isinstance(node, Function)]


def bins(encode="onehot-dense"):
    return KBinsDiscretizer(6, encode=encode)


@pytest.mark.parametrize(
    ("steps", "rows"),
    [
        ([bins()], AGES),
        ([bins("ordinal")], AGES),
        ([StandardScaler(), bins()], AGES),
        ([SimpleImputer(), bins()], WITH_GAPS),
        ([Binarizer(threshold=41)], AGES),
        ([bins()], NUMBERS * np.float32([1e-6, 1, 1e9]) + np.float32([0, 1e4, 0])),
    ],
)
def test_bins_of_an_input_are_exact_comparisons(steps, rows):
    imported = checked(exported(make_pipeline(*steps, Ridge()), rows).model, rows)
    assert set(functions(imported)) == {"comparison"}


def test_codes_that_are_floats_are_looked_up_after_an_imputer():
    codes = np.rint(WITH_GAPS) * 10
    pipeline = make_pipeline(SimpleImputer(strategy="most_frequent"), OrdinalEncoder(), Ridge())
    assert set(functions(checked(exported(pipeline, codes).model, codes))) == {"comparison"}


def test_a_scorecard_keeps_its_edges_on_the_server_and_every_label():
    pipeline = make_pipeline(bins(), LogisticRegression())
    source = exported(pipeline, NUMBERS, CLASS).model
    program = hecompile.compile(source, NUMBERS[:700])
    expected = import_model(source).reference({"X": NUMBERS[700:]})
    for name, values in program.simulate(NUMBERS[700:]).items():
        np.testing.assert_allclose(values, expected[name], atol=0.01)
    edges = np.concatenate([edges[1:-1] for edges in pipeline[0].bin_edges_])
    for array in store(program.interface).arrays.values():
        assert not np.isclose(array.reshape(-1, 1), edges, rtol=1e-4, atol=0).any()


def test_naive_bayes_on_signs_is_exact():
    assert functions(checked(exported(BernoulliNB(), target=CLASS).model, NUMBERS)) == [
        "comparison"
    ]


@pytest.mark.parametrize("transformer", [QuantileTransformer(n_quantiles=10), PowerTransformer()])
def test_a_curve_of_each_column_is_one_function(transformer):
    imported = checked(exported(make_pipeline(transformer, Ridge())).model, NUMBERS, 1e-4)
    assert len(functions(imported)) == 1


@pytest.mark.slow
def test_a_power_transform_of_long_tails_with_gaps_compiles():
    amounts = np.rint(np.exp(5 + 3 * WITH_GAPS))
    pipeline = make_pipeline(SimpleImputer(), PowerTransformer(), Ridge())
    source = exported(pipeline, amounts).model
    expected = checked(source, amounts, 1e-4).reference({"X": amounts[700:]})["variable"]
    found = hecompile.compile(source, amounts[:700], backend="ckks").simulate(amounts[700:])
    assert np.sqrt(np.mean((found - expected) ** 2)) < 0.01 * expected.std()


def test_isotonic_calibration_is_a_staircase_on_the_server():
    noisy = (QUANTITY + np.random.default_rng(1).normal(size=len(QUANTITY)) > 0).astype(np.int64)
    calibrated = CalibratedClassifierCV(LogisticRegression(), method="isotonic", cv=2)
    imported = checked(exported(calibrated, target=noisy).model, NUMBERS)
    assert functions(imported) == ["Staircase"] * 2
    assert all((x == np.rint(x)).all() for x in store(imported.interface).arrays.values())


def after_a_layer(body, width=4, **weights):
    text = f"(float[N,3] input) => (y) {{ x = MatMul(input, w)  {body} }}"
    return model(text, w=(3, width), k=[2], **weights)


def test_the_nearest_of_many_knots_is_one_function():
    body = "d = Sub(x, knots)  a = Abs(d)  i = ArgMin<axis=1>(a)  y = Gather(table, i)"
    imported = checked(after_a_layer(body, 1, knots=(200,), table=(200,)), NUMBERS)
    assert functions(imported) == ["Staircase"]


@pytest.mark.parametrize(
    "body",
    [
        "i = ArgMax<axis=1, keepdims=0>(x)  y = Gather(rows, i)",
        "i = ArgMin<axis=1, select_last_index=1>(x)  y = Gather(table, i)",
        "i = ArgMax<axis=1>(x)  s = Sin(x)  y = GatherElements<axis=1>(s, i)",
        "i = ArgMax<axis=1, keepdims=0>(x)  f = OneHot(i, four, flags)  y = MatMul(f, rows)",
        "v, i = TopK(x, k)  g = Gather(table, i)  y = Mul(v, g)",
        "t = Tanh(x)  i = Cast<to=7>(t)  j = Sub(i, k)  y = Gather(table, j)",
        "i = ArgMax<axis=1>(x)"
        "  y = ai.onnx.ml.LabelEncoder<keys_int64s=[3,1], values_floats=[0.37,2.51]>(i)",
    ],
)
def test_an_index_that_the_model_computes(body):
    flags = np.float32([0, 1])
    checked(after_a_layer(body, rows=(4, 2), table=(4,), four=4, flags=flags), NUMBERS[:50])


def test_the_best_of_very_many_scores_is_only_for_the_client():
    body = "i = ArgMax<axis=1>(x)  y = Gather(table, i)"
    checked(after_a_layer(body, 100, table=np.arange(100) // 7))
    with pytest.raises(ModelError, match="ranks too many scores before the model's end"):
        import_model(after_a_layer(body, 100, table=(100,)))


@pytest.mark.parametrize(
    ("estimator", "target"),
    [(KNeighborsClassifier(1), CLASS), (KNeighborsRegressor(), np.rint(1e6 * QUANTITY))],
)
def test_training_rows_never_reach_the_client(estimator, target):
    with pytest.raises(ModelError, match="nearest training rows"):
        import_model(exported(estimator, target=target).model)
