"""CKKS behind the interface of `hecompile.runtime.schemes.protocol`."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hecompile.circuits.ckks.evaluator import Evaluator
from hecompile.circuits.ckks.instructions import Circuit, Parameters
from hecompile.circuits.ckks.machine import Machine
from hecompile.circuits.ckks.simulator import simulate
from hecompile.circuits.ckks.verify import check_circuit, check_parameters
from hecompile.common.arrays import Arrays, Values
from hecompile.crypto.ring.cpu.device import CpuDevice
from hecompile.crypto.ring.cuda.detect import find_cuda
from hecompile.crypto.rlwe import keys
from hecompile.crypto.rlwe import sampling as randomness
from hecompile.errors import OptionError
from hecompile.runtime.formats.records import Stored, restore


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
        self.circuit, self._lock = circuit, threading.Lock()
        self._evaluators: dict[tuple[str, int], Callable[[Arrays], Evaluator]] = {}

    def simulate(self, inputs: Values) -> Values:
        return simulate(self.circuit, inputs)

    def evaluator(self, key: Arrays, device: str, threads: int) -> Evaluator:
        with self._lock:
            if (device, threads) not in self._evaluators:
                self._evaluators[device, threads] = _evaluators(self.circuit, device, threads)
            return self._evaluators[device, threads](key)


def _evaluators(circuit: Circuit, device: str, threads: int) -> Callable[[Arrays], Evaluator]:
    """Makes an evaluator for each key, all on one machine."""
    if device == "cpu":
        return partial(Evaluator, Machine(circuit, CpuDevice(threads)))
    if device != "cuda":
        raise OptionError(f"unknown device {device!r}")
    cuda = find_cuda()
    from hecompile.circuits.ckks.gpu_evaluator import CudaEvaluator, cuda_machine

    return partial(CudaEvaluator, cuda_machine(circuit, cuda, threads))


def load_client(stored: Stored) -> Client:
    return Client(restore(Parameters, stored))


def load_server(stored: Stored) -> Server:
    return Server(restore(Circuit, stored))
