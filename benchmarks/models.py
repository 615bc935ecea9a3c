"""The models that the benchmarks run, with rows to calibrate on and rows to test."""

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import onnx
import onnx.parser
from skl2onnx import to_onnx
from sklearn import datasets, ensemble, linear_model, neural_network, pipeline, preprocessing

import hecompile
from benchmarks.measure import ROOT
from hecompile.frontend import import_model

SHARED = ROOT.parent / "shared"
"""Other people's models, which cannot be distributed. Only the section `deep` needs them."""
EXAMPLE = ROOT / "examples/cryptonets"


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    calibration: np.ndarray
    test: np.ndarray
    batch_size: int = 4096
    options: dict = field(default_factory=dict)

    def rows(self, count):
        return np.resize(self.test, (count, *self.test.shape[1:]))

    def compile(self, batch_size, **options):
        options = self.options | options
        return hecompile.compile(self.model, self.calibration, batch_size=batch_size, **options)

    def expected(self, rows):
        imported = import_model(self.model)
        return scores(imported.reference({imported.interface.inputs[0].name: rows}))


def scores(outputs):
    """The last output: for a classifier with labels, its probabilities."""
    return np.asarray(list(outputs.values())[-1] if isinstance(outputs, dict) else outputs, float)


@cache
def pixels(path):
    return np.load(path)["x"] / np.float32(255)


def cryptonets():
    images = (pixels(EXAMPLE / f"mnist_{part}.npz") for part in ("train", "test"))
    return Case("CryptoNets", onnx.load(EXAMPLE / "cryptonets.onnx"), *images)


def reference(name, batch_size=4096):
    """One of the MNIST classifiers in `networks/`."""
    model = onnx.load(ROOT / f"benchmarks/networks/{name}.onnx")
    options = {"task": "classification"}
    return replace(cryptonets(), name=name, model=model, batch_size=batch_size, options=options)


def from_text(name, shape, outputs, lines, weights, batch_size):
    """With random weights of the given shapes, on smooth random signals."""
    rng, signature = np.random.default_rng(0), f"(float[N, {str(list(shape))[1:-1]}] x)"
    text = f"g {signature} => (float[N, {outputs}] y) {{ {' '.join(lines)} }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}')
    for key, sizes in weights.items():
        values = rng.normal(0, np.prod(sizes[1:]) ** -0.5, sizes).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, key))
    rows = np.tanh(rng.normal(0, 0.3, (3000, *shape)).cumsum(axis=-1)).astype(np.float32)
    return Case(name, model, rows[:2000], rows[2000:], batch_size, {"task": "regression"})


def signal_cnn():
    lines = [
        "a = Conv<strides=[3], pads=[3, 3]>(x, w1) b = Mul(a, a)",
        "c = AveragePool<kernel_shape=[2], strides=[2]>(b) d = Conv<dilations=[2]>(c, w2)",
        "e = Mul(d, d) f = Flatten(e) y = Gemm<transB=1>(f, w3)",
    ]
    weights = {"w1": (6, 3, 7), "w2": (10, 6, 3), "w3": (4, 210)}
    return from_text("1-D CNN, squares*", (3, 150), 4, lines, weights, 4096)


def branches(count):
    """A sum of `count` small networks: many nodes, at one depth."""
    lines, weights = ["s0 = Gemm<transB=1>(x, w)"], {"w": (4, 32)}
    for i in range(count):
        total = "y" if i == count - 1 else f"s{i + 1}"
        lines.append(f"a{i} = Gemm<transB=1>(x, u{i}) b{i} = Mul(a{i}, a{i})")
        lines.append(f"c{i} = Gemm<transB=1>(b{i}, v{i}) {total} = Add(s{i}, c{i})")
        weights |= {f"u{i}": (16, 32), f"v{i}": (4, 16)}
    return from_text(f"{4 * count + 1} nodes", (32,), 4, lines, weights, 1)


def fitted(name, estimator, x, y, batch_size, **options):
    x = x.astype(np.float32)
    order = np.random.default_rng(0).permutation(len(x))
    train, test = np.split(order, [len(x) * 3 // 4])
    estimator.fit(x[train], y[train])
    plain = {"zipmap": False} if hasattr(estimator, "classes_") else None
    return Case(
        name, to_onnx(estimator, x[:1], options=plain), x[train], x[test], batch_size, options
    )


def logistic():
    steps = (preprocessing.StandardScaler(), linear_model.LogisticRegression())
    data = datasets.load_breast_cancer(return_X_y=True)
    return fitted("logistic regression*", pipeline.make_pipeline(*steps), *data, 2048)


def tanh_network():
    network = neural_network.MLPClassifier((48, 24), "tanh", max_iter=600, random_state=0)
    x, y = datasets.load_digits(return_X_y=True)
    return fitted("64-48-24-10, tanh*", network, x / 16, y, 1024)


def boosted_trees(name="30 boosted trees*", batch_size=256, **options):
    trees = ensemble.GradientBoostingClassifier(n_estimators=30, max_depth=3, random_state=0)
    return fitted(name, trees, *datasets.load_breast_cancer(return_X_y=True), batch_size, **options)


def families():
    """Those with a star were made for this benchmark, and nothing was tuned to them."""
    cases = [cryptonets(), signal_cnn(), logistic(), tanh_network(), boosted_trees()]
    cases.append(boosted_trees("the same, TFHE*", 2, backend="tfhe"))
    return [*cases, reference("mlp_relu", 64)]
