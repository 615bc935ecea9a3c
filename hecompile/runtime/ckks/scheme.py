"""CKKS behind the interface of `hecompile.runtime.scheme`."""

import threading
from typing import Any

import numpy as np

from hecompile.errors import OptionError
from hecompile.runtime.arrays import Arrays, Values
from hecompile.runtime.ckks import keys, randomness
from hecompile.runtime.ckks.check import check_circuit, check_parameters
from hecompile.runtime.ckks.circuit import Circuit, Parameters
from hecompile.runtime.ckks.cpu.device import CpuDevice
from hecompile.runtime.ckks.evaluator import Evaluator, Machine
from hecompile.runtime.ckks.simulator import simulate
from hecompile.runtime.records import Stored, restore


class Client:
    def __init__(self, parameters: Parameters) -> None:
        check_parameters(parameters)
        self._parameters = parameters

    @property
    def rows_per_chunk(self) -> int:
        return self._parameters.rows

    def describe(self) -> dict[str, Any]:
        ring = self._parameters.ring
        return {
            "security_bits": self._parameters.security,
            "ring_degree": ring.degree,
            "modulus_bits": ring.modulus_bits,
            "prime_bits": [prime.bit_length() for prime in ring.primes],
            "special_prime_bits": [prime.bit_length() for prime in ring.special],
            "switching_keys": len(self._parameters.keys),
            "public_key": self._parameters.public_key,
        }

    def make_secret(self) -> Arrays:
        return {"secret": randomness.ternary(self._parameters.ring.degree).astype(np.int8)}

    def key_holder(self, secret: Arrays) -> keys.KeyHolder:
        return keys.KeyHolder(self._parameters, secret)

    def public_encryptor(self, public_key: Arrays) -> keys.PublicEncryptor:
        return keys.PublicEncryptor(self._parameters, public_key)


class Server:
    def __init__(self, circuit: Circuit) -> None:
        check_circuit(circuit)
        self._circuit, self._lock = circuit, threading.Lock()
        self._machines: dict[tuple[str, int], Machine] = {}

    def simulate(self, inputs: Values) -> Values:
        return simulate(self._circuit, inputs)

    def evaluator(self, key: Arrays, device: str, threads: int) -> Evaluator:
        if device != "cpu":
            raise OptionError(f"unknown device {device!r}")
        with self._lock:
            if (device, threads) not in self._machines:
                self._machines[device, threads] = Machine(self._circuit, CpuDevice(threads))
            return Evaluator(self._machines[device, threads], key)


def load_client(stored: Stored) -> Client:
    return Client(restore(Parameters, stored))


def load_server(stored: Stored) -> Server:
    return Server(restore(Circuit, stored))
