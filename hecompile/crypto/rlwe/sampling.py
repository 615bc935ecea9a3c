"""Every secret and every error term, drawn by SEAL. This module alone reads SEAL's bytes."""

import secrets
from functools import cache
from math import prod
from typing import Any

import numpy as np
import seal
from numpy.typing import NDArray

from hecompile.common.arrays import Floats
from hecompile.crypto.ring.arithmetic import Arithmetic
from hecompile.crypto.ring.cpu.device import CpuDevice
from hecompile.crypto.ring.ring import SPARSE_WEIGHT, Ring

# SEAL draws each coefficient by itself, whatever the ring, so one small ring serves them all.
_DEGREE = 2048
_PRIME = 2**32 - 2**20 + 1


def residues(sealed: Any, *shape: int) -> NDArray[np.uint64]:
    """The numbers of a SEAL key, plaintext or ciphertext: its serialized form ends with them."""
    blob = sealed.to_bytes() if isinstance(sealed, seal.Plaintext) else sealed.to_string()
    return np.frombuffer(blob, np.uint64, offset=len(blob) - 8 * prod(shape)).reshape(shape)


@cache
def _context() -> Any:
    """Of BFV, which draws as CKKS does but leaves its ciphertexts untransformed."""
    parameters = seal.EncryptionParameters(seal.scheme_type.bfv)
    parameters.set_poly_modulus_degree(_DEGREE)
    parameters.set_coeff_modulus([seal.Modulus(_PRIME)])
    parameters.set_plain_modulus(2)
    return seal.SEALContext(parameters)


@cache
def _zero_public_key() -> Any:
    blob = seal.KeyGenerator(_context()).create_public_key().to_string()
    return _context().from_public_str(blob[: -16 * _DEGREE] + bytes(16 * _DEGREE))


@cache
def _arithmetic() -> Arithmetic:
    return Arithmetic(Ring(_DEGREE, (_PRIME,), ()), CpuDevice(1))


def _drawn(sealed: list[Any], size: int) -> Floats:
    numbers = np.array([residues(each, size) for each in sealed]).view(np.int64)
    numbers -= _PRIME * (numbers > _PRIME // 2)
    return numbers.astype(np.float64)


def ternary(count: int) -> Floats:
    """The coefficients of fresh SEAL secret keys."""
    keys = [seal.KeyGenerator(_context()).secret_key() for _ in range(-(-count // _DEGREE))]
    stack, arithmetic, primes = _drawn(keys, _DEGREE)[:, None, None], _arithmetic(), (_PRIME,)
    scaling = arithmetic.tables.residues(pow(_DEGREE, -1, _PRIME), primes)
    arithmetic.device.interpolate(stack, stack, scaling, arithmetic.tables.basis(primes))
    return stack.reshape(-1)[:count]


def errors(count: int) -> Floats:
    """Fresh SEAL error terms.

    SEAL encrypts zero as `(u * k0 + e0, u * k1 + e1)`, so a public key of zeros leaves the errors.
    """
    encryptor, size = seal.Encryptor(_context(), _zero_public_key()), 2 * _DEGREE
    pairs = [encryptor.encrypt_zero() for _ in range(-(-count // size))]
    return _drawn(pairs, size).reshape(-1)[:count]


def sparse_secret(degree: int) -> Floats:
    """Bootstrapping's ephemeral secret, the one thing that SEAL cannot draw."""
    source, secret = secrets.SystemRandom(), np.zeros(degree)
    for position in source.sample(range(degree), SPARSE_WEIGHT):
        secret[position] = source.choice((-1, 1))
    return secret
