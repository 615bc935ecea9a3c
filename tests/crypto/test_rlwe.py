"""Polynomials, ciphertexts and keys against Python's integers, on a toy ring."""

import random
from concurrent.futures import ThreadPoolExecutor
from math import prod

import numpy as np
import pytest

from hecompile.crypto.ckks.encoding import decode, encode
from hecompile.crypto.ring.context import Context
from hecompile.crypto.ring.packed import Packed
from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.ring.ring import Ring
from hecompile.crypto.rlwe import sampling, wire
from hecompile.crypto.rlwe.encryption import decrypt, encrypt, encrypt_packed
from hecompile.crypto.rlwe.keys import PublicKey, SecretKey, SwitchingKey
from hecompile.crypto.rlwe.switching import CONJUGATE, ROTATE, SQUARE, TO_SPARSE, Key, SizedKey
from hecompile.errors import InputError, OptionError

N = 128
RING = Ring.of_bits(N, [48, 30, 41], [48])
CONTEXT = Context(RING, security=None, threads=3)
SECRET, MODULUS = SecretKey(CONTEXT), prod(RING.primes)


def drawn(count, bound=MODULUS // 2):
    source = random.Random(count)
    return np.array(
        [[source.randint(-bound, bound) for _ in range(N)] for _ in range(count)], object
    )


def polynomials(integers):
    return Polynomials.from_integers(CONTEXT, integers, RING.primes)


def centred(integers):
    return (integers + MODULUS // 2) % MODULUS - MODULUS // 2


def product(rows, other):
    """Modulo `X**N + 1`."""
    whole = np.array([[*np.convolve(row, other), 0] for row in rows], object)
    return whole[:, :N] - whole[:, N:]


def test_polynomials_are_exact():
    a, b = drawn(3), drawn(1)
    x, y = polynomials(a), polynomials(b)
    for result, expected in [
        (x, a),
        (x + y, a + b),
        (y - x, b - a),
        (x * 3**100, a * 3**100),
        (x * y, product(a, b[0])),
        (y * x[1:], product(a[1:], b[0])),
        (x.substituted(N + 1), a * np.resize([1, -1], N)),
    ]:
        assert np.array_equal(result.integers(), centred(expected))
    assert np.allclose(x.floats(), a.astype(float), rtol=1e-14)
    p = RING.primes[2]
    assert np.array_equal(x.modulo((p,)).integers() % p, a % p)


def test_ciphertexts_compute_on_their_plaintexts():
    a, b, small = drawn(3, 2**50), drawn(1, 2**50), drawn(1, 5)
    x, y = encrypt(SECRET, a), encrypt(SECRET, polynomials(b))
    for result, expected, noise in [
        (x - y, a - b, 2**6),
        (y + polynomials(a), a + b, 2**5),
        (x * 7, a * 7, 2**8),
        (x * polynomials(small), product(a, small[0]), 2**14),
        (x * y + x, product(a, b[0]) + a, 2**63),
        (x.modulo(RING.primes[:2]), a, 2**5),
        ((x * 2**60).rescaled(2), a * 2**60 // prod(RING.primes[1:]), 2**7),
    ]:
        assert np.abs(decrypt(SECRET, result).integers() - expected).max() < noise


@pytest.mark.parametrize("bits", [0, 49, 50, 51, 53, 54, 70, 100, 117])
@pytest.mark.parametrize("kind", [float, object])
def test_no_plaintext_is_large_enough_to_drown_the_error(seeded, bits, kind):
    """In float64, 2**60 plus an error is 2**60, and a sample with no error gives the key away."""
    exact = np.array([[int(v) for v in row] for row in drawn(16, 2**bits).astype(kind)], object)
    errors = decrypt(SECRET, encrypt(SECRET, exact.astype(kind))).integers() - exact
    assert np.abs(errors).max() <= 21 and 8.5 < errors.astype(float).var() < 12.5
    assert 0.4 < (errors % 2).mean() < 0.6


@pytest.mark.parametrize("key", [SECRET, SECRET.public_key()], ids=["secret", "public"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300, -float(MODULUS)])
def test_a_coefficient_that_does_not_fit_is_refused(key, value):
    plaintexts = np.zeros((2000, N))
    plaintexts[-1, 5] = value
    with pytest.raises(InputError, match="coefficient"):
        encrypt(key, plaintexts)


@pytest.mark.parametrize("key", [SECRET, SECRET.public_key()], ids=["secret", "public"])
@pytest.mark.parametrize("tile", [64, N])
def test_many_plaintexts_travel_packed_each_with_fresh_randomness(key, tile):
    count, primes = 1500, RING.primes[:2]  # several batches, for several threads
    plaintexts = np.random.default_rng(0).integers(-(2**40), 2**40, (count, N))
    arrays = encrypt_packed(key, count, plaintexts.__getitem__, 2, tile).arrays("x")
    received = wire.unpack(CONTEXT, Packed.read(arrays, "x", count, N, primes, tile))
    noise = decrypt(SECRET, received).floats() - plaintexts
    assert 2 < noise.std() < 4
    masks = received.stack[:, 1].reshape(-1, 64) % 2**16
    assert len(np.unique(noise, axis=0)) == count and len(np.unique(masks, axis=0)) == len(masks)
    assert np.array_equal(wire.unpack(CONTEXT, wire.pack(received)).stack, received.stack)


def test_threads_may_share_a_key():
    def error(value):
        plaintexts = np.full((1100, N), value * 1000.0)
        return np.abs(decrypt(SECRET, encrypt(SECRET, plaintexts)).floats() - plaintexts).max()

    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(error, range(8))) <= 21


def test_parties_join_their_keys_and_only_together_decrypt():
    parties, seed, scale = [SecretKey(CONTEXT) for _ in range(3)], sampling.seed(), 2.0**40
    public = PublicKey.join([party.public_key(seed=seed) for party in parties])
    wanted = [SizedKey(Key(ROTATE, 1, 5), 3), SizedKey(Key(CONJUGATE, 1), 3)]
    shares = zip(*(party.switching_keys(wanted, seed) for party in parties), strict=True)
    rotate, conjugate = map(SwitchingKey.join, shares)
    assert len({key.packed.seed for key in (public, rotate, conjugate)} | {seed}) == 4

    values = np.arange(N // 2) * (1 + 2j)
    body, mask = conjugate.apply(rotate.apply(encrypt(public, encode(values, scale, N)))).parts
    for party in parties:
        assert np.abs(decode(body.floats(), scale)).min() > 1e9
        body += mask * party.polynomial.modulo(mask.primes)
    assert np.allclose(decode(body.floats(), scale), np.roll(values, -5).conj(), atol=1e-6)


def test_a_common_seed_decides_no_error_and_serves_each_key_once():
    seed, twin = sampling.seed(), SecretKey(CONTEXT, SECRET.coefficients)
    first, second = (key.public_key(seed=seed).samples.parts for key in (SECRET, twin))
    assert np.array_equal(first[1].stack, second[1].stack) and (first[0] - second[0]).floats().any()
    with pytest.raises(OptionError, match="has been made"):
        SECRET.public_key(seed=seed)
    with pytest.raises(OptionError, match="takes no seed"):
        SECRET.switching_key(SizedKey(Key(SQUARE, 1), 3), seed)
    with pytest.raises(OptionError, match="one seed"):
        PublicKey.join([SECRET.public_key(), twin.public_key()])


def test_unsafe_parameters_are_refused_by_default():
    for ring in (RING, Ring.of_bits(4096, [48, 48], [20]), Ring(4096, (8193,), ())):
        with pytest.raises(OptionError, match=r"128-bit security|valid primes"):
            Context(ring)
    secret = SecretKey(Context(Ring.of_bits(4096, [48], [48])))
    with pytest.raises(OptionError, match="give the secret away"):
        secret.switching_key(SizedKey(Key(TO_SPARSE, 1), 1))


def test_operands_that_do_not_match_never_reach_a_kernel():
    x, short = encrypt(SECRET, drawn(3)), SECRET.switching_key(SizedKey(Key(ROTATE, 1, 1), 2))
    for mistake in (
        lambda: x + x[:2],
        lambda: x * x.modulo(RING.primes[:2]),
        lambda: x * x * x,
        lambda: x.rescaled(3),
        lambda: x.modulo(RING.primes[1:]).rescaled(),
        lambda: short.apply(x),
        lambda: short.apply((x * x).rescaled()),
        lambda: wire.pack(x * x),
        lambda: encrypt(SECRET, drawn(1), 4),
        lambda: encrypt(SECRET.public_key(1), drawn(1, 1), 2),
        lambda: encrypt(SECRET, np.zeros(N // 2)),
        lambda: encrypt_packed(SECRET, 3, lambda _: np.zeros((2, N)), 1),
        lambda: SECRET.switching_key(SizedKey(Key(ROTATE, 2, 1), 2)),
        lambda: Ring.of_bits(N, [49]),
    ):
        with pytest.raises((OptionError, InputError)):
            mistake()
