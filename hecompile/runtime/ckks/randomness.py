"""Every secret and every error term, drawn by SEAL. This module alone reads SEAL's bytes."""

import secrets
from functools import cache
from math import prod
from typing import Any

import numpy as np
import seal
from numpy.typing import NDArray

from hecompile.runtime.arrays import Floats
from hecompile.runtime.ckks.arithmetic import Arithmetic
from hecompile.runtime.ckks.cpu.device import CpuDevice
from hecompile.runtime.ckks.ring import SPARSE_WEIGHT, Ring

# SEAL draws each coefficient by itself, whatever the ring, so one small ring serves them all.
_DEGREE = 2048
_PRIME = 2**32 - 2**20 + 1


def residues(sealed: Any, *shape: int) -> NDArray[np.uint64]:
    """The numbers of a SEAL key, plaintext or ciphertext: its serialized form ends with them."""
    blob = sealed.to_bytes() if isinstance(sealed, seal.Plaintext) else sealed.to_string()
    return np.frombuffer(blob, np.uint64, offset=len(blob) - 8 * prod(shape)).reshape(shape)


@cache
def _sampler() -> tuple[Any, Arithmetic]:
    parameters = seal.EncryptionParameters(seal.scheme_type.ckks)
    parameters.set_poly_modulus_degree(_DEGREE)
    parameters.set_coeff_modulus([seal.Modulus(_PRIME)])
    return seal.SEALContext(parameters), Arithmetic(Ring(_DEGREE, (_PRIME,), ()), CpuDevice(1))


def _coefficients(transformed: Floats) -> Floats:
    _, arithmetic = _sampler()
    stack = np.where(transformed > _PRIME // 2, transformed - _PRIME, transformed)[:, None, None]
    tables, primes = arithmetic.tables, (_PRIME,)
    scaling = tables.residues(pow(_DEGREE, -1, _PRIME), primes)
    arithmetic.device.interpolate(stack, stack, scaling, tables.basis(primes))
    return stack.reshape(-1)


def ternary(count: int) -> Floats:
    """The coefficients of fresh SEAL secret keys."""
    context, _ = _sampler()
    keys = [seal.KeyGenerator(context).secret_key() for _ in range(-(-count // _DEGREE))]
    return _coefficients(np.array([residues(key, _DEGREE) for key in keys], np.float64))[:count]


def errors(count: int) -> Floats:
    """Fresh SEAL error terms: what its encryptions of zero decrypt to, under a throwaway key."""
    context, _ = _sampler()
    generator = seal.KeyGenerator(context)
    encryptor = seal.Encryptor(context, generator.secret_key())
    decryptor = seal.Decryptor(context, generator.secret_key())
    zero = seal.CKKSEncoder(context).encode(0.0, 1.0)
    transformed = np.empty((-(-count // _DEGREE), _DEGREE))
    for block in transformed:
        block[:] = residues(decryptor.decrypt(encryptor.encrypt_symmetric(zero)), _DEGREE)
    return _coefficients(transformed)[:count]


def sparse_secret(degree: int) -> Floats:
    """Bootstrapping's ephemeral secret, the one thing that SEAL cannot draw."""
    source, secret = secrets.SystemRandom(), np.zeros(degree)
    for position in source.sample(range(degree), SPARSE_WEIGHT):
        secret[position] = source.choice((-1, 1))
    return secret
