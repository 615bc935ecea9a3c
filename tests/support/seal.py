"""SEAL as an oracle: the numbers in its objects, and what its samplers draw."""

from functools import cache
from math import prod

import numpy as np
import seal

from hecompile.crypto.ring.context import Context
from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.ring.ring import Ring

_DEGREE, _PRIME = 2048, 2**32 - 2**20 + 1


def residues(sealed, *shape):
    """The numbers of a SEAL key or ciphertext: its serialized form ends with them."""
    blob = sealed.to_string()
    return np.frombuffer(blob, np.uint64, offset=len(blob) - 8 * prod(shape)).reshape(shape)


@cache
def _context():
    """Of BFV, which draws as CKKS does but leaves its ciphertexts untransformed."""
    parameters = seal.EncryptionParameters(seal.scheme_type.bfv)
    parameters.set_poly_modulus_degree(_DEGREE)
    parameters.set_coeff_modulus([seal.Modulus(_PRIME)])
    parameters.set_plain_modulus(2)
    return seal.SEALContext(parameters)


def _centred(sealed, size):
    numbers = np.array([residues(each, size) for each in sealed]).view(np.int64)
    return (numbers - _PRIME * (numbers > _PRIME // 2)).astype(np.float64)


def ternary(count):
    """The coefficients of fresh secret keys."""
    keys = [seal.KeyGenerator(_context()).secret_key() for _ in range(count // _DEGREE)]
    context = Context(Ring(_DEGREE, (_PRIME,), ()), security=None)
    return Polynomials(context, (_PRIME,), _centred(keys, _DEGREE)[:, None, None]).floats().ravel()


def errors(count):
    """SEAL encrypts zero as `(u * k0 + e0, u * k1 + e1)`, so a key of zeros leaves the errors."""
    blob = seal.KeyGenerator(_context()).create_public_key().to_string()
    zeros = _context().from_public_str(blob[: -16 * _DEGREE] + bytes(16 * _DEGREE))
    encryptor, size = seal.Encryptor(_context(), zeros), 2 * _DEGREE
    return _centred([encryptor.encrypt_zero() for _ in range(count // size)], size).ravel()
