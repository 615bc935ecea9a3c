"""The models, each with its data and with what makes it hard."""

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxmltools
import torch
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, svm, tree
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

from benchmarks.measure import ROOT
from benchmarks.promise import data, networks

CACHE = ROOT / "build/promise"
_MOST_NEW_ROWS = 4000
_SOURCES = ("data.py", "models.py", "networks.py")


@dataclass(frozen=True)
class Model:
    name: str
    difficulty: str
    load: Callable
    train: Callable
    """From rows and targets to an ONNX model."""
    most_training_rows: int = 12_000

    def prepared(self):
        """The ONNX model, its training rows, and new rows."""
        x, y = self.load()
        x, order = x.astype(np.float32), np.random.default_rng(0).permutation(len(x))
        known, new = np.split(order, [min(len(x) * 3 // 5, self.most_training_rows)])
        sources = b"".join((Path(__file__).parent / name).read_bytes() for name in _SOURCES)
        path = CACHE / f"{hashlib.sha256(sources + self.name.encode()).hexdigest()[:16]}.onnx"
        if not path.exists():
            torch.manual_seed(0)
            torch.set_num_threads(1)
            CACHE.mkdir(parents=True, exist_ok=True)
            with warnings.catch_warnings(action="ignore"):
                onnx.save(self.train(x[known], y[known]), path)
        return onnx.load(path), x[known], x[new[:_MOST_NEW_ROWS]]


def _plain(estimator, *before):
    if "random_state" in estimator.get_params():
        estimator.set_params(random_state=0)
    whole = make_pipeline(*before, estimator) if before else estimator
    return lambda x, y: to_onnx(whole.fit(x, y), x[:1])


def _scaled(estimator):
    return _plain(estimator, StandardScaler())


def _boosted(kind, **options):
    is_xgboost = kind is XGBClassifier
    convert = onnxmltools.convert_xgboost if is_xgboost else onnxmltools.convert_lightgbm
    estimator = kind(n_jobs=1, random_state=0, **options, **({} if is_xgboost else {"verbose": -1}))
    return lambda x, y: convert(
        estimator.fit(x, y), initial_types=[("x", FloatTensorType([None, x.shape[1]]))]
    )


_RARE, _OFFSET, _TAIL, _SCALES = "a rare class", "an offset", "a heavy tail", "mixed scales"

# fmt: off
MODELS = (
    Model("logistic regression, poor health", _RARE, data.poor_health,
          _scaled(linear_model.LogisticRegression())),
    Model("logistic regression, party", _RARE, data.party,
          _scaled(linear_model.LogisticRegression())),
    Model("logistic regression, digits", _RARE, data.rare_digit,
          _plain(linear_model.LogisticRegression())),
    Model("Poisson regression, visits", _TAIL, data.doctor_visits,
          _scaled(linear_model.PoissonRegressor(alpha=0.01))),
    Model("gamma regression, tumour area", _TAIL, data.tumour_area,
          _scaled(linear_model.GammaRegressor(alpha=0.01))),
    Model("ridge, economy", _SCALES, data.economy, _scaled(linear_model.Ridge())),
    Model("autoregression, CO2", _OFFSET, data.carbon_dioxide, _plain(linear_model.Ridge())),
    Model("linear SVM, tumours", "few rows", data.tumours, _scaled(svm.SVC(kernel="linear"))),
    Model("kernel SVM, wine", "few rows", data.wine, _scaled(svm.SVC())),
    Model("decision tree, marriage", _RARE, data.marriage_rating,
          _plain(tree.DecisionTreeClassifier(max_depth=6))),
    Model("random forest, tumours", "tied votes", data.tumours,
          _plain(ensemble.RandomForestClassifier(30))),
    Model("random forest, CO2", _OFFSET, data.carbon_dioxide,
          _plain(ensemble.RandomForestRegressor(15, max_depth=6))),
    Model("extra trees, economy", _SCALES, data.economy,
          _plain(ensemble.ExtraTreesRegressor(15, max_depth=6))),
    Model("gradient boosting, diabetes", "few rows", data.diabetes,
          _plain(ensemble.GradientBoostingRegressor(n_estimators=60))),
    Model("XGBoost, poor health", _RARE, data.poor_health,
          _boosted(XGBClassifier, n_estimators=40, max_depth=4)),
    Model("XGBoost, party", _RARE, data.party,
          _boosted(XGBClassifier, n_estimators=12, max_depth=3)),
    Model("LightGBM, visits", _TAIL, data.doctor_visits,
          _boosted(LGBMRegressor, n_estimators=30, num_leaves=15)),
    Model("LightGBM, affairs", "tied scores", data.affairs,
          _boosted(LGBMClassifier, n_estimators=30, num_leaves=15)),
    Model("ReLU network, poor health", _RARE, data.poor_health,
          _scaled(MLPClassifier((32, 16), max_iter=40))),
    Model("ReLU network, digits", _RARE, data.rare_digit,
          _plain(MLPClassifier((48,), max_iter=30))),
    Model("ReLU network, visits", _TAIL, data.doctor_visits,
          _scaled(MLPRegressor(hidden_layer_sizes=(32,), max_iter=30))),
    Model("tanh network, marriage", _RARE, data.marriage_rating,
          _scaled(MLPClassifier((24, 12), "tanh", max_iter=60))),
    Model("sigmoid network, tumours", "few rows", data.tumours,
          _scaled(MLPClassifier((20,), "logistic", max_iter=400))),
    Model("ReLU network, tumour extremes", _SCALES, data.tumour_extremes, networks.mixed_scales),
    Model("Poisson network, visits", _TAIL, data.doctor_visits, networks.count_rate),
    Model("LeakyReLU network, health", "several labels", data.health_flags,
          networks.several_labels),
    Model("residual GELU network, party", "raw logits", data.party, networks.residual_logits),
    Model("SiLU network, digits", "the best three", data.digits, networks.best_three),
    Model("autoencoder, tumours", _TAIL, data.tumours, networks.anomaly_score),
    Model("CNN, MNIST", "overfitted", data.mnist, networks.overfitted_cnn, 1000),
    Model("CNN with max-pooling, MNIST", "maxima", data.mnist, networks.pooling_cnn, 2000),
    Model("U-Net, ink on photographs", "each pixel", data.ink_on_photographs, networks.u_net),
    Model("denoiser, photographs", "each pixel", data.noisy_photographs, networks.denoiser),
    Model("convolutional forecaster, fertility", "four horizons", data.fertility,
          networks.convolutional_forecaster),
    Model("GRU forecaster, CO2", _OFFSET, data.carbon_dioxide, networks.recurrent_forecaster),
)
# fmt: on
