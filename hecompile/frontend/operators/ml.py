"""Linear models and preprocessing of ai.onnx.ml, and the ending that its classifiers share."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.frontend.builder.algebra import dense, look_up
from hecompile.frontend.builder.limits import Unsupported
from hecompile.frontend.builder.pointwise import apply, multiply, subtract
from hecompile.frontend.builder.provenance import Probabilities
from hecompile.frontend.builder.ranking import best_position
from hecompile.frontend.builder.softmax import softmax
from hecompile.frontend.builder.tensor import Tensor, Value, concatenate, encrypted
from hecompile.frontend.operators.registry import ML, Call, numbers, operator


@dataclass(frozen=True)
class ScoreMap:
    """ONNX's map from class to score, for each row. Only an output of the model can be one."""

    scores: Tensor
    classes: tuple[str, ...]


def features(call: Call) -> Tensor:
    """The first input as `[rows, features]`."""
    x = call.tensor().astype(np.float32)
    return x[None] if x.ndim == 1 else x


def as_scores(x: Value) -> Tensor:
    """Class scores, which the client decrypts, and may go on to combine."""
    return replace(encrypted(x), clear=encrypted(x).revealed(), scores=True)


def post_transform(kind: str, scores: Value) -> Value:
    """SOFTMAX_ZERO skips scores that are exactly zero, which no encrypted score is."""
    if kind == "NONE":
        return scores
    if kind == "PROBIT":
        return apply("Probit", scores)
    x = encrypted(scores)
    result = softmax(x) if kind.startswith("SOFTMAX") else apply({"LOGISTIC": "Sigmoid"}[kind], x)
    return replace(encrypted(result), provenance=Probabilities(x))


def class_labels(call: Call) -> NDArray[Any]:
    if texts := call.get("classlabels_strings"):
        return np.array(texts, object)
    return np.array(call.get("classlabels_ints") or call.get("classlabels_int64s"), np.int64)


def label_at(position: Value, labels: NDArray[Any]) -> Tensor:
    return look_up(encrypted(position), np.arange(len(labels)), labels, labels[0])


def best_label(scores: Value, labels: NDArray[Any]) -> Tensor:
    return label_at(best_position(encrypted(scores)), labels)


def _affine(call: Call, outputs: int) -> Value:
    weight = numbers(call.get("coefficients")).reshape(outputs, -1)
    return dense(features(call), weight, numbers(call.get("intercepts", 0.0)))


@operator("LinearRegressor", "A dense layer", ML)
def linear_regressor(call: Call) -> Value:
    kind, targets = call.get("post_transform"), call.get("targets")
    # onnxruntime leaves a lone score as it is, unless the transform is PROBIT.
    return post_transform(
        kind if targets > 1 or kind == "PROBIT" else "NONE", _affine(call, targets)
    )


@operator("LinearClassifier", "A dense layer; the client picks the label", ML)
def linear_classifier(call: Call) -> list[Value]:
    labels, kind = class_labels(call), call.get("post_transform")
    scores = as_scores(_affine(call, len(call.get("coefficients")) // call.tensor().shape[-1]))
    if scores.shape[-1] > 1:
        return [best_label(scores, labels), post_transform(kind, scores)]
    if len(labels) != 2 or kind == "PROBIT":
        raise Unsupported("has one score, which needs two classes and no PROBIT")
    label = label_at(apply("Greater", scores[:, 0], 0.0), labels)
    second = post_transform(kind, scores) if kind == "LOGISTIC" else scores
    return [label, concatenate([subtract(1.0, second), second], 1)]


@operator("Scaler", "A scale and a bias", ML)
def scaler(call: Call) -> Value:
    offset, scale = numbers(call.get("offset", 0.0)), numbers(call.get("scale", 1.0))
    return multiply(subtract(call.inputs[0], offset), scale).astype(np.float32)


@operator("FeatureVectorizer", "Data movement", ML)
def feature_vectorizer(call: Call) -> Value:
    columns: list[Value] = []
    for x, width in zip(call.inputs, call.get("inputdimensions"), strict=True):
        flat = x.reshape([x.shape[0] if x.ndim > 1 else 1, -1])[:, :width]
        columns += [flat, np.zeros((flat.shape[0], width - flat.shape[1]))]
    return concatenate([x for x in columns if x.size], 1).astype(np.float32)


@operator("ZipMap", "An array of scores, with a column for each class", ML)
def zip_map(call: Call) -> list[ScoreMap]:
    return [ScoreMap(features(call), tuple(map(str, class_labels(call))))]
