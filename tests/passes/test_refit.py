import numpy as np
import pytest

from hecompile.ir.interpreter import apply
from hecompile.passes.fitting.refit import refit
from tests.support.graphs import convolution, dense

MAPS = {
    "dense": lambda rng: dense(rng, "x", 64, 5),
    "convolution": lambda rng: convolution(rng, "x", (4, 4, 4), 6),
    "grouped": lambda rng: convolution(rng, "x", (4, 4, 4), 6, groups=2),
}


@pytest.mark.parametrize(("count", "left"), [(2000, 0.05), (40, 0.9)])
@pytest.mark.parametrize("make", MAPS.values(), ids=MAPS)
def test_a_systematic_error_is_undone_on_new_rows(make, count, left):
    rng = np.random.default_rng(0)
    node, gains = make(rng), np.repeat([0.7, 1.2, 0.9, 1.4], 16)
    rows, others = rng.normal(size=(count, 64)), rng.normal(size=(100, 64))

    refitted = refit(node, rows, rows * gains)

    before, after = (
        np.std(apply(n, others * gains) - apply(node, others)) for n in (node, refitted)
    )
    assert after < left * before


@pytest.mark.parametrize("make", MAPS.values(), ids=MAPS)
@pytest.mark.parametrize("spread", [1, 0])
def test_without_an_error_nothing_changes(make, spread):
    rng = np.random.default_rng(0)
    node, rows = make(rng), spread * rng.normal(size=(30, 64))

    np.testing.assert_array_equal(refit(node, rows, rows).factors[0].weight, node.factors[0].weight)
