import numpy as np
import pytest

from hecompile.compiler.strata import draw, rarity


def drawn(outputs, wanted):
    return draw(rarity(outputs), wanted, wanted * 2 // 5)


@pytest.mark.parametrize("labels", [np.array([0, 1, 2]), np.array(["a", "b", "c"], object)])
def test_a_rare_class_is_drawn_more_often_and_weights_undo_that(labels):
    classes = np.random.default_rng(0).choice(3, 50_000, p=[0.6, 0.396, 0.004])

    chosen, weights = drawn({"label": labels[classes]}, 4000)

    is_rare = classes[chosen] == 2
    assert len(set(chosen)) == 4000
    assert is_rare.sum() == (classes == 2).sum()
    assert is_rare[:1600].mean() == pytest.approx(is_rare.mean(), rel=0.02)
    for part in (slice(1600), slice(1600, None)):
        share = np.average(is_rare[part], weights=weights[part])
        assert share == pytest.approx(np.mean(classes == 2), rel=0.05)


def test_both_tails_of_a_score_are_drawn_more_often():
    scores = np.random.default_rng(0).normal(size=(50_000, 1))

    chosen, weights = drawn({"y": scores}, 4000)

    for tail in (scores[chosen, 0] > 2.576, scores[chosen, 0] < -2.576):
        assert tail.mean() > 0.04
        assert np.average(tail, weights=weights) == pytest.approx(0.005, rel=0.15)


@pytest.mark.parametrize("count", [3, 7, 1000])
def test_few_rows_are_all_taken_at_equal_weight(count):
    chosen, weights = drawn({"y": np.random.default_rng(0).normal(size=(count, 3))}, count)

    assert sorted(chosen) == list(range(count))
    np.testing.assert_allclose(weights, 1)
