from pathlib import Path

import numpy as np
import pytest
from sklearn import datasets

from hecompile.compiler.input_ranges import accepted_range
from hecompile.compiler.made_up import made_up_rows
from hecompile.runtime.interface.head import Copy
from hecompile.runtime.interface.steps import Interface, ModelInput

MNIST = Path(__file__).parents[2] / "examples/cryptonets"


def plain_input(shape, dtype="float32", tokens=None):
    spec = ModelInput("x", shape, dtype, tokens)
    return Interface((spec,), (Copy("x", "x"),), (), ()), spec


def accepts(calibration, rows):
    accepted = accepted_range(*plain_input(calibration.shape[1:]), None, {"x": calibration})
    flat = rows.reshape(len(rows), -1)
    return ((flat >= accepted[0]) & (flat <= accepted[1])).all(axis=1)


def test_any_pixel_may_light_up_but_unscaled_images_are_refused():
    images = np.load(MNIST / "mnist_train.npz")["x"][:200]

    assert accepts(images / 255, np.ones((1, 784))).all()
    assert not accepts(images / 255, np.concatenate([images, images / 100])).any()


@pytest.mark.parametrize("name", ["breast_cancer", "digits", "wine", "iris", "diabetes"])
@pytest.mark.parametrize("seed", range(5))
def test_unseen_rows_of_real_tables_pass(name, seed):
    rows = np.random.default_rng(seed).permutation(getattr(datasets, f"load_{name}")().data)

    assert accepts(rows[: len(rows) // 2], rows).all()


def test_each_feature_has_a_scale_of_its_own():
    rows = np.random.default_rng(0).normal([5e4, 40, 0.1], [2e4, 10, 0.01], (500, 3))

    assert accepts(rows, np.array([[1.5e5, 90, 0.15], [40, 5e4, 0.1]])).tolist() == [True, False]


@pytest.mark.parametrize("bounds", [(0, 1), (-1, 1), (10, 20)])
def test_made_up_rows_are_varied_and_in_range(bounds):
    interface, spec = plain_input((1, 12, 12))
    accepted = accepted_range(interface, spec, bounds, None)

    rows = made_up_rows(interface, spec, accepted, 400, np.random.default_rng(0)).reshape(400, -1)

    assert (rows.min(), rows.max()) == bounds
    at_rest = np.mean(rows == np.clip(0, *bounds), axis=1)
    assert at_rest.min() < 0.05 and at_rest.max() > 0.8
    assert np.ptp(rows, axis=1).min() < np.ptp(bounds) / 4


def test_made_up_tokens_cover_the_vocabulary():
    interface, spec = plain_input((4,), "int64", tokens=(0, 9))
    accepted = accepted_range(interface, spec, None, None)

    rows = made_up_rows(interface, spec, accepted, 100, np.random.default_rng(0))

    assert np.unique(rows).tolist() == list(range(10))


@pytest.mark.parametrize("seed", range(8))
def test_a_range_does_not_follow_the_largest_record_or_the_number_of_rows(seed):
    balances, ranges = np.random.default_rng(seed).lognormal(8, 1.2, (1200, 1)), set()
    for change in range(40):
        rows = balances[change:].copy()
        rows[rows.argmax()] = balances.max() * (1 + change / 1000)
        accepted = accepted_range(*plain_input((1,)), None, {"x": rows})
        ranges.add((accepted[0][0], accepted[1][0]))

    assert len(ranges) <= 3
