"""The three tree operators. Where ONNX is vague, they do what onnxruntime does."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Floats
from hecompile.frontend.builder.algebra import reduce
from hecompile.frontend.builder.limits import Unsupported
from hecompile.frontend.builder.pointwise import add, apply, multiply, subtract
from hecompile.frontend.builder.tensor import Tensor, Value, concatenate, encrypted
from hecompile.frontend.operators.ml import (
    as_scores,
    best_label,
    class_labels,
    label_at,
    post_transform,
)
from hecompile.frontend.operators.registry import ML, Call, operator
from hecompile.frontend.trees.ensemble import Ensemble, floats, read_by_ids, read_by_positions
from hecompile.frontend.trees.scores import sum_of_leaves

_BECOMES = "Comparisons with the digits that the client sends, rules, and a weighted sum"
_COMBINE: dict[str, np.ufunc] = {
    "AVERAGE": np.add,
    "SUM": np.add,
    "MIN": np.minimum,
    "MAX": np.maximum,
}
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_SILENCED = -1e3
_WHOLE_SHARE = 0.95


@operator("TreeEnsemble", _BECOMES, ML)
def tree_ensemble(call: Call) -> Value:
    ensemble, kind = read_by_positions(call), _TRANSFORMS[call.get("post_transform")]
    scores = _aggregated(call, ensemble, list(_COMBINE)[call.get("aggregate_function")], 0.0)
    return _regressed(kind, scores.astype(call.tensor().dtype), ensemble)


@operator("TreeEnsembleRegressor", _BECOMES, ML)
def tree_ensemble_regressor(call: Call) -> Value:
    aggregate, base = call.get("aggregate_function"), floats(call, "base_values")
    ensemble = read_by_ids(call, "target", call.get("n_targets"), _COMBINE[aggregate])
    scores = _aggregated(call, ensemble, aggregate, base if len(base) else 0.0)
    return _regressed(call.get("post_transform"), scores, ensemble)


@operator("TreeEnsembleClassifier", f"{_BECOMES}; the client picks the label", ML)
def tree_ensemble_classifier(call: Call) -> list[Value]:
    labels, kind, base = class_labels(call), call.get("post_transform"), floats(call, "base_values")
    ensemble = read_by_ids(call, "class", len(labels), np.add)
    voted = ~np.isnan(ensemble.leaves).all(axis=0)
    leaves, base = np.nan_to_num(ensemble.leaves), np.pad(base, (0, len(labels) - len(base)))
    if len(labels) != 2:
        scores = _class_scores(call, ensemble, leaves, base)
        label = best_label(scores, labels) if base.any() else _winner(scores, leaves, labels)
        return [label, _transformed(kind, scores, leaves)]

    are_shares = voted.sum() == 1 and leaves.min() >= 0
    has_two_bases = len(floats(call, "base_values")) == 2
    if not voted[1] and not has_two_bases:
        score = _class_scores(call, ensemble, leaves[:, :1], base[:1])
        label = _side(score[:, 0], are_shares, leaves, labels)
        return [label, _both_classes(kind, score, are_shares)]
    if voted[1] and has_two_bases:
        leaves, base = leaves[:, :1] * [-1, 1], base[1] * np.array([-1, 1])
    scores = _class_scores(call, ensemble, leaves, base * voted)
    names = labels if voted.sum() == 1 or labels.dtype.kind == "O" else np.arange(2)
    label = _side(scores[:, int(voted[1])], are_shares, leaves, names)
    return [label, _transformed(kind, scores, leaves)]


def _both_classes(kind: str, score: Tensor, is_share: bool) -> Value:
    if kind == "PROBIT":
        raise Unsupported("has one score for two classes, for which PROBIT is not defined")
    if kind == "LOGISTIC":
        score, is_share = encrypted(post_transform(kind, score)), True
    return concatenate([subtract(float(is_share), score), score], 1)


def _side(score: Tensor, is_share: bool, leaves: Floats, labels: NDArray[Any]) -> Tensor:
    threshold = 0.5 if is_share else 0.0
    if is_share and (vote := _vote(leaves)):
        # A tie goes to the first class. In onnxruntime it depends on the number of threads.
        threshold += vote / 4
    return label_at(apply("Greater", score, threshold), labels)


def _winner(scores: Tensor, leaves: Floats, labels: NDArray[Any]) -> Tensor:
    if vote := _vote(leaves):
        # Whole votes often tie. The client counts them in halves, so that noise breaks no tie.
        scores = encrypted(apply("Round", multiply(scores, 2 / vote)))
    return best_label(scores, labels)


def _class_scores(call: Call, ensemble: Ensemble, leaves: Floats, base: Floats) -> Tensor:
    return as_scores(sum_of_leaves(call, ensemble, leaves, base))


def _vote(leaves: Floats) -> float | None:
    """What one tree's vote is worth, if nearly every leaf gives all or nothing."""
    vote = float(leaves.max())
    is_whole = np.count_nonzero(leaves == vote) >= _WHOLE_SHARE * np.count_nonzero(leaves)
    return vote if is_whole and vote > 1e-5 and leaves.min() >= 0 else None


def _regressed(kind: str, scores: Tensor, ensemble: Ensemble) -> Value:
    if scores.shape[-1] == 1 and kind != "PROBIT":
        return scores
    return _transformed(kind, scores, np.nan_to_num(ensemble.leaves))


def _transformed(kind: str, scores: Tensor, leaves: Floats) -> Value:
    if kind == "SOFTMAX_ZERO" and leaves.any() and not leaves.all():
        # Noise hides whether a score is exactly zero, but a smaller one than any leaf has to be.
        sizes = np.abs(leaves[leaves != 0])
        tiny = float(2 ** np.floor(np.log2(min(sizes.min() / 2, sizes.max() / 64))))
        scores = as_scores(scores)
        is_zero = apply("Greater", subtract(tiny, apply("Abs", scores)), 0.0)
        return post_transform(kind, add(scores, multiply(is_zero, _SILENCED)))
    return post_transform(kind, scores)


def _aggregated(call: Call, ensemble: Ensemble, aggregate: str, base: Floats | float) -> Tensor:
    leaves = ensemble.leaves
    if _COMBINE[aggregate] is np.add:
        count = len(ensemble.roots) if aggregate == "AVERAGE" else 1
        return sum_of_leaves(call, ensemble, np.nan_to_num(leaves) / count, base)
    losing = np.nanmax(leaves) if aggregate == "MIN" else np.nanmin(leaves)
    each = sum_of_leaves(
        call, ensemble, np.nan_to_num(leaves, nan=float(losing)) + base, 0.0, by_tree=True
    )
    by_target = each.reshape([-1, len(ensemble.roots), leaves.shape[1]]).transpose([0, 2, 1])
    return reduce(aggregate.title(), by_target)
