"""Random trees in every mode, against onnxruntime: as imported, on a grid, and exact."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from hecompile.analysis.depth import depth
from hecompile.errors import ModelError
from hecompile.frontend import import_model
from hecompile.frontend.trees.conditions import MODES
from hecompile.frontend.trees.grid import Grid
from hecompile.frontend.trees.rewrite import Trees, with_products
from hecompile.ir.graph import Function
from hecompile.ir.interpreter import evaluate
from hecompile.passes.fuse_linear import fuse_linear
from tests.support.trees import (
    FEATURES,
    computed,
    forest,
    model_of,
    regressor,
    rows_of,
    shares,
    signed,
)

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


def assert_matches(model, rows, atol=1e-5, every_form=False):
    """As imported and packed. `every_form` adds grids and the other layouts."""
    imported = import_model(model)
    expected = imported.reference({"x": rows})
    trees = Trees.of(imported)
    candidates = [imported, packed := trees.packed()]
    if every_form:
        forms = (Grid(256, 1), True), (Grid(16, 2), False), (Grid(32, 3), True), (None, False)
        candidates += [trees.packed(32), *(trees.unpacked(*form) for form in forms)]
    for candidate in candidates:
        for name, values in computed(candidate, rows).items():
            if values.dtype.kind == "f":
                np.testing.assert_allclose(values, expected[name], atol=atol, rtol=1e-4)
            else:
                np.testing.assert_array_equal(values, expected[name])
    return packed


@pytest.mark.parametrize("modes", [*([mode] for mode in MODES[:6]), MODES[:6]], ids=str)
def test_every_mode_with_ties_and_missing_values(modes):
    packed = assert_matches(
        model_of(regressor(shape={"modes": modes, "levels": 5})), rows_of(), every_form=True
    )
    assert packed.interface.inputs[0].missing
    assert not any(isinstance(node, Function) for node in packed.graph.nodes.values())


def test_nan_is_refused_where_no_split_has_a_branch_for_it():
    packed = assert_matches(model_of(regressor(shape={"missing": False})), rows_of(False))
    assert not packed.interface.inputs[0].missing


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", [1, 3])
def test_aggregates(aggregate, targets):
    node = regressor(targets=targets, aggregate_function=aggregate, base_values=[0.7] * targets)
    assert_matches(model_of(node), rows_of(), every_form=targets > 1)


@pytest.mark.parametrize("kind", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 3])
def test_a_regressors_transforms(kind, targets):
    # onnxruntime's probit is a rough approximation.
    node = regressor(targets=targets, weight=shares, post_transform=kind)
    assert_matches(model_of(node), rows_of(), atol=5e-3 if kind == "PROBIT" else 1e-5)


def test_softmax_zero_leaves_out_scores_of_zero():
    def sparse(rng, count):
        return shares(rng, count) * (rng.random(count) < 0.4) + (np.arange(count) % 3 == 0)

    model = model_of(regressor(targets=3, weight=sparse, post_transform="SOFTMAX_ZERO"))
    assert (computed(assert_matches(model, rows_of()), rows_of())["y"] == 0).any()


@pytest.mark.parametrize("kind", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("weight", [shares, signed])
@pytest.mark.parametrize(
    ("classes", "voted", "bases"),
    [(2, voted, bases) for voted in ([0], [1], [0, 1]) for bases in range(3)]
    + [(3, [0, 1, 2], 0), (3, [0, 1, 2], 3)],
    ids=str,
)
def test_classifiers(kind, weight, classes, voted, bases):
    base = {"base_values": [0.02, 0.05, -0.03][:bases]} if bases else {}
    node = helper.make_node(
        "TreeEnsembleClassifier",
        ["x"],
        ["label", "y"],
        classlabels_int64s=[5, 7, 9][:classes],
        post_transform=kind,
        **forest("class", voted, weight, levels=2),
        **base,
    )
    assert_matches(model_of(node, outputs=("label", "y")), rows_of()[:60])


@pytest.mark.parametrize("trees", [2, 10, 30])
def test_noise_does_not_break_a_tie_of_whole_votes(trees):
    def votes(rng, count):
        return rng.integers(2, size=count) / trees

    attributes = forest("class", [0], votes, trees=trees, levels=2)
    node = helper.make_node(
        "TreeEnsembleClassifier",
        ["x"],
        ["label", "y"],
        classlabels_strings=["a", "b"],
        **attributes,
    )
    imported, rows = import_model(model_of(node, outputs=("label", "y"))), {"x": rows_of()}
    expected = imported.reference(rows)
    assert np.isclose(expected["y"], 0.5).any()
    for noise in (-1e-3, 1e-3):
        scores = evaluate(imported.graph, imported.interface.encode(rows))
        found = imported.interface.finish({name: s + noise for name, s in scores.items()})
        np.testing.assert_array_equal(
            found["label"], np.where(expected["y"][:, 1] > 0.501, "b", "a")
        )


@pytest.mark.parametrize("aggregate", [0, 1])
def test_tree_ensemble_with_set_membership(aggregate):
    def tensor(values, dtype=np.float32):
        return numpy_helper.from_array(np.array(values, dtype))

    node = helper.make_node(
        "TreeEnsemble",
        ["x"],
        ["y"],
        domain="ai.onnx.ml",
        n_targets=2,
        aggregate_function=aggregate,
        tree_roots=[0, 3],
        nodes_modes=tensor([6, 0, 6, 1], np.uint8),
        nodes_featureids=[0, 1, 2, 3],
        nodes_splits=tensor([0, 0.5, 0, -1]),
        membership_values=tensor([1, 2, -3, np.nan, 0, 3, np.nan]),
        nodes_truenodeids=[1, 0, 2, 4],
        nodes_trueleafs=[0, 1, 1, 1],
        nodes_falsenodeids=[2, 1, 3, 5],
        nodes_falseleafs=[0, 1, 1, 1],
        leaf_targetids=[0, 1, 0, 1, 0, 1],
        leaf_weights=tensor([1, 2, 4, 8, 16, 32]),
    )
    # onnxruntime truncates a feature before it looks for it among whole numbers.
    assert_matches(model_of(node, version=5), np.floor(rows_of(missing=False)), every_form=True)


def test_scaling_and_imputing_move_into_the_thresholds():
    ml = {"domain": "ai.onnx.ml"}
    filled = helper.make_node(
        "Imputer", ["x"], ["f"], imputed_value_floats=[0.3] * 4, replaced_value_float=np.nan, **ml
    )
    scaled = helper.make_node(
        "Scaler", ["f"], ["s"], offset=[0.5, -1.0, 0.0, 0.1], scale=[2.0, -0.5, 1.0, 1.3], **ml
    )
    packed = assert_matches(model_of(filled, scaled, regressor("s")), rows_of(), every_form=True)
    assert {type(step).__name__ for step in packed.interface.head} == {"RankDigits"}


def test_trees_on_mixed_features_keep_their_comparisons():
    weight = numpy_helper.from_array(np.random.default_rng(0).normal(size=(4, 4)).astype("f"))
    constant = helper.make_node("Constant", [], ["w"], value=weight)
    mixed = helper.make_node("MatMul", ["x", "w"], ["m"])
    kept = assert_matches_once(model_of(constant, mixed, regressor("m")))
    assert any(isinstance(node, Function) for node in kept.graph.nodes.values())


def assert_matches_once(model):
    assert Trees.of(import_model(model)) is None
    imported = with_products(import_model(model))
    rows = np.random.default_rng(2).normal(size=(200, FEATURES)).astype(np.float32)
    expected = imported.reference({"x": rows})["y"]
    np.testing.assert_allclose(computed(imported, rows)["y"], expected, atol=1e-5)
    return imported


def test_the_depth_is_the_logarithm_of_the_features_on_a_path():
    imported = import_model(model_of(regressor(shape={"levels": 7, "modes": ["LEQ"]})))
    for of_bits in (True, False):
        graph = Trees.of(imported).unpacked(Grid(256, 1), of_bits).graph
        assert depth(fuse_linear(graph)) <= 3 + np.log2(FEATURES)


def test_the_grid_does_not_depend_on_where_a_threshold_lies():
    def head(shift):
        node = regressor(shape={"levels": 6})
        (values,) = (a for a in node.attribute if a.name == "nodes_values")
        values.floats[:] = [value + shift for value in values.floats]
        (step,) = Trees.of(import_model(model_of(node))).unpacked(Grid(16, 2), False).interface.head
        return [step.start.tolist(), step.step.tolist(), step.columns.tolist(), step.base]

    assert head(0.01) == head(0.37)


def test_a_loop_of_branches_is_refused():
    for side in ("true", "false"):
        node = regressor(shape={"levels": 2, "modes": ["LEQ"]})
        (children,) = (a for a in node.attribute if a.name == f"nodes_{side}nodeids")
        children.ints[2 if side == "false" else 1] = 0
        with pytest.raises(ModelError, match="loop"):
            import_model(model_of(node))
