"""Models as real tools write them."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from skl2onnx import to_onnx
from sklearn import (
    calibration,
    compose,
    datasets,
    decomposition,
    discriminant_analysis,
    ensemble,
    feature_selection,
    impute,
    linear_model,
    multiclass,
    naive_bayes,
    neural_network,
    preprocessing,
    svm,
)
from sklearn.cluster import KMeans
from sklearn.pipeline import make_pipeline

from hecompile.errors import InputError
from hecompile.frontend import import_model
from tests.support.frontend import checked, kinds, model, random_rows

pytestmark = pytest.mark.filterwarnings("ignore")
IRIS, SPECIES = datasets.load_iris(return_X_y=True)
IRIS = IRIS.astype(np.float32)
TARGETS = {
    "two": (SPECIES == 1).astype(int),
    "three": SPECIES * 5 - 2,
    "text": np.array(["setosa", "versicolor", "=virginica"])[SPECIES],
}


def logistic():
    return linear_model.LogisticRegression(max_iter=50)


def export(estimator, target, rows=IRIS, **options):
    return to_onnx(estimator.fit(rows, target), rows[:1], **options)


LINEAR_CLASSIFIERS = {
    "logistic": lambda: make_pipeline(preprocessing.StandardScaler(), logistic()),
    "pca": lambda: make_pipeline(preprocessing.MinMaxScaler(), decomposition.PCA(3), logistic()),
    "selected": lambda: make_pipeline(feature_selection.SelectKBest(k=2), logistic()),
    "ridge": linear_model.RidgeClassifier,
    "sgd": lambda: linear_model.SGDClassifier(loss="log_loss", alpha=0.1, random_state=0),
    "lda": discriminant_analysis.LinearDiscriminantAnalysis,
    "linear_svc": svm.LinearSVC,
    "svc": lambda: svm.SVC(kernel="linear"),
    "one_vs_rest": lambda: multiclass.OneVsRestClassifier(logistic()),
    "calibrated": lambda: calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2),
    "voting": lambda: ensemble.VotingClassifier(
        [("a", logistic()), ("b", logistic().set_params(C=0.1))],
        voting="soft",
        flatten_transform=False,
    ),
}
OTHER_CLASSIFIERS = {
    "mlp": lambda: neural_network.MLPClassifier((8,), max_iter=30, random_state=0),
    "polynomial": lambda: make_pipeline(preprocessing.PolynomialFeatures(), logistic()),
    "normalized": lambda: make_pipeline(preprocessing.Normalizer(), logistic()),
    "rbf": svm.SVC,
    "poly_svc": lambda: svm.SVC(kernel="poly"),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", LINEAR_CLASSIFIERS)
def test_linear_classifiers_need_no_approximation(name, target):
    imported = checked(export(LINEAR_CLASSIFIERS[name](), TARGETS[target]), IRIS, 1e-4)
    assert set(kinds(imported)) <= {"Linear", "Add"}


@pytest.mark.parametrize("target", ["two", "text"])
@pytest.mark.parametrize("name", OTHER_CLASSIFIERS)
def test_other_classifiers(name, target):
    checked(export(OTHER_CLASSIFIERS[name](), TARGETS[target]), IRIS, 1e-4)


@pytest.mark.parametrize("target", ["two", "three"])
def test_svc_probabilities_match_up_to_libsvms_stopping_rule(target):
    estimator = svm.SVC(kernel="linear", probability=True, random_state=0)
    assert set(kinds(checked(export(estimator, TARGETS[target]), IRIS, 5e-3))) == {"Linear"}


@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.LinearRegression(),
        linear_model.PoissonRegressor(),
        svm.LinearSVR(),
        svm.SVR(),
        neural_network.MLPRegressor(hidden_layer_sizes=(8,), max_iter=30, random_state=0),
        KMeans(3, n_init=1, random_state=0),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_regressors_and_clusters(estimator):
    checked(export(estimator, SPECIES.astype(float)), IRIS, 1e-4)


def test_naive_bayes_is_a_polynomial_with_its_softmax_on_the_client():
    assert "Function" not in kinds(checked(export(naive_bayes.GaussianNB(), SPECIES), IRIS, 1e-4))


def test_a_float64_pipeline():
    rows = IRIS.astype(np.float64)
    checked(
        export(LINEAR_CLASSIFIERS["logistic"](), SPECIES, rows, options={"zipmap": False}),
        rows,
        1e-9,
    )


def test_a_map_of_scores_becomes_named_columns():
    imported = import_model(export(logistic(), TARGETS["text"]))
    assert imported.interface.outputs[1].columns == ("=virginica", "setosa", "versicolor")


def test_columns_with_categories_and_missing_values():
    rows = np.column_stack([IRIS, np.arange(150) % 3 * 7]).astype(np.float32)
    rows[::7, 1] = np.nan
    columns = compose.make_column_transformer(
        (make_pipeline(impute.SimpleImputer(), preprocessing.RobustScaler()), [0, 1]),
        (preprocessing.OneHotEncoder(sparse_output=False), [4]),
        remainder="passthrough",
    )
    imported = checked(export(make_pipeline(columns, logistic()), SPECIES, rows), rows, 1e-4)
    assert imported.interface.inputs[0].missing
    assert set(kinds(imported)) <= {"Linear", "Add"}

    rows[0, 2] = np.nan
    with pytest.raises(InputError, match=r"NaN in columns \[2\]"):
        imported.interface.encode({"X": rows})


@pytest.fixture
def float_cnn(tmp_path):
    source = model(
        """(float[N,1,6,6] x) => (float[N,3] y) {
            a = Conv(x, k, b)  r = Relu(a)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
            f = Flatten(p)  m = MatMul(f, w)  y = Softmax(m)
        }""",
        k=(2, 1, 3, 3),
        b=(2,),
        w=(8, 3),
    )
    onnx.save(source, tmp_path / "float.onnx")
    return tmp_path / "float.onnx"


@pytest.mark.parametrize("per_channel", [False, True])
def test_quantize_dequantize(float_cnn, per_channel):
    rows = random_rows(import_model(float_cnn), 40)

    class Reader(quantization.CalibrationDataReader):
        batches = iter([rows])

        def get_next(self):
            return next(self.batches, None)

    path = float_cnn.with_name("int8.onnx")
    quantization.quantize_static(
        float_cnn, path, Reader(), per_channel=per_channel, reduce_range=True
    )
    imported = checked(path, rows, 8e-3)
    assert kinds(imported).count("Function") == 3, "input, ReLU and logits; softmax is the client's"


def test_dynamic_quantization_keeps_activations_unrounded(float_cnn):
    path = float_cnn.with_name("dynamic.onnx")
    quantization.quantize_dynamic(float_cnn, path, weight_type=quantization.QuantType.QUInt8)
    assert kinds(checked(path, tolerance=2e-2)).count("Function") == 1


@pytest.mark.parametrize("fixture", ["reference_networks", "third_party"])
def test_whole_networks(request, fixture):
    found = request.getfixturevalue(fixture)
    paths = sorted(found.glob("*.onnx") if isinstance(found, Path) else found.values())
    assert len(paths) >= 7
    for path in paths:
        (spec,) = import_model(path).interface.inputs
        checked(path, np.random.default_rng(0).random((2, *spec.shape)), 1e-4)


def test_cryptonets_has_nine_layers_and_the_last_is_the_clients():
    imported = checked(
        Path(__file__).parents[2] / "examples/cryptonets/cryptonets.onnx", tolerance=1e-3
    )
    assert [layer.on_client for layer in imported.layers] == [False] * 8 + [True]
    served = [layer.name for layer in imported.layers[:8]]
    assert [name for node in imported.graph.nodes.values() for name in node.origin] == served
