"""Support vector machines."""

from itertools import combinations

import numpy as np

from hecompile.common.arrays import Floats
from hecompile.frontend.builder.algebra import dense, on_client, reduce, squared_distances
from hecompile.frontend.builder.limits import Unsupported
from hecompile.frontend.builder.pointwise import add, apply, multiply, subtract
from hecompile.frontend.builder.tensor import Tensor, Value, concatenate, encrypted
from hecompile.frontend.operators.ml import (
    as_scores,
    best_label,
    class_labels,
    features,
    post_transform,
)
from hecompile.frontend.operators.registry import ML, Call, numbers, operator

_SVM = "A dense layer; a function between two for a kernel that is not linear"


def _decisions(call: Call, coefficients: Floats) -> Value:
    """`coefficients[outputs, support vectors]` times the kernel, plus rho."""
    x, rho, kernel = features(call), numbers(call.get("rho")), call.get("kernel_type")
    vectors = numbers(call.get("support_vectors")).reshape(-1, x.shape[-1])
    if kernel == "LINEAR":
        return dense(x, coefficients @ vectors, rho)
    gamma, offset, degree = call.get("kernel_params")
    if kernel == "RBF":
        similarity = apply("Exp", multiply(squared_distances(x, vectors), -gamma))
    else:
        inner = dense(x, gamma * vectors, offset)
        similarity = apply("Pow", inner, degree) if kernel == "POLY" else apply("Tanh", inner)
    return dense(similarity, coefficients, rho)


def _without_vectors(call: Call) -> Value:
    x = features(call)
    weight = numbers(call.get("coefficients")).reshape(-1, x.shape[-1])
    return dense(x, weight, call.get("rho")[0])


@operator("SVMRegressor", _SVM, ML)
def svm_regressor(call: Call) -> Value:
    if call.get("n_supports"):
        y = _decisions(call, numbers(call.get("coefficients"))[None])
    else:
        y = _without_vectors(call)
    return subtract(multiply(apply("Greater", y, 0.0), 2.0), 1.0) if call.get("one_class") else y


@operator("SVMClassifier", f"{_SVM}; the client counts the votes", ML)
def svm_classifier(call: Call) -> list[Value]:
    labels, kind = class_labels(call), call.get("post_transform")
    if not sum(call.get("vectors_per_class", [])):
        if len(labels) < 3:
            raise Unsupported("has two classes and no support vectors; use LinearClassifier")
        scores = as_scores(_without_vectors(call))
        return [best_label(scores, labels), post_transform(kind, scores)]

    classes = len(labels)
    pairs = list(combinations(range(classes), 2))
    owner = np.repeat(np.arange(classes), call.get("vectors_per_class"))
    table = numbers(call.get("coefficients")).reshape(classes - 1, -1)
    rows = [table[j - 1] * (owner == i) + table[i] * (owner == j) for i, j in pairs]
    duels = as_scores(_decisions(call, np.array(rows)))
    wins = apply("Greater", duels, 0.0)
    outcomes = encrypted(concatenate([wins, subtract(1.0, wins)], 1))
    # Row c lists the outcomes that are votes for class c.
    ballots = np.argsort(np.transpose(pairs).ravel(), kind="stable").reshape(classes, -1)
    label = best_label(reduce("Sum", outcomes[:, ballots]), labels)

    if slopes := call.get("prob_a"):
        logits = add(multiply(duels, -numbers(slopes)), -numbers(call.get("prob_b")))
        chances: Tensor = encrypted(apply("Sigmoid", logits))
        return [label, post_transform(kind, on_client("Coupling", chances, np.float32))]
    if classes > 2:
        return [label, post_transform(kind, duels)]
    if kind != "NONE":
        raise Unsupported("has two classes and a post_transform; export it with probabilities")
    return [label, concatenate([multiply(duels, -1.0), duels], 1)]
