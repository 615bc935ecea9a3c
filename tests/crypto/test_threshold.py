"""Threshold keys, against Python's integers."""

from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from hecompile.crypto.ckks.encoding import decode, encode
from hecompile.crypto.ring.context import Context
from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.ring.ring import Ring
from hecompile.crypto.rlwe import sampling
from hecompile.crypto.rlwe.encryption import encrypt
from hecompile.crypto.rlwe.switching import ROTATE, SQUARE, Key, SizedKey
from hecompile.crypto.rlwe.threshold import flooding, relinearization, share_wire, uniform
from hecompile.crypto.rlwe.threshold.committee import Committee
from hecompile.crypto.rlwe.threshold.decryption import (
    combine,
    constant_terms,
    constant_terms_share,
    decryption_share,
)
from hecompile.crypto.rlwe.threshold.flooding import Flooding
from hecompile.crypto.rlwe.threshold.ledger import RefusalError
from hecompile.crypto.rlwe.threshold.refresh import refresh_share
from hecompile.crypto.rlwe.threshold.sharing import KeyShare, total
from hecompile.errors import FileError, OptionError

pytestmark = pytest.mark.usefixtures("seeded")

DEGREE, SCALE = 4096, 2**56
FLOODING = Flooding(2 * flooding.encryption_noise(DEGREE, 5), 20 * DEGREE)
VALUES = np.random.default_rng(0).integers(-(2**24), 2**24, (1, DEGREE))


@pytest.fixture
def committee():
    return Committee(Context(Ring.of_bits(DEGREE, [44, 44]), threads=1), 5, 3)


@pytest.fixture
def deep():
    return Committee(Context(Ring.of_bits(8192, [42, 42, 40, 40], [48]), threads=1), 3, 2)


def encrypted(committee, values=VALUES):
    return encrypt(committee.public_key(), values * float(SCALE))


def plaintext(committee, ciphertext):
    """With its own noise alone, which no member could compute."""
    secret = total(own.polynomial for own in committee.secrets).modulo(ciphertext.primes)
    return ciphertext.parts[0] + ciphertext.parts[1] * secret


def test_any_three_of_five_decrypt_exactly(committee):
    for quorum in combinations(range(5), 3):
        opened = committee.decrypt(encrypted(committee), FLOODING, quorum)
        assert np.array_equal(np.rint(opened.floats() / SCALE), VALUES)


def test_two_shares_decrypt_nothing(committee):
    x = encrypted(committee)
    bodies, masks = x.parts
    two_of_three = [decryption_share(k, masks, (0, 1, 2), FLOODING) for k in committee.shares[:2]]
    pooled = [KeyShare(k.member, 2, k.polynomial) for k in committee.shares[3:]]
    as_if_enough = [decryption_share(key, masks, (3, 4), FLOODING) for key in pooled]
    for shares in (two_of_three, as_if_enough):
        opened = combine(bodies, shares).floats()[0] / float(bodies.modulus)
        assert stats.kstest(opened + 0.5, "uniform").pvalue > 1e-3
        assert abs(np.corrcoef(opened, VALUES[0])[0, 1]) < 0.06


def test_the_noise_of_encryption_is_as_modelled(committee):
    noise = plaintext(committee, encrypted(committee, np.zeros((4, DEGREE)))).floats()
    assert noise.std() == pytest.approx(flooding.encryption_noise(DEGREE, 5), rel=0.05)


@pytest.mark.parametrize("noise", [2.0, 2.0**12, 2.0**20, 2.0**45])
def test_each_share_carries_forty_bits_of_flooding(committee, noise):
    wanted, masks, quorum = Flooding(noise, DEGREE), encrypted(committee).parts[1], (0, 2, 4)
    for key in committee.shares[::2]:
        share = decryption_share(key, masks, quorum, wanted)
        added = (share - masks * key.summand(quorum, masks.primes)).integers()[0]
        least = noise * 2**20 * np.sqrt(12 * DEGREE)
        assert 0.98 < added.astype(float).std() / least < 1.06
        assert np.abs(added).max() <= wanted.largest
        for shift in (0, 8, 16):  # No low bit is left bare.
            bytes_ = (added >> shift & 255).astype(int)
            assert stats.chisquare(np.bincount(bytes_, minlength=256)).pvalue > 1e-4


def test_the_flooding_hides_a_shift_as_well_as_the_gaussian():
    width, density = 1000, np.ones(1)
    for _ in range(flooding.TERMS):
        density = np.convolve(density, np.full(width, 1 / width))
    gaussian_deviation = np.sqrt(flooding.TERMS * (width**2 - 1) / 12) / flooding.WIDENING
    hellinger = np.sum(np.diff(np.sqrt(np.pad(density, 1))) ** 2) / 2
    assert 0.95 < hellinger * 8 * gaussian_deviation**2 <= 1


def test_a_huge_uniform_has_no_gaps(deep):
    drawn = uniform.bounded(deep.context, 3 << 120, 1, deep.context.ring.primes).integers()[0]
    assert stats.kstest(drawn.astype(float) / 2.0**120, "uniform", (-3, 6)).pvalue > 1e-3
    assert all(abs(np.mean(drawn >> bit & 1) - 0.5) < 0.03 for bit in range(118))


def test_no_polynomial_gets_a_second_share(committee):
    key, masks = committee.shares[0], encrypted(committee, np.tile(VALUES, (2, 1))).parts[1]
    decryption_share(key, masks, (0, 1, 2), FLOODING)
    for again in (masks, masks[1:], -masks, masks.modulo(masks.primes[:1])):
        for share in (decryption_share, constant_terms_share):
            with pytest.raises(RefusalError, match="a second would"):
                share(key, again, (0, 3, 4), FLOODING)
    with pytest.raises(RefusalError, match="a second would"):
        refresh_share(key, masks, (0, 1, 2), 20, 2)


def test_a_key_opens_no_more_than_its_flooding_covers(committee):
    committee.decrypt(encrypted(committee), small := Flooding(1000, DEGREE))
    with pytest.raises(RefusalError, match="new keys"):
        committee.decrypt(encrypted(committee), small)


@pytest.mark.parametrize("quorum", [(0, 1), (0, 1, 1), (1, 2, 3), (0, 1, -1), (0, 1, 2, 3)])
def test_a_false_quorum_is_refused(committee, quorum):
    with pytest.raises(RefusalError, match="quorum"):
        decryption_share(committee.shares[0], encrypted(committee).parts[1], quorum, FLOODING)


def test_constant_terms_open_alone(committee):
    values = np.tile(VALUES, (3, 1)) + np.arange(3)[:, None]
    bodies, masks = encrypted(committee, values).parts
    shares = [constant_terms_share(k, masks, (0, 1, 2), FLOODING) for k in committee.shares[:3]]
    opened = np.rint(combine(constant_terms(bodies), shares).floats()[0] / SCALE)
    assert np.array_equal(opened[:3], values[:, 0]) and not opened[3:].any()


def test_joint_keys_multiply_rotate_and_refresh(deep):
    ring, scale = deep.context.ring, 2.0**40
    square = deep.switching_key(SizedKey(Key(SQUARE, 1), 4))
    rotate = deep.switching_key(SizedKey(Key(ROTATE, 1, 3), 4))
    values = np.random.default_rng(0).uniform(-1, 1, ring.slots)
    x = encrypt(deep.public_key(), encode(values, scale, ring.degree))
    for quorum in [(0, 1), (2, 0), (1, 2)]:
        low = rotate.apply(square.apply(x * x).rescaled())
        x = deep.refresh(low, 41, quorum=quorum)
        values, scale = np.roll(values**2, -3), scale**2 / ring.primes[-1]
        assert x.primes == ring.primes
        assert np.abs(plaintext(deep, x).floats() - plaintext(deep, low).floats()).max() < 50
    assert np.abs(decode(plaintext(deep, x).floats(), scale) - values).max() < 1e-5
    with pytest.raises(OptionError, match="refresh it sooner"):
        deep.refresh(x.modulo(ring.primes[:2]), 41)


def test_a_refresh_shows_only_values_forty_bits_below_its_blinds(deep):
    x = encrypt(deep.public_key(), np.full(8192, 2.0**29), 2)
    shares = [refresh_share(key, x.parts[1], (0, 1), 30, 4) for key in deep.shares[:2]]
    seen = combine(x.parts[0], [share.decrypting for share in shares]).floats()
    assert seen.std() == pytest.approx(2.0**70 * np.sqrt(2 / 3), rel=0.05)


def test_the_relinearization_keys_errors_are_as_modelled(deep):
    sized = SizedKey(Key(SQUARE, 1), 2)
    samples = deep.switching_key(sized).samples
    errors = plaintext(deep, samples).modulo(deep.context.ring.special).floats()
    assert errors.std() == pytest.approx(
        10.5**0.5 * relinearization.error_growth(8192, 3), rel=0.05
    )
    side = relinearization.RelinearizationRounds(deep.secrets[0], sized, sampling.seed())
    side.second(side.first)
    with pytest.raises(RefusalError):
        side.second(side.first)


def test_shares_survive_the_wire(committee):
    context, primes = committee.context, committee.context.ring.primes
    shares = Polynomials.from_integers(context, VALUES * np.arange(1, 4)[:, None], primes)
    words = share_wire.pack(shares)
    assert np.array_equal(share_wire.unpack(context, words, 3, primes).stack, shares.stack)
    last = share_wire.unpack(context, words, 3, primes, slice(2, 3))
    assert np.array_equal(last.floats(), 3 * VALUES)
    with pytest.raises(FileError):
        share_wire.unpack(context, words[1:], 3, primes)
