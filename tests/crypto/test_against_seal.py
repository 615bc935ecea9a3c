"""Our arithmetic gives SEAL's bits."""

from types import SimpleNamespace

import numpy as np
import pytest
import seal

from hecompile.crypto.ckks.encoding import encode
from hecompile.crypto.ring.arithmetic import Arithmetic
from hecompile.crypto.ring.automorphisms import automorphism
from hecompile.crypto.ring.context import Context
from hecompile.crypto.ring.cpu.device import CpuDevice
from hecompile.crypto.ring.modular import MAX_PRIME_BITS
from hecompile.crypto.rlwe.encryption import encrypt
from hecompile.crypto.rlwe.keys import SecretKey
from hecompile.crypto.rlwe.switching import ROTATE, SQUARE, Key, Switcher
from tests.support.ckks import centre, column, make_ring, unsigned
from tests.support.seal import residues

LARGEST = [MAX_PRIME_BITS] * 3
RINGS = [(2**bits, LARGEST) for bits in (6, 11, 12, 13, 14, 15, 16, 17)] + [
    (8192, [30, 41, 25, 48])
]
SCALE = 2.0**30
HEADER = 113  # bytes of a serialized ciphertext before its residues


@pytest.fixture(scope="module", params=RINGS, ids=str)
def both(request):
    degree, bits = request.param
    ring = make_ring(degree, bits, [MAX_PRIME_BITS])
    parameters = seal.EncryptionParameters(seal.scheme_type.ckks)
    parameters.set_poly_modulus_degree(degree)
    parameters.set_coeff_modulus([seal.Modulus(p) for p in ring.primes + ring.special])
    context = seal.SEALContext(parameters, True, seal.sec_level_type.none)
    generator, encoder = seal.KeyGenerator(context), seal.CKKSEncoder(context)
    values = np.random.default_rng(0).uniform(-1, 1, ring.slots)
    encryptor = seal.Encryptor(context, generator.secret_key())
    return SimpleNamespace(
        ring=ring,
        math=Arithmetic(ring, CpuDevice(2)),
        context=context,
        generator=generator,
        encoder=encoder,
        oracle=seal.Evaluator(context),
        fresh=encryptor.encrypt_symmetric(encoder.encode(values, SCALE)),
    )


def ours(both, ciphertext):
    shape = (1, ciphertext.size(), ciphertext.coeff_modulus_size(), both.ring.degree)
    return centre(residues(ciphertext, *shape), both.ring.basis(shape[2]))


def coefficients(both, stack, primes):
    out, tables = np.empty(stack.shape), both.math.tables
    scaling = tables.residues(pow(both.ring.degree, -1, np.prod(primes, dtype=object)), primes)
    both.math.device.interpolate(out, stack, scaling, tables.basis(primes))
    return out


def transformed(both, stack):
    """Each limb's own coefficients."""
    out = np.empty(stack.shape)
    for limb, p in enumerate(both.ring.basis(stack.shape[2])):
        both.math.embed(out[0, :, None, limb : limb + 1], stack[0, :, limb].copy(), (p,))
    return out


def samples(both, blob):
    """A key ends with a serialized ciphertext for each digit."""
    primes = both.ring.primes + both.ring.special
    shape = (2, len(primes), both.ring.degree)
    size = 8 * np.prod(shape)
    ends = [len(blob) - d * (size + HEADER) for d in reversed(range(len(both.ring.primes)))]
    digits = [np.frombuffer(blob[end - size : end], np.uint64).reshape(shape) for end in ends]
    return centre(np.array(digits), primes)


def seal_digits(both, part):
    """SEAL's digits lie in [0, p) and ours are centred: shift by half, and add that half back."""
    primes = both.ring.primes
    half = transformed(both, np.ones(part.shape) * (column(primes) // 2))
    digits = both.math.decompose(centre(part - half, primes), 1) + both.math.decompose(half, 1)
    return centre(digits, primes + both.ring.special)


def test_transforms(both):
    plain = both.oracle.transform_from_ntt(both.fresh)
    assert np.array_equal(
        coefficients(both, ours(both, both.fresh), both.ring.primes), ours(both, plain)
    )
    assert np.array_equal(transformed(both, ours(both, plain)), ours(both, both.fresh))


@pytest.mark.parametrize("is_square", [True, False])
def test_product(both, is_square):
    other = both.fresh if is_square else both.oracle.add(both.fresh, both.fresh)
    expected, left = ours(both, both.oracle.multiply(both.fresh, other)), ours(both, both.fresh)
    right, out = left if is_square else ours(both, other), np.empty(expected.shape)
    both.math.device.tensor(out, left, right, 1, None, both.math.tables.basis(both.ring.primes))
    assert np.array_equal(out, expected)


def test_rescale(both):
    square = both.oracle.square(both.fresh)
    result = both.math.divide(ours(both, square), 0, len(both.ring.primes) - 1)
    assert np.array_equal(result, ours(both, both.oracle.rescale_to_next(square)))


def test_key_switch(both):
    square, key = both.oracle.square(both.fresh), both.generator.create_relin_keys()
    x = ours(both, square)
    extended = Switcher(both.math).switch(
        seal_digits(both, x[:, 2:]), Key(SQUARE, 1), samples(both, key.to_string()), x[:, :2]
    )
    result = both.math.divide(extended, 1, x.shape[2])
    assert np.array_equal(result, ours(both, both.oracle.relinearize(square, key)))


def test_rotation(both):
    """SEAL turns the ciphertext first and we turn the result, so its digits and key turn back."""
    key, n = Key(ROTATE, 1, 6), both.ring.degree
    exponent = key.exponent(n)
    step = next(k for k in range(n // 2) if pow(3, k, 2 * n) == exponent)  # SEAL's generator is 3
    galois = seal.GaloisKeys()
    both.generator.create_galois_keys([step], galois)
    blob = galois.to_string()[: -8 * (n - 1 - exponent // 2)]  # without the empty later entries
    forwards = automorphism(n, exponent)
    x, backwards = ours(both, both.fresh), np.argsort(forwards)
    digits = seal_digits(both, np.take(x[:, 1:], forwards, axis=3))
    digits, turned = (np.take(a, backwards, axis=3) for a in (digits, samples(both, blob)))
    result = both.math.divide(
        Switcher(both.math).switch(digits, key, turned, x[:, :1]), 1, x.shape[2]
    )
    assert np.array_equal(result, ours(both, both.oracle.rotate_vector(both.fresh, step, galois)))


@pytest.mark.parametrize("is_public", [False, True])
def test_seal_decrypts_what_we_encrypt(both, is_public):
    ring, limbs = both.ring, len(both.ring.primes)
    secret = residues(both.generator.secret_key(), 1, 1, limbs + 1, ring.degree)[:, :, :1]
    secret = coefficients(both, centre(secret, ring.primes[:1]), ring.primes[:1]).ravel()
    key, rows = SecretKey(Context(ring, security=None), secret), np.linspace(-1, 1, ring.slots)
    stack = encrypt(key.public_key() if is_public else key, encode(rows, SCALE, ring.degree)).stack
    blob = both.fresh.to_string()[:HEADER] + unsigned(stack, ring.primes).tobytes()
    decryptor = seal.Decryptor(both.context, both.generator.secret_key())
    slots = both.encoder.decode(decryptor.decrypt(both.context.from_cipher_str(blob)))
    # Our slot j lies at the root 5**j, and SEAL's at 3**j; a root's inverse has the same real part.
    order, exponents = 2 * ring.degree, range(ring.slots)
    places = {sign * pow(3, j, order) % order: j for j in exponents for sign in (1, -1)}
    error = (slots[[places[pow(5, j, order)] for j in exponents]] - rows) * SCALE
    variance = (1 + 2 * ring.degree / 3) / 12 if is_public else 10.5
    assert abs(np.log(error.std() / np.sqrt(variance * ring.slots))) < 0.1 + 6 / np.sqrt(ring.slots)
