"""The samplers have SEAL's distributions, and never repeat themselves."""

import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from hecompile.crypto.rlwe import sampling
from tests.support import seal

COUNT = 1 << 19
RARE = 1e-7  # SEAL's side cannot be seeded, so a test may fail this often by chance


def histogram(values, largest):
    """The tails are gathered in the outermost bins."""
    bins = np.clip(values, -largest, largest).astype(int) + largest
    return np.bincount(bins, minlength=2 * largest + 1)


@pytest.mark.parametrize(("name", "largest"), [("errors", 12), ("ternary", 1)])
def test_the_distribution_is_seals(seeded, name, largest):
    ours, theirs = (getattr(module, name)(COUNT) for module in (sampling, seal))
    assert stats.chi2_contingency([histogram(ours, largest), histogram(theirs, largest)])[1] > RARE
    # The test can tell: with one value in fifty zeroed, it fails.
    ours[::50] = 0
    assert stats.chi2_contingency([histogram(ours, largest), histogram(theirs, largest)])[1] < RARE


def test_errors_are_binomial_and_independent(seeded):
    errors = sampling.errors(COUNT)
    odds = np.diff([0, *stats.binom.cdf(np.arange(-12, 12) + 21, 42, 0.5), 1])
    assert stats.chisquare(histogram(errors, 12), COUNT * odds).pvalue > 0.001
    pairs = stats.contingency.crosstab(*np.clip([errors[::2], errors[1::2]], -6, 6)).count
    assert stats.chi2_contingency(pairs)[1] > 0.001


def test_an_error_counts_42_bits_of_the_stream_of_its_own(seeded):
    count, key = 20_000, random.Random(0).randbytes(32)
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(6 * count))
    words = (int.from_bytes(stream[6 * i : 6 * i + 6], "little") for i in range(count))
    assert sampling.errors(count).tolist() == [(w % 2**42).bit_count() - 21 for w in words]


@pytest.mark.parametrize("bound", [2, 3, 171, 256, 3 << 14, 3 << 30, 3 << 61, 1 << 63])
def test_uniform_values_have_no_bias(seeded, bound):
    """Without rejection, most of these bounds would favour their lower values heavily."""
    values, bins = sampling.uniform(bound, COUNT), min(bound, 3 if bound % 3 == 0 else 16)
    assert len(values) == COUNT and values.min() >= 0 and int(values.max()) < bound
    assert stats.chisquare(np.bincount(values // (bound // bins))).pvalue > 0.001


def test_a_sparse_secret_has_its_weight_anywhere_with_either_sign(seeded):
    drawn = np.array([sampling.sparse_ternary(64, 32) for _ in range(500)])
    assert (np.abs(drawn).sum(axis=1) == 32).all()
    assert stats.chisquare([(drawn == sign).sum(axis=0) for sign in (-1, 1)], axis=None)[1] > 0.001


def draw(_):
    """Pieces long enough never to coincide by chance."""
    drawn = (sampling.errors(512), sampling.ternary(512), sampling.uniform(2**40, 512))
    return [sampling.seed(), *(piece.tobytes() for a in drawn for piece in a.reshape(4, -1))]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_nothing_repeats_across_calls_threads_or_forks():
    drawn = [draw(0), draw(0)]
    with multiprocessing.get_context("fork").Pool(3, maxtasksperchild=1) as children:
        drawn += children.map(draw, range(6), chunksize=1)
        children.close()  # Terminating them would meet any signal handler that they inherited.
        children.join()
    with ThreadPoolExecutor(4) as threads:
        drawn += threads.map(draw, range(100))
    pieces = [piece for each in drawn for piece in each]
    assert len(set(pieces)) == len(pieces) == 108 * 13
