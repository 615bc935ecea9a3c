"""Every classifier, regressor and transformer that skl2onnx converts, trained small and exported.

The list is skl2onnx's own. An estimator that needs arguments or data of a special kind has an entry
in `ARGUMENTS` or `DATA`.
"""

import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
from skl2onnx import to_onnx
from skl2onnx._supported_operators import sklearn_operator_name_map
from skl2onnx.common import data_types
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.decomposition import PCA
from sklearn.feature_selection import f_regression
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.tree import DecisionTreeRegressor

TRAINING, CALIBRATION, NEW = slice(100), slice(700), slice(700, 900)
OPSETS = {"": 18, "ai.onnx.ml": 3}

_rng = np.random.default_rng(0)
NUMBERS = _rng.uniform(-1.5, 1.5, (900, 3)).astype(np.float32)
QUANTITY = NUMBERS @ [1.0, -0.7, 0.4] + _rng.normal(0, 0.3, 900)
CLASS = (QUANTITY > 0).astype(np.int64)
COUNTS = np.rint(NUMBERS + 1.5).astype(np.int64)
WORDS = np.array(["red", "green", "blue", "grey"], object)[COUNTS]
WITH_GAPS = np.where(_rng.random(NUMBERS.shape) < 0.1, np.float32("nan"), NUMBERS)
SENTENCES = np.array([" ".join(words) for words in WORDS], object)

_CLASSIFIERS = [("a", LogisticRegression()), ("b", LogisticRegression(C=0.1))]
_VOTERS = [*_CLASSIFIERS, ("c", LogisticRegression(C=0.01))]
_REGRESSORS = [("a", Ridge()), ("b", Ridge(alpha=10))]
_SMALL = {"random_state": 0, "n_estimators": 3, "max_depth": 2, "n_components": 2, "cv": 2}
_SMALL |= {"n_clusters": 2, "hidden_layer_sizes": (4,), "n_neighbors": 3}
_SMALL |= {"score_func": f_regression}
ARGUMENTS = {
    "ColumnTransformer": {
        "transformers": [("a", StandardScaler(), [0]), ("b", "passthrough", [1])]
    },
    "DictVectorizer": {"sparse": False},
    "FeatureHasher": {"n_features": 8, "input_type": "string"},
    "FeatureUnion": {"transformer_list": [("a", StandardScaler()), ("b", MinMaxScaler())]},
    "GaussianProcessRegressor": {"alpha": 0.1, "optimizer": None},
    "GenericUnivariateSelect": {"mode": "k_best", "param": 2},
    "GridSearchCV": {"estimator": PCA(), "param_grid": {"n_components": [2, 3]}},
    "HistGradientBoostingClassifier": {"max_iter": 3},
    "HistGradientBoostingRegressor": {"max_iter": 3},
    "KBinsDiscretizer": {"encode": "onehot-dense"},
    "KernelPCA": {"kernel": "rbf"},
    "LinearDiscriminantAnalysis": {"n_components": 1},
    "MultiOutputClassifier": {"estimator": LogisticRegression()},
    "MultiOutputRegressor": {"estimator": Ridge()},
    "OneHotEncoder": {"sparse_output": False},
    "OneVsOneClassifier": {"estimator": LogisticRegression()},
    "OneVsRestClassifier": {"estimator": LogisticRegression()},
    "Pipeline": {"steps": [("a", StandardScaler()), ("b", MinMaxScaler())]},
    "QuantileRegressor": {"alpha": 0.01},
    "QuantileTransformer": {"n_quantiles": 10},
    "RadiusNeighborsClassifier": {"radius": 2.0},
    "RadiusNeighborsRegressor": {"radius": 2.0},
    "RandomTreesEmbedding": {"sparse_output": False},
    "RFE": {"estimator": Ridge(), "n_features_to_select": 2},
    "RFECV": {"estimator": Ridge()},
    "SelectFromModel": {"estimator": Ridge()},
    "SelectKBest": {"k": 2},
    "SelectPercentile": {"percentile": 70},
    "StackingClassifier": {"estimators": _CLASSIFIERS},
    "StackingRegressor": {"estimators": _REGRESSORS},
    "TunedThresholdClassifierCV": {"estimator": LogisticRegression(), "thresholds": 10},
    "VotingClassifier": {"estimators": _VOTERS, "flatten_transform": False},
    "VotingRegressor": {"estimators": _REGRESSORS},
    **{name: {"alpha": 0.05} for name in ("ElasticNet", "Lasso", "LassoLars")},
    **{name: {"alpha": 0.05} for name in ("MultiTaskElasticNet", "MultiTaskLasso")},
}
DATA = {
    "CategoricalNB": COUNTS,
    "ComplementNB": COUNTS.astype(np.float32),
    "CountVectorizer": SENTENCES,
    "DictVectorizer": np.array([dict(zip("abc", row, strict=True)) for row in NUMBERS.tolist()]),
    "FeatureHasher": WORDS,
    "KNNImputer": WITH_GAPS,
    "MultinomialNB": COUNTS.astype(np.float32),
    "OneHotEncoder": WORDS,
    "OrdinalEncoder": WORDS,
    "SimpleImputer": WITH_GAPS,
    "TargetEncoder": WORDS,
    "TfidfTransformer": COUNTS.astype(np.float32),
    "TfidfVectorizer": SENTENCES,
}
NO_STEP = {"KernelCenterer", "LabelBinarizer", "LabelEncoder", "KMeans", "MiniBatchKMeans"}
"""The first three transform a kernel or the targets. The others export only as a last step."""
ENDINGS = {"linear": Ridge, "trees": lambda: DecisionTreeRegressor(max_depth=2, random_state=0)}

KINDS = {
    kind.__name__: kind
    for kind in sklearn_operator_name_map
    if kind and kind.__module__.startswith("sklearn")
}
PREDICTORS = sorted(n for n, k in KINDS.items() if issubclass(k, ClassifierMixin | RegressorMixin))
TRANSFORMERS = sorted(
    {n for n, k in KINDS.items() if hasattr(k, "transform")} - {*PREDICTORS} - NO_STEP
)
CASES = [*PREDICTORS, *(f"{name}, then {ending}" for name in TRANSFORMERS for ending in ENDINGS)]


@dataclass(frozen=True)
class Export:
    model: onnx.ModelProto
    rows: np.ndarray


def _estimator(name):
    kind, given = KINDS[name], ARGUMENTS.get(name, {})
    small = {key: _SMALL[key] for key in kind._get_param_names() if key in _SMALL}
    return kind(**small | given)


def _target(name):
    if name.startswith("Multi") and name != "MultinomialNB":
        both = np.c_[QUANTITY, NUMBERS[:, 1]]
        return (both > 0).astype(np.int64) if name.endswith("Classifier") else both
    if issubclass(KINDS[name], ClassifierMixin) or name == "NeighborhoodComponentsAnalysis":
        return CLASS
    return np.exp(QUANTITY / 2) if name in ("GammaRegressor", "PoissonRegressor") else QUANTITY


def _input_type(rows):
    if isinstance(rows[0], dict):
        return data_types.DictionaryType(
            data_types.StringTensorType([1]), data_types.FloatTensorType([1])
        )
    kinds = {"O": "StringTensorType", "f": "FloatTensorType", "i": "Int64TensorType"}
    return getattr(data_types, kinds[rows.dtype.kind])([None, *rows.shape[1:]])


def exported(estimator, rows=NUMBERS, target=QUANTITY, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        estimator.fit(rows[TRAINING], target[TRAINING])
        types = [("X", _input_type(rows))]
        return Export(to_onnx(estimator, initial_types=types, target_opset=OPSETS, **options), rows)


@cache
def export(case):
    name, _, ending = case.partition(", then ")
    estimator = _estimator(name)
    if ending:
        estimator = make_pipeline(estimator, ENDINGS[ending]())
    return exported(estimator, DATA.get(name, NUMBERS), _target(name))
