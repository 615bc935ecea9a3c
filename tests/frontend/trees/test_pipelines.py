"""Encoders ahead of trees and lookups behind them, as skl2onnx writes them, against onnxruntime."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
from sklearn import ensemble, preprocessing
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import hecompile
from hecompile.frontend import import_model
from hecompile.frontend.trees.rewrite import Trees
from hecompile.ir.graph import Function
from tests.support.trees import computed

OPSETS = {"": 17, "ai.onnx.ml": 3}
ROWS, TARGETS = make_classification(700, 6, n_informative=4, n_classes=3, random_state=0)
ROWS = ROWS.astype(np.float32)


def shallow(seed):
    return str(seed), DecisionTreeClassifier(max_depth=3, max_features=2, random_state=seed)


def booster():
    return ensemble.GradientBoostingRegressor(n_estimators=8, max_depth=4, random_state=0)


COMBINERS = {
    "isolation": ensemble.IsolationForest(n_estimators=5, max_samples=32),
    "isolation by share": ensemble.IsolationForest(
        n_estimators=5, max_samples=32, contamination=0.1
    ),
    "adaboost": ensemble.AdaBoostClassifier(n_estimators=8),
    "bagging": ensemble.BaggingClassifier(n_estimators=4, max_features=0.7, max_samples=0.2),
    "bagged regressors": ensemble.BaggingRegressor(n_estimators=4, max_samples=0.2),
    "hard voting": ensemble.VotingClassifier(list(map(shallow, range(3))), flatten_transform=False),
    "soft voting": ensemble.VotingClassifier(
        list(map(shallow, range(3))),
        voting="soft",
        weights=np.array([1, 2.7, 1.3]),
        flatten_transform=False,
    ),
    "embedding": make_pipeline(
        ensemble.RandomTreesEmbedding(4, max_depth=3, sparse_output=False), LogisticRegression()
    ),
}
TRANSFORMERS = {
    "bins": preprocessing.KBinsDiscretizer(5, encode="ordinal"),
    "one-hot bins": preprocessing.KBinsDiscretizer(5, encode="onehot-dense"),
    "binarizer": preprocessing.Binarizer(threshold=0.3),
    "min-max": preprocessing.MinMaxScaler(),
    "power": preprocessing.PowerTransformer(),
}
ENCODERS = {
    "one-hot": preprocessing.OneHotEncoder(sparse_output=False, handle_unknown="ignore"),
    "ordinal": preprocessing.OrdinalEncoder(),
    "target": preprocessing.TargetEncoder(target_type="continuous"),
}


def exported(estimator):
    np.random.seed(0)
    return to_onnx(estimator.fit(ROWS[:500], TARGETS[:500]), ROWS[:1], target_opset=OPSETS)


def assert_folds(model, rows):
    """The answers are right, no tree's own is decrypted, and at most a power is approximated."""
    imported = import_model(model)
    trees, expected = Trees.of(imported), imported.reference(rows)
    for candidate in trees.packed(), trees.packed(32):
        functions = [node for node in candidate.graph.nodes.values() if isinstance(node, Function)]
        assert all(node.size == 1 and node.label.startswith("Pow") for node in functions)
        assert len(candidate.graph.outputs) <= max(1, len(expected) - 1)
        for name, values in computed(candidate, rows).items():
            np.testing.assert_allclose(values, expected[name], atol=1e-5)


@pytest.mark.parametrize("name", COMBINERS)
def test_what_follows_a_tree_moves_into_its_leaves(name):
    assert_folds(exported(COMBINERS[name]), {"X": ROWS[500:]})


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_what_precedes_trees_moves_into_their_thresholds(name):
    assert_folds(exported(make_pipeline(TRANSFORMERS[name], booster())), {"X": ROWS[500:]})


@pytest.mark.parametrize("kind", [Int64TensorType, StringTensorType])
@pytest.mark.parametrize("name", ENCODERS)
def test_a_table_with_an_input_for_each_column(name, kind):
    codes = np.digitize(ROWS[:, :1], [-2, -1, 0, 1, 2])
    codes = (
        np.char.add("kind ", codes.astype(str)).astype(object)
        if kind is StringTensorType
        else codes
    )
    gaps = np.where(ROWS[:, 3:5] > 1, np.nan, ROWS[:, 1:3])
    columns = make_column_transformer((ENCODERS[name], [0]), (SimpleImputer(), [1, 2]))
    pipeline = make_pipeline(columns, booster()).fit(np.c_[codes, gaps], ROWS[:, :4].sum(axis=1))
    rows = {"code": codes, "a": gaps[:, :1], "b": gaps[:, 1:]}
    types = [(key, (kind if key == "code" else FloatTensorType)([None, 1])) for key in rows]
    assert_folds(to_onnx(pipeline, initial_types=types, target_opset=OPSETS), rows)


@pytest.mark.parametrize("name", ["bagging", "hard voting"])
def test_noise_breaks_no_tie_between_voters(name):
    model = exported(COMBINERS[name])
    expected = import_model(model).reference({"X": ROWS})
    best, second = -np.sort(-expected["output_probability"])[:, :2].T
    assert (best == second).any()
    found = hecompile.compile(model, ROWS[:500]).simulate(ROWS)
    np.testing.assert_array_equal(found["output_label"], expected["output_label"])
