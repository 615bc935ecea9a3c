"""Ensembles of production size: their layout, their sizes, and their answers under encryption."""

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from onnxmltools import convert_lightgbm
from onnxmltools.convert.common.data_types import FloatTensorType
from scipy import sparse
from skl2onnx import to_onnx
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

import hecompile
from hecompile.frontend import import_model
from hecompile.frontend.trees.placement import BLOCK, place_by_demand, place_evenly
from hecompile.frontend.trees.rewrite import Trees
from hecompile.ir.rewrite import elements
from tests.support.trees import computed


def table(rows, features, classes=2):
    x, y = make_classification(
        rows, features, n_informative=8, n_classes=classes, flip_y=0.1, random_state=0
    )
    return np.sinh(2 * x).astype(np.float32), y


@pytest.mark.parametrize("place", [place_evenly, place_by_demand])
def test_each_rule_finds_its_comparisons_close_ahead_in_slots_of_their_features(place):
    rng = np.random.default_rng(0)
    features = np.r_[np.arange(20), rng.geometric(0.2, 2980).clip(max=19)]
    columns = (np.arange(9000)[:, None] // 3 + rng.integers(30, size=(9000, 5))) % 3000
    entries = rng.choice([-1.0, 1.0], columns.size), (np.arange(columns.size) // 5, columns.ravel())
    reads = sparse.csr_array(entries)
    placed = place(reads, features)

    rules, slots = placed.reads.nonzero()
    ahead = slots - placed.rules[rules]
    assert ahead.min() >= 0 and ahead.max() < 512
    assert (slots // BLOCK == placed.rules[rules] // BLOCK).all() and placed.size > BLOCK
    assert len(np.unique(placed.rules)) == 9000
    pattern = placed.sent[placed.taken]
    np.testing.assert_array_equal(pattern[slots % placed.width], features[placed.thresholds[slots]])
    bits = rng.integers(2, size=3000)
    np.testing.assert_array_equal(placed.reads @ bits[placed.thresholds], reads @ bits)


def test_a_deep_forest_is_exact_and_ten_times_the_trees_cost_at_most_ten_times_as_much():
    rows, targets = table(2500, 12, classes=3)
    sizes = []
    for count in (4, 40):
        forest = RandomForestClassifier(count, random_state=0).fit(rows[:2400], targets[:2400])
        packed = Trees.of(import_model(to_onnx(forest, rows[:1]))).packed()
        found = computed(packed, rows[2400:])
        np.testing.assert_allclose(
            found["output_probability"], forest.predict_proba(rows[2400:]), atol=1e-5
        )
        np.testing.assert_array_equal(found["output_label"], forest.predict(rows[2400:]))
        sizes.append(elements(packed.graph))
    assert sizes[1] <= 10 * sizes[0]


@pytest.mark.slow
def test_three_hundred_boosted_trees_make_a_small_proven_program(tmp_path):
    rows, targets = table(6000, 20)
    booster = LGBMClassifier(n_estimators=300, n_jobs=1, verbose=-1).fit(
        rows[:5000], targets[:5000]
    )
    model = convert_lightgbm(booster, initial_types=[("x", FloatTensorType([None, 20]))])
    program = hecompile.compile(model, rows[:5000], memory_bytes=10**9)
    program.save(tmp_path)
    assert (tmp_path / "server.hec").stat().st_size < 20e6
    assert program.report.evaluation_key_bytes < 100e6
    assert program.report.is_proven
    scores = program.predict(rows[-1:])["probabilities"]
    np.testing.assert_allclose(scores, booster.predict_proba(rows[-1:]), atol=0.02)
