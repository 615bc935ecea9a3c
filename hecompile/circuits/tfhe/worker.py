"""The script that runs Concrete, in a process of its own. `native.Worker` starts it.

Concrete cannot share a process with its caller. It answers Ctrl-C with SIGKILL, replaces the exit
status with 0, trusts a cache that it finds in TMPDIR, and hands paths to a shell unquoted. Only
its compiler bindings are used: its Python front end imports torch, and saves pickles.

A message is a line of JSON and then some byte strings, on a socket that is the standard input.
"""

import ctypes
import json
import os
import socket
import warnings
from collections.abc import Sequence
from contextlib import chdir, suppress
from pathlib import Path
from typing import IO, Any

FUNCTION = "main"

_Reply = tuple[Any, Sequence[bytes]]


def send(link: socket.socket, content: Any, blobs: Sequence[Any]) -> None:
    sizes = [memoryview(blob).nbytes for blob in blobs]
    for part in (json.dumps([content, sizes]).encode() + b"\n", *blobs):
        link.sendall(part)


def receive(stream: IO[bytes]) -> tuple[Any, list[bytes]]:
    if not (line := stream.readline()).endswith(b"\n"):
        raise EOFError
    content, sizes = json.loads(line)
    blobs = [stream.read(size) for size in sizes]
    if list(map(len, blobs)) != sizes:
        raise EOFError
    return content, blobs


class _Operations:
    """What the caller may ask for. Each method takes the message's byte strings and options."""

    def __init__(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*pkg_resources")
            from concrete import compiler
        self._concrete = compiler
        self._runtime = ctypes.CDLL(compiler.lookup_runtime_lib())

    def gpu_support(self) -> _Reply:
        is_gpu_build = self._concrete.check_gpu_enabled()
        return [is_gpu_build, is_gpu_build and self._concrete.check_gpu_available()], []

    def compile(
        self, mlir: bytes, folder: str, gpu: bool, security: int, p_error: float, like: str | None
    ) -> _Reply:
        """Choose parameters, as in the description `like` if given, and put code in `folder`."""
        concrete = self._concrete
        options = concrete.CompilationOptions(concrete.Backend.GPU if gpu else concrete.Backend.CPU)
        options.set_security_level(security)
        options.set_p_error(p_error)
        options.set_global_p_error(1.0)
        options.set_optimizer_strategy(concrete.OptimizerStrategy.DAG_MULTI)
        options.set_enable_tlu_fusing(False)
        options.set_loop_parallelize(True)
        options.set_compress_evaluation_keys(True)
        options.set_compress_input_ciphertexts(True)
        # Concrete's cost model overlooks that wider keys no longer stream from memory fast enough.
        narrow = concrete.RangeRestriction()
        for dimension in (1, 2):
            narrow.add_available_glwe_dimension(dimension)
        options.set_range_restriction(narrow)
        if like is not None:
            options.set_keyset_restriction(self._info(like).get_keyset_info().get_restriction())

        # The linker's command line gets only relative paths, in which the shell finds no space.
        os.environ["TMPDIR"] = folder
        runtime = Path(concrete.lookup_runtime_lib())
        Path(folder, "lib").symlink_to(runtime.parent)
        with chdir(folder):
            compiler = concrete.Compiler("code", f"lib/{runtime.name}", generate_static_lib=False)
            built = compiler.compile(mlir.decode(), options)
            feedback = built.get_program_compilation_feedback()
            description = built.get_program_info().serialize().decode()
        return [description, feedback.complexity, feedback.p_error], []

    def load(self, key: bytes, folder: str) -> _Reply:
        self._program = self._concrete.ServerProgram(self._concrete.Library(folder), False)
        self._key = self._concrete.ServerKeyset.deserialize(key)
        return None, []

    def run(self, *inputs: bytes, threads: int) -> _Reply:
        """Returns the number of threads that OpenMP had, and the encrypted results."""
        self._runtime.omp_set_num_threads(threads)
        arguments = list(map(self._concrete.TransportValue.deserialize, inputs))
        results = self._program.get_server_circuit(FUNCTION).call(arguments, self._key)
        return self._runtime.omp_get_max_threads(), [result.serialize() for result in results]

    def make_secrets(self, description: str) -> _Reply:
        secrets = self._keyset(description, []).get_client_keys().get_secret_keys()
        return None, [secret.serialize() for secret in secrets]

    def make_evaluation_key(self, *secrets: bytes, description: str) -> _Reply:
        return None, [self._keyset(description, secrets).get_server_keys().serialize()]

    def encrypt(self, integers: bytes, *secrets: bytes, description: str, position: int) -> _Reply:
        import numpy as np

        value = self._concrete.Value(np.frombuffer(integers, np.int64).copy())
        return None, [self._client(description, secrets).prepare_input(value, position).serialize()]

    def decrypt(self, *blobs: bytes, description: str, results: int) -> _Reply:
        """`blobs` are the encrypted results, and then the secrets."""
        client = self._client(description, blobs[results:])
        values = enumerate(map(self._concrete.TransportValue.deserialize, blobs[:results]))
        return [client.process_output(v, at).to_py_val().tolist() for at, v in values], []

    def _info(self, description: str) -> Any:
        return self._concrete.ProgramInfo.deserialize(description.encode())

    def _keyset(self, description: str, secrets: Sequence[bytes]) -> Any:
        """Given no seed, Concrete draws its randomness from the system."""
        info = self._info(description)
        kinds = zip(secrets, info.get_keyset_info().secret_keys(), strict=False)
        known = {at: self._concrete.LweSecretKey.deserialize(*key) for at, key in enumerate(kinds)}
        return self._concrete.Keyset(info, None, initial_lwe_secret_keys=known)

    def _client(self, description: str, secrets: Sequence[bytes]) -> Any:
        info, keys = self._info(description), self._keyset(description, secrets)
        program = self._concrete.ClientProgram.create_encrypted(info, keys)
        return program.get_client_circuit(FUNCTION)


def _serve(link: socket.socket, stream: IO[bytes], operations: _Operations) -> None:
    (operation, options), blobs = receive(stream)
    try:
        result, made = getattr(operations, operation)(*blobs, **options)
    except (RuntimeError, ValueError) as error:
        send(link, {"error": str(error)}, [])
    else:
        send(link, {"result": result}, made)


def _main() -> None:
    link = socket.socket(fileno=0)
    stream = link.makefile("rb")
    try:
        operations = _Operations()
    except ModuleNotFoundError as error:
        receive(stream)
        return send(link, {"missing": error.name}, [])
    while True:
        _serve(link, stream, operations)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # The caller has gone.
        _main()
