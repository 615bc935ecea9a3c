"""The three tree operators. Where ONNX is vague, they do what onnxruntime does."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hecompile.common.arrays import Floats
from hecompile.frontend.builder.algebra import reduce
from hecompile.frontend.builder.limits import Unsupported, check_size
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
from hecompile.frontend.trees.conditions import ALWAYS, Conditions
from hecompile.frontend.trees.ensemble import (
    Ensemble,
    Product,
    floats,
    read_by_ids,
    read_by_positions,
)
from hecompile.ir.factors import Dense, Factor, Gather
from hecompile.ir.graph import Function, Linear, Multiply

_BECOMES = "Products of the client's comparisons against a grid, and a dense layer"
_COMBINE: dict[str, np.ufunc] = {
    "AVERAGE": np.add,
    "SUM": np.add,
    "MIN": np.minimum,
    "MAX": np.maximum,
}
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_SILENCED = -1e3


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
        return [best_label(scores, labels), _transformed(kind, scores, leaves)]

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


def _class_scores(call: Call, ensemble: Ensemble, leaves: Floats, base: Floats) -> Tensor:
    scores = as_scores(_summed(call, ensemble, leaves, base))
    if base.any() or not (vote := _vote(leaves)):
        return scores
    # Whole votes often tie. The client counts them, so that noise does not break the tie.
    return encrypted(multiply(apply("Round", multiply(scores, 1 / vote)), vote))


def _vote(leaves: Floats) -> float | None:
    """What one tree's vote is worth, if every leaf gives all or nothing."""
    values = np.unique(leaves[leaves != 0])
    return float(values[0]) if len(values) == 1 and values[0] > 1e-5 else None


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
        return _summed(call, ensemble, np.nan_to_num(leaves) / count, base)
    losing = np.nanmax(leaves) if aggregate == "MIN" else np.nanmin(leaves)
    each = _summed(
        call, ensemble, np.nan_to_num(leaves, nan=float(losing)) + base, 0.0, by_tree=True
    )
    by_target = each.reshape([-1, len(ensemble.roots), leaves.shape[1]]).transpose([0, 2, 1])
    return reduce(aggregate.title(), by_target)


def _summed(
    call: Call, ensemble: Ensemble, leaves: Floats, base: Floats | float, by_tree: bool = False
) -> Tensor:
    """`[rows, targets]`, or `[rows, trees * targets]`."""
    groups, targets = len(ensemble.roots) if by_tree else 1, leaves.shape[1]
    sums: dict[Product, Floats] = defaultdict(lambda: np.zeros((groups, targets)))
    for tree, product, weights in ensemble.terms(leaves):
        sums[product][tree if by_tree else 0] += weights
        check_size((len(sums), groups, targets))
    bias = (sums.pop(frozenset()) + base).ravel()
    # Trees that never split still have to read something.
    kept = {p: w for p, w in sums.items() if w.any()} or {frozenset([(0, ALWAYS)]): 0 * bias}
    products = sorted((sorted(product) for product in kept), key=lambda p: (-len(p), p))
    weight = np.array([kept[frozenset(product)].ravel() for product in products]).T

    circuit, x = call.circuit, call.tensor()
    lane, origin = circuit.lane(np.atleast_2d(x.ids)), circuit.origin
    number = {pair: at for at, pair in enumerate(sorted({p for ps in products for p in ps}))}
    shape = (*lane.shape, len(number))
    features = circuit.select(lane.elements[0][:, [feature for feature, _ in number]], shape)
    conditions = Conditions(tuple(c for _, c in number) * lane.count, ensemble.has_missing_branch)
    bits = circuit.add(Function(features, conditions, "comparison", shape=shape, origin=origin))

    factors, shape = [], (*lane.shape, len(products))
    for place in range(len(products[0])):
        chosen = np.array([number[p[place]] if place < len(p) else -1 for p in products])
        selection = sparse.block_diag([Gather.select(chosen, len(number)).weight] * lane.count)
        ones = np.tile(chosen < 0, lane.count).astype(np.float64)
        gather = Gather(sparse.csr_array(selection))
        factors.append(circuit.add(Linear(bits, (gather,), ones, shape=shape, origin=origin)))
    while len(factors) > 1:
        left, right, *factors = factors
        factors.append(circuit.add(Multiply(left, right, True, shape=shape, origin=origin)))

    scoring: Factor = Dense(np.ascontiguousarray(weight), lane.count)
    shape, bias = (*lane.shape, len(weight)), np.tile(bias, lane.count)
    scores = circuit.add(Linear(factors[0], (scoring,), bias, shape=shape, origin=origin))
    return Tensor.of(circuit, circuit.ids(scores, lane, (len(weight),)), np.float32)
