"""Keys, encryption and decryption.

Every sample is `(e + m - a * s, a)`: SEAL draws `s` and `e`, and `a` is expanded from a fresh
public seed. Two versions of one sample would reveal `s`, so each is made exactly once.
"""

import secrets
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.circuits.ckks import ports
from hecompile.circuits.ckks.instructions import (
    FROM_SPARSE,
    SQUARE,
    TO_SPARSE,
    Key,
    Parameters,
    SizedKey,
)
from hecompile.common.arrays import Arrays, Floats, Values
from hecompile.common.progress import track
from hecompile.crypto.ckks import encoding
from hecompile.crypto.ring.arithmetic import Arithmetic
from hecompile.crypto.ring.cpu.device import CpuDevice
from hecompile.crypto.ring.cpu.scalars import compose
from hecompile.crypto.ring.device import Stack, Window
from hecompile.crypto.ring.tables import Primes, centred, galois_exponent
from hecompile.crypto.rlwe import sampling as randomness
from hecompile.crypto.rlwe import wire
from hecompile.crypto.rlwe.wire import INPUT, Packed
from hecompile.errors import FileError, OptionError

_PUBLIC = "public"
_BATCH_POSITIONS = 1 << 17


class _Party:
    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.ring = parameters, parameters.ring
        self.device = CpuDevice(1)
        self.arithmetic = Arithmetic(self.ring, self.device)

    def _embedded(self, coefficients: Floats, primes: Primes) -> Stack:
        rows = coefficients.reshape(-1, self.ring.degree)
        out = self.device.empty(len(rows), 1, len(primes), self.ring.degree)
        self.arithmetic.embed(out, rows, primes)
        return out

    def _add_products(self, out: Stack, many: Stack, one: Stack, primes: Primes) -> None:
        """`out[i] += many[i] * one[0]`."""
        each = np.arange(len(out) + 1)
        pairs = np.stack([each, 0 * each], axis=1)[:-1]
        basis = self.arithmetic.tables.basis(primes)
        self.device.accumulate(out, many, one, each, pairs, False, basis)

    def unpacked(self, arrays: Arrays, name: str, count: int, primes: Primes) -> Stack:
        n = self.ring.degree
        out = self.device.empty(count, 2, len(primes), n)
        packed = Packed.read(arrays, name, count, n, primes, n)
        self.device.unpack(out, packed, Window(range(len(primes)), range(n)))
        return out

    def _batches(self, count: int) -> Iterator[slice]:
        step = max(1, _BATCH_POSITIONS // self.ring.degree)
        return (slice(first, min(first + step, count)) for first in range(0, count, step))

    def _messages(self, name: str, rows: Floats) -> Callable[[slice], Floats]:
        port, slots = self.parameters.inputs[name], self.ring.slots
        features = ports.features(self.parameters, name, rows)

        def coefficients(some: slice) -> Floats:
            planes = port.elements.reshape(port.count, 1 + port.paired, -1)[some]
            held = ports.in_slots(self.parameters, features[planes])
            held = held[:, 0] + 1j * held[:, 1] if port.paired else held[:, 0]
            spread = np.zeros((len(held), self.ring.degree))
            spread[:, :: slots // held.shape[1]] = encoding.to_coefficients(held, port.scale)
            return spread

        return coefficients

    @property
    def _public_basis(self) -> Primes:
        return self.ring.basis(max(port.limbs for port in self.parameters.inputs.values()), 1)


class PublicEncryptor(_Party):
    """As SEAL does it: encrypt zero under one more prime, and divide its noise away."""

    def __init__(self, parameters: Parameters, public_key: Arrays) -> None:
        super().__init__(parameters)
        self._key = self.unpacked(public_key, _PUBLIC, 1, self._public_basis)

    def encrypt(self, name: str, rows: Floats) -> Arrays:
        port, n, basis = self.parameters.inputs[name], self.ring.degree, self._public_basis
        primes, message = basis[: port.limbs], self._messages(name, rows)
        packed = Packed.blank(port.count, n, primes, self.parameters.tile, None)
        for some in self._batches(packed.count):
            count = some.stop - some.start
            masks = self._embedded(randomness.ternary(count * n), basis)
            for part in range(2):
                zero = self._embedded(randomness.errors(count * n), basis)
                self._add_products(zero, masks, self._key[:, part : part + 1], basis)
                result = self.arithmetic.divide(zero, 1, len(basis) - 1)[:, :, : port.limbs]
                if part == 0:
                    plain, each = self._embedded(message(some), primes), np.arange(count)
                    self.device.add_plain(result, plain, each, self.arithmetic.tables.basis(primes))
                for limb in range(port.limbs):
                    self.device.pack_limb(packed, part, limb, result[:, 0, limb], some.start)
        return packed.arrays(INPUT)


class KeyHolder(_Party):
    def __init__(self, parameters: Parameters, secret: Arrays) -> None:
        super().__init__(parameters)
        coefficients = secret.get("secret", np.empty(0))
        if coefficients.shape != (self.ring.degree,) or not np.isin(coefficients, (-1, 0, 1)).all():
            raise FileError("the secret key does not fit this program; make new keys")
        self._all = self.ring.primes + self.ring.special
        self._secret = self._embedded(coefficients.astype(np.float64), self._all)

    def _limbs(self, stack: Stack, primes: Primes) -> Stack:
        return np.take(stack, [self._all.index(p) for p in primes], axis=2)

    def _samples(
        self,
        count: int,
        secret: Stack,
        primes: Primes,
        tile: int,
        payload: Callable[[slice, Floats], Stack],
    ) -> Packed:
        """`payload` turns the errors of some samples into their transformed `e + m`."""
        n, negated = self.ring.degree, -secret
        packed = Packed.blank(count, n, primes, tile, secrets.token_bytes(wire.SEED_BYTES))
        for some in self._batches(count):
            size = some.stop - some.start
            body = payload(some, randomness.errors(size * n).reshape(size, n))
            masks = self.device.empty(size, 1, len(primes), n)
            for limb in range(len(primes)):
                self.device.expand(masks[:, 0, limb], packed, limb, 0, some.start)
            self._add_products(body, masks, negated, primes)
            for limb in range(len(primes)):
                self.device.pack_limb(packed, 0, limb, body[:, 0, limb], some.start)
        return packed

    def encrypt(self, name: str, rows: Floats) -> Arrays:
        port, message = self.parameters.inputs[name], self._messages(name, rows)
        primes = self.ring.basis(port.limbs)
        return self._samples(
            port.count,
            self._secret[:, :, : port.limbs],
            primes,
            self.parameters.tile,
            lambda some, errors: self._embedded(errors + message(some), primes),
        ).arrays(INPUT)

    def public_key(self) -> Arrays:
        if not self.parameters.public_key:
            raise OptionError(
                "this program leaves no room for the noise of public-key encryption; "
                "compile it again with --public-key"
            )
        primes = self._public_basis
        secret = self._limbs(self._secret, primes)
        return self._samples(
            1, secret, primes, self.ring.degree, lambda _, errors: self._embedded(errors, primes)
        ).arrays(_PUBLIC)

    def _secrets(self, key: Key, sparse: Stack) -> tuple[Stack, Stack]:
        """The secret that a key switches from, and the one that it switches to."""
        secret = self._secret
        if key.purpose == SQUARE:
            square = np.zeros(secret.shape)
            self._add_products(square, secret, secret, self._all)
            return square, secret
        if key.purpose in (TO_SPARSE, FROM_SPARSE):
            return (secret, sparse) if key.purpose == TO_SPARSE else (sparse, secret)
        n = self.ring.degree
        backwards = encoding.automorphism(n, pow(galois_exponent(key, n), -1, 2 * n))
        return secret, np.take(secret, backwards, axis=3)

    def _switching_key(self, sized: SizedKey, sparse: Stack) -> Packed:
        primes, digits = sized.basis(self.ring), sized.digits(self.ring)
        old, new = (self._limbs(secret, primes) for secret in self._secrets(sized.key, sparse))
        lift = self.arithmetic.tables.residues(prod(primes[sized.limbs :]), primes)

        def payload(some: slice, errors: Floats) -> Stack:
            body = self._embedded(errors, primes)
            for index, (start, stop) in enumerate(digits[some]):
                own, factor = body[index : index + 1, :, start:stop], lift[start:stop, None]
                self._add_products(
                    own, old[:, :, start:stop], factor[None, None], primes[start:stop]
                )
            return body

        return self._samples(len(digits), new, primes, self.ring.degree, payload)

    def evaluation_key(self) -> Iterator[tuple[str, NDArray[Any]]]:
        sparse = None
        if any(sized.key.purpose in (TO_SPARSE, FROM_SPARSE) for sized in self.parameters.keys):
            sparse = self._embedded(randomness.sparse_secret(self.ring.degree), self._all)
        for index, sized in enumerate(track(self.parameters.keys, "Making keys")):
            yield from self._switching_key(sized, sparse).arrays(str(index)).items()

    def coefficients(self, x: Stack) -> Floats:
        """What a stack decrypts to, as integers. Overwrites its first part."""
        count, _, limbs, n = x.shape
        primes, tables = self.ring.basis(limbs), self.arithmetic.tables
        self._add_products(x[:, :1], x[:, 1:], self._secret[:, :, :limbs], primes)
        residues, integers = np.empty((count, limbs, n)), np.zeros((count, n))
        scaling = tables.residues(pow(n, -1, prod(primes)), primes)
        self.device.interpolate(residues[:, None], x[:, :1], scaling, tables.basis(primes))
        inverses = [[centred(pow(p, q - 2, q), q) for q in primes] for p in primes]
        compose()(integers, residues, np.array(primes, np.float64), np.array(inverses, np.float64))
        return integers

    def decrypt(self, response: Arrays, rows: int) -> Values:
        slots = {}
        for index, (name, port) in enumerate(self.parameters.outputs.items()):
            (count, period), primes = port.elements.shape, self.ring.basis(port.limbs)
            integers = self.coefficients(self.unpacked(response, str(index), count, primes))
            gap = self.ring.slots // (period * self.parameters.rows)
            held = encoding.to_slots(integers[:, ::gap] / port.scale)
            held = ports.by_feature(self.parameters, held, period)
            if np.abs(integers).max() > prod(primes) * ports.OVERFLOW:
                held[:] = np.nan
            slots[name] = held[:, :, :rows]
        return ports.read_outputs(self.parameters, slots, self.parameters.has_rows_in_runs)
