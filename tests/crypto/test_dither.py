import numpy as np
import pytest

from hecompile.crypto.ckks.encoding import to_coefficients, to_slots

SLOTS = 4096


@pytest.mark.parametrize("weights", [[1.0], [0.3], [1.0, -0.7], [1.0, 0.01, 0.01]])
@pytest.mark.parametrize("scale", [2.0**11, 2.0**12, 2.0**14])
def test_a_sparse_diagonals_rounding_error_does_not_gather_in_its_weights(weights, scale):
    values = np.zeros((1, SLOTS))
    values[0, [5, 700, 3001][: len(weights)]] = weights
    white = np.sqrt(2 * SLOTS / 12) / scale

    plain, dithered = (
        to_slots(to_coefficients(values, scale, dithers=dithers) / scale) - values
        for dithers in (False, True)
    )

    assert np.abs(dithered).max() < 7 * white
    assert np.abs(dithered).max() < np.abs(plain).max() or len(weights) > 1
    assert np.abs(dithered.imag).max() < 1e-9


def test_a_dense_diagonal_is_rounded_plainly():
    values = np.random.default_rng(0).normal(size=(3, SLOTS))

    dithered = to_coefficients(values, 2.0**12, dithers=True)

    np.testing.assert_array_equal(dithered, to_coefficients(values, 2.0**12))
