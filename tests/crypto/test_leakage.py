"""Answers that the server's owner sees give the key away, unless they are rounded and few."""

import numpy as np
import pytest

from benchmarks.leakage import is_found, leak, least_squares, posterior_mean, uncertainty
from hecompile.crypto.ckks.leakage import values_per_key

pytestmark = pytest.mark.usefixtures("seeded")
DEGREE = 128


def test_two_unrounded_responses_give_the_key_away():
    assert is_found(leak(DEGREE, DEGREE, 0, np.random.default_rng(0)), least_squares)


@pytest.mark.parametrize("ratio", [4, 20, 100])
def test_the_rounded_answers_that_a_key_is_allowed_do_not(ratio):
    allowed = values_per_key(DEGREE, ratio)
    known = leak(DEGREE, 40 * allowed, ratio, np.random.default_rng(0))
    assert not is_found(known[:allowed], least_squares)
    assert not is_found(known[:allowed], posterior_mean) and uncertainty(known[:allowed]) > 0.7
    # The attack is not at fault: it succeeds against a key that is used far longer.
    assert is_found(known, posterior_mean)
