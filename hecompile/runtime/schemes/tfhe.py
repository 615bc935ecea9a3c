"""TFHE for `Client` and `Server`. A chunk is one row, and each value is its own ciphertext."""

import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from hecompile.circuits.tfhe import native
from hecompile.circuits.tfhe.instructions import LookupCircuit
from hecompile.circuits.tfhe.listing import listing
from hecompile.circuits.tfhe.parameters import SEEDED_WORDS, Parameters
from hecompile.circuits.tfhe.ports import Ports
from hecompile.circuits.tfhe.simulator import simulate
from hecompile.common.arrays import Arrays, Floats, Indices, Values
from hecompile.common.forking import ForkSafeLock
from hecompile.common.resources import available_memory
from hecompile.errors import FileError, InputError, OptionError, ResourceError
from hecompile.runtime.formats.records import Stored, restore
from hecompile.runtime.schemes.protocol import MemoryNeeds

SEEDED_BYTES = 8 * SEEDED_WORDS
_MOST_FRAMING_BYTES = 4096


@dataclass(frozen=True)
class ClientRecord:
    """What client.hec holds: the ports, and Concrete's description of keys and ciphertexts."""

    ports: Ports
    description: str

    @classmethod
    def of(cls, server: "ServerRecord") -> "ClientRecord":
        """The client encrypts whole inputs, and does not learn which elements are read."""
        ports = server.circuit.ports
        return cls(ports, Parameters(server.description).with_input_sizes(ports.input_sizes))


@dataclass(frozen=True)
class ServerRecord:
    """What server.hec holds. It is only integers: the server generates its native code anew."""

    circuit: LookupCircuit
    description: str


def load_client(stored: Stored) -> "TfheClient":
    return TfheClient(restore(ClientRecord, stored))


def load_server(stored: Stored) -> "TfheServer":
    return TfheServer(restore(ServerRecord, stored))


class TfheClient:
    rows_per_chunk = 1

    def __init__(self, record: ClientRecord) -> None:
        self.ports, self.description = record.ports, record.description
        self.parameters = Parameters(record.description, record.ports)
        self._worker = native.Worker()

    def describe(self) -> dict[str, Any]:
        return {"security_bits": native.SECURITY_BITS, **self.parameters.summary()}

    def key_parameters(self) -> Any:
        return self.parameters.keyset()

    def make_secret(self) -> Arrays:
        secrets = _make_secrets(self._worker, self.parameters)
        return {str(number): _array(secret) for number, secret in enumerate(secrets)}

    def key_holder(self, secret: Arrays) -> "_KeyHolder":
        return _KeyHolder(self, self._worker, secret)

    def public_encryptor(self, public_key: Arrays) -> NoReturn:
        _refuse_public_key()


class _KeyHolder:
    def __init__(self, client: TfheClient, worker: native.Worker, secret: Arrays) -> None:
        self._client, self._worker = client, worker
        with _reading("the secret key"):
            self._secrets = [
                _content(secret[str(number)], 8 * dimension).tobytes()
                for number, dimension in enumerate(client.parameters.dimensions)
            ]

    def evaluation_key(self) -> Iterator[tuple[str, NDArray[Any]]]:
        _require_memory(5 * self._client.parameters.key_bytes, "making the keys")
        with _reading("the secret key"):
            _, (key,) = self._worker.call(
                "make_evaluation_key", *self._secrets, description=self._client.description
            )
        yield "keys", _array(key)

    def public_key(self) -> NoReturn:
        _refuse_public_key()

    def encrypt(self, name: str, rows: Floats) -> Arrays:
        inputs = self._client.ports.inputs
        position = [port.name for port in inputs].index(name)
        (integers,), inside = inputs[position].integers(rows)
        if not inside.all():
            raise InputError(
                f"a row of {name!r} is outside the compiled range; compile with a wider "
                "--input-range"
            )
        with _reading("the secret key"):
            message = _encrypt(
                self._worker, self._client.parameters, self._secrets, position, integers
            )
        return {"ciphertexts": _payload(message, len(integers))}

    def decrypt(self, response: Arrays, rows: int) -> Values:
        parameters = self._client.parameters
        with _reading("the response"):
            sent = [_content(response[str(at)], n) for at, n in enumerate(parameters.output_bytes)]
            results, _ = self._worker.call(
                "decrypt",
                *sent,
                *self._secrets,
                description=parameters.without_evaluation_keys(),
                results=len(sent),
            )
        return self._client.ports.decode([np.array([result], np.int64) for result in results])


@dataclass(frozen=True)
class _NativeProgram:
    """What the evaluators of one circuit on one device share."""

    compiled: native.Compiled
    blank_messages: list[NDArray[np.uint8]]
    """Concrete's own framing for each argument, so that it never parses a client's."""


class TfheServer:
    def __init__(self, record: ServerRecord) -> None:
        self.circuit, self._description = record.circuit, record.description
        self.parameters = Parameters(record.description)
        self._programs: dict[str, _NativeProgram] = {}
        self._compiling = ForkSafeLock()

    def simulate(self, inputs: Values) -> Values:
        return simulate(self.circuit, inputs)

    def listing(self) -> Iterator[str]:
        return listing(self.circuit)

    def memory_needs(self, device: str) -> MemoryNeeds:
        held = _evaluator_bytes(self.parameters)
        working = memory_bytes(self.circuit, self.parameters) - held
        return MemoryNeeds(working, held, available_memory())

    def evaluator(self, key: Arrays, device: str, threads: int) -> "_Evaluator":
        _require_memory(memory_bytes(self.circuit, self.parameters), "running this program")
        with _reading("the evaluation key"):
            content = _content(key["keys"], self.parameters.key_bytes)
        worker = native.Worker()
        with self._compiling:
            if device not in self._programs:
                self._programs[device] = self._compile(worker, device)
        return _Evaluator(self.circuit, self._programs[device], worker, content, threads)

    def _compile(self, worker: native.Worker, device: str) -> _NativeProgram:
        with _reading("the program"):
            compiled = worker.compile(self.circuit, device, like=self._description)
        if compiled.description != self._description:
            raise FileError(
                "this Concrete chooses other parameters than the program holds; compile the model "
                "again with the same concrete-python as the server's"
            )
        secrets, reads = _make_secrets(worker, self.parameters), self.circuit.read_elements
        blanks = [_encrypt(worker, self.parameters, secrets, i, 0 * r) for i, r in enumerate(reads)]
        return _NativeProgram(compiled, blanks)


class _Evaluator:
    """One client's key, in a worker of its own: a key that crashes Concrete harms no other."""

    def __init__(
        self,
        circuit: LookupCircuit,
        program: _NativeProgram,
        worker: native.Worker,
        key: NDArray[Any],
        threads: int,
    ) -> None:
        self._circuit, self._program, self._threads = circuit, program, threads
        self._worker, self._key = worker, key
        self._running = ForkSafeLock()
        self._load()

    def run(self, inputs: Mapping[str, Arrays], final: bool = False) -> Arrays:
        circuit, messages = self._circuit, [blank.copy() for blank in self._program.blank_messages]
        arguments = zip(circuit.ports.inputs, circuit.read_elements, messages, strict=True)
        with _reading("the request"), self._running:
            for port, read, message in arguments:
                sent = inputs[port.name]["ciphertexts"].view(np.uint8)
                _payload(message, len(read))[:] = sent.reshape(len(port.low), SEEDED_BYTES)[read]
            if not self._worker.is_running:
                self._load()
            _, results = self._worker.call("run", *messages, threads=self._threads)
        return {str(at): _array(result) for at, result in enumerate(results)}

    def _load(self) -> None:
        try:
            with _reading("the evaluation key"):
                self._worker.load(self._program.compiled, self._key)
        except BaseException:
            self._worker.stop()
            raise


def memory_bytes(circuit: LookupCircuit, parameters: Parameters) -> int:
    """One evaluator, and for a run its key once more, transformed, and copies of every wire."""
    wires = sum(map(len, circuit.read_elements)) + sum(step.size for step in circuit.steps)
    running = parameters.expanded_key_bytes + 3 * wires * parameters.ciphertext_bytes
    return _evaluator_bytes(parameters) + running


def _evaluator_bytes(parameters: Parameters) -> int:
    """A worker, and the key: as sent, in both processes, and expanded."""
    return native.WORKER_BYTES + 2 * parameters.key_bytes + parameters.expanded_key_bytes


def _require_memory(needed: int, purpose: str) -> None:
    if needed > (free := available_memory()):
        raise ResourceError(
            f"{purpose} takes about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are "
            "free; use a larger machine, or compile with a larger --tolerance"
        )


def _make_secrets(worker: native.Worker, parameters: Parameters) -> list[bytes]:
    with _reading("the program"):
        return worker.call("make_secrets", description=parameters.without_evaluation_keys())[1]


def _encrypt(
    worker: native.Worker,
    parameters: Parameters,
    secrets: list[bytes],
    position: int,
    integers: Indices,
) -> NDArray[np.uint8]:
    """Concrete's message for the argument at `position`."""
    description, content = parameters.without_evaluation_keys(), integers.astype(np.int64)
    _, made = worker.call("encrypt", content, *secrets, description=description, position=position)
    return _array(made[0])


def _array(message: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(message, np.uint8)


def _payload(message: NDArray[np.uint8], count: int) -> NDArray[np.uint8]:
    """The ciphertexts in a Cap'n Proto message, which follow the pointer to that many bytes."""
    size = count * SEEDED_BYTES
    pointer = struct.pack("<II", 1, size << 3 | 2)
    start = message.tobytes().index(pointer) + len(pointer)
    return message[start : start + size].reshape(count, SEEDED_BYTES)


def _content(array: NDArray[Any], payload_bytes: int) -> NDArray[Any]:
    """A serialized message from a file, if its size is that of such a payload and its framing."""
    if not 0 <= array.nbytes - payload_bytes <= _MOST_FRAMING_BYTES:
        raise ValueError(f"{array.nbytes} bytes where about {payload_bytes} belong")
    return np.ascontiguousarray(array)


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, native.ConcreteError, ValueError) as error:
        raise FileError(f"{what} is malformed ({error}); make it again") from error


def _refuse_public_key() -> NoReturn:
    raise OptionError("TFHE programs have no public key; compile with --backend ckks")
