"""TFHE for `Client` and `Server`. A chunk is one row, and each value is its own ciphertext."""

import struct
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import psutil
from numpy.typing import NDArray

from hecompile.circuits.tfhe import native
from hecompile.circuits.tfhe.instructions import Circuit, Ports
from hecompile.circuits.tfhe.mlir import FUNCTION
from hecompile.circuits.tfhe.parameters import Parameters
from hecompile.circuits.tfhe.simulator import simulate
from hecompile.common.arrays import Arrays, Floats, Indices, Values
from hecompile.errors import FileError, InputError, OptionError, ResourceError
from hecompile.runtime.formats.records import Stored, restore

SEEDED_BYTES = 24
"""An input ciphertext: the seed of its mask, and its body."""
_MOST_FRAMING_BYTES = 4096


@dataclass(frozen=True)
class ClientRecord:
    ports: Ports
    description: str

    @classmethod
    def of(cls, server: "ServerRecord") -> "ClientRecord":
        """The client encrypts whole inputs, and does not learn which elements are read."""
        ports = server.circuit.ports
        sizes = [len(port.low) for port in ports.entries]
        return cls(ports, Parameters(server.description).with_input_sizes(sizes))


@dataclass(frozen=True)
class ServerRecord:
    """Integers only: the server generates its native code anew."""

    circuit: Circuit
    description: str


def load_client(stored: Stored) -> "TfheClient":
    return TfheClient(restore(ClientRecord, stored))


def load_server(stored: Stored) -> "TfheServer":
    return TfheServer(restore(ServerRecord, stored))


class TfheClient:
    rows_per_chunk = 1

    def __init__(self, record: ClientRecord) -> None:
        self.ports, self.description = record.ports, record.description
        self.parameters = Parameters(record.description)

    def describe(self) -> dict[str, Any]:
        return {"security_bits": native.SECURITY_BITS, **self.parameters.summary()}

    def make_secret(self) -> Arrays:
        keys = self.keyset(self.parameters.without_evaluation_keys(), {})
        secrets = keys.get_client_keys().get_secret_keys()
        return {str(number): _array(secret) for number, secret in enumerate(secrets)}

    def key_holder(self, secret: Arrays) -> "_KeyHolder":
        return _KeyHolder(self, secret)

    def public_encryptor(self, public_key: Arrays) -> NoReturn:
        _refuse_public_key()

    def keyset(self, description: str, secrets: dict[int, Any]) -> Any:
        """Given no seed, Concrete draws its randomness from the system."""
        with _reading("the program"):
            info = native.program_info(description)
        return native.concrete().Keyset(info, None, initial_lwe_secret_keys=secrets)


class _KeyHolder:
    def __init__(self, client: TfheClient, secret: Arrays) -> None:
        library = native.concrete()
        self._client = client
        with _reading("the secret key"):
            self._info = native.program_info(client.description)
            self._secrets = {
                number: library.LweSecretKey.deserialize(
                    _content(secret[str(number)], 8 * key.dimension()), key
                )
                for number, key in enumerate(self._info.get_keyset_info().secret_keys())
            }
        self._keys = client.keyset(client.parameters.without_evaluation_keys(), self._secrets)

    def evaluation_key(self) -> Iterator[tuple[str, NDArray[Any]]]:
        _require_memory(4 * self._client.parameters.key_bytes, "making the keys")
        keys = self._client.keyset(self._client.description, self._secrets)
        yield "keys", _array(keys.get_server_keys())

    def public_key(self) -> NoReturn:
        _refuse_public_key()

    def encrypt(self, name: str, rows: Floats) -> Arrays:
        entries = self._client.ports.entries
        position = [port.name for port in entries].index(name)
        (integers,), inside = entries[position].integers(rows)
        if not inside.all():
            raise InputError(
                f"a row of {name!r} is outside the compiled range; compile with a wider "
                "--input-range"
            )
        return {"ciphertexts": _payload(self.message(position, integers), len(integers))}

    def message(self, position: int, integers: Indices) -> NDArray[np.uint8]:
        value = native.concrete().Value(integers)
        return _array(self._circuit().prepare_input(value, position))

    def decrypt(self, response: Arrays, rows: int) -> Values:
        circuit = self._circuit()
        with _reading("the response"):
            results = [
                circuit.process_output(_ciphertexts(response[str(at)], size), at).to_py_val()
                for at, size in enumerate(self._client.parameters.output_bytes)
            ]
            return self._client.ports.outputs([r.astype(np.int64)[None] for r in results])

    def _circuit(self) -> Any:
        """A new one for each use, as its random generator is not made for several threads."""
        program = native.concrete().ClientProgram.create_encrypted(self._info, self._keys)
        return program.get_client_circuit(FUNCTION)


class TfheServer:
    def __init__(self, record: ServerRecord) -> None:
        self.circuit, self._description = record.circuit, record.description
        self.parameters = Parameters(record.description)
        self._compiled: dict[str, native.Compiled] = {}
        self._compiling = threading.Lock()

    def simulate(self, inputs: Values) -> Values:
        return simulate(self.circuit, inputs)

    def evaluator(self, key: Arrays, device: str, threads: int) -> "_Evaluator":
        with self._compiling:
            if device not in self._compiled:
                self._compiled[device] = self._compile(device)
        _require_memory(memory_bytes(self.circuit, self.parameters), "running this program")
        return _Evaluator(self, self._compiled[device], key, threads)

    @cached_property
    def blank_messages(self) -> list[NDArray[np.uint8]]:
        """Concrete's own framing for each argument, so that it never parses a client's."""
        client = TfheClient(ClientRecord(self.circuit.ports, self._description))
        holder = client.key_holder(client.make_secret())
        return [holder.message(at, 0 * read) for at, read in enumerate(self.circuit.read_elements)]

    def _compile(self, device: str) -> native.Compiled:
        with _reading("the program"):
            compiled = native.compile_circuit(self.circuit, device, like=self._description)
        if compiled.description != self._description:
            raise FileError(
                "this Concrete chooses other parameters than the program holds; compile the model "
                "again with the same concrete-python as the server's"
            )
        return compiled


class _Evaluator:
    def __init__(
        self, server: TfheServer, compiled: native.Compiled, key: Arrays, threads: int
    ) -> None:
        self._server, self._compiled, self._threads = server, compiled, threads
        with _reading("the evaluation key"):
            content = _content(key["keys"], server.parameters.key_bytes)
            self._keys = native.concrete().ServerKeyset.deserialize(content)
        # Each call holds a transformed copy of the keys, and uses all the threads it may.
        self._running = threading.Lock()

    def run(self, inputs: Mapping[str, Arrays], final: bool = False) -> Arrays:
        circuit, arguments = self._server.circuit, []
        with _reading("the request"), self._running:
            for port, read, blank in zip(
                circuit.ports.entries,
                circuit.read_elements,
                self._server.blank_messages,
                strict=True,
            ):
                sent = inputs[port.name]["ciphertexts"].view(np.uint8)
                message = blank.copy()
                _payload(message, len(read))[:] = sent.reshape(len(port.low), SEEDED_BYTES)[read]
                arguments.append(native.concrete().TransportValue.deserialize(message.tobytes()))
            results = self._compiled.call(arguments, self._keys, self._threads)
        return {str(at): _array(result) for at, result in enumerate(results)}


def memory_bytes(circuit: Circuit, parameters: Parameters) -> int:
    """The keys as sent, expanded and transformed, and a few copies of every wire."""
    wires = sum(map(len, circuit.read_elements)) + sum(step.size for step in circuit.steps)
    keys = 2 * parameters.key_bytes + 2 * parameters.expanded_key_bytes
    return keys + 3 * wires * parameters.ciphertext_bytes


def _require_memory(needed: int, purpose: str) -> None:
    if needed > (free := psutil.virtual_memory().available):
        raise ResourceError(
            f"{purpose} takes about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are "
            "free; use a larger machine, or compile with a larger --tolerance"
        )


def _array(serializable: Any) -> NDArray[np.uint8]:
    return np.frombuffer(serializable.serialize(), np.uint8)


def _payload(message: NDArray[np.uint8], count: int) -> NDArray[np.uint8]:
    """The ciphertexts in a Cap'n Proto message, which follow the pointer to that many bytes."""
    size = count * SEEDED_BYTES
    pointer = struct.pack("<II", 1, size << 3 | 2)
    start = message.tobytes().index(pointer) + len(pointer)
    return message[start : start + size].reshape(count, SEEDED_BYTES)


def _content(array: NDArray[Any], payload_bytes: int) -> bytes:
    if not 0 <= array.nbytes - payload_bytes <= _MOST_FRAMING_BYTES:
        raise ValueError(f"{array.nbytes} bytes where about {payload_bytes} belong")
    return array.tobytes()


def _ciphertexts(array: NDArray[Any], payload_bytes: int) -> Any:
    return native.concrete().TransportValue.deserialize(_content(array, payload_bytes))


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise FileError(f"{what} is malformed ({cause}); make it again") from error


def _refuse_public_key() -> NoReturn:
    raise OptionError("TFHE programs have no public key; compile with --backend ckks")
