"""Native code for TFHE circuits, and the process in which Concrete makes and runs it."""

import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from hecompile.circuits.tfhe import worker
from hecompile.circuits.tfhe.instructions import FAILURE_PROBABILITY, LookupCircuit
from hecompile.circuits.tfhe.mlir import to_mlir
from hecompile.common.extras import needing
from hecompile.common.forking import ForkSafeLock
from hecompile.errors import ModelError, ResourceError

SECURITY_BITS = 128
_NEWEST_PYTHON = (3, 12)
WORKER_BYTES = 150_000_000
"""The memory of a worker that holds no keys."""


class ConcreteError(RuntimeError):
    """Concrete refused what it was given, or crashed on it."""


@dataclass(frozen=True)
class Compiled:
    description: str
    """Concrete's JSON for the keys and the ciphertexts, which is all that its client needs."""
    operations: float
    """The work of one run, as Concrete counts it."""
    failure_probability: float
    """For the lookup that is likeliest to fail."""
    files: Mapping[str, bytes]
    """The native code. It is never stored, so no program file can bring any."""


class Worker:
    """A `worker` process, which starts when first called and ends with this object.

    It is gone after an interrupted call, and in a forked child. The next call starts another.
    """

    def __init__(self) -> None:
        self._process: _Process | None = None
        self._lock = ForkSafeLock()

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.is_running

    def call(self, operation: str, *blobs: Any, **options: Any) -> tuple[Any, list[bytes]]:
        """One of the worker's operations. Any thread may call, and waits for its turn."""
        with self._lock:
            if self._process is None or not self._process.is_running:
                self._process = _Process()
            reply, made = self._process.exchange([operation, options], blobs)
        if "missing" in reply:
            _refuse_missing(reply["missing"])
        if "error" in reply:
            raise ConcreteError(reply["error"].strip().partition("\n")[0][:200])
        return reply["result"], made

    def stop(self) -> None:
        if self._process:
            self._process.stop()

    def compile(
        self, circuit: LookupCircuit, device: str = "cpu", like: str | None = None
    ) -> Compiled:
        """Choose parameters and generate native code. `like` describes keys that it has to use."""
        if device == "cuda":
            self._require_gpu()
        if shutil.which("ld") is None:
            raise ResourceError(
                "TFHE programs are linked with `ld`, which is missing; install binutils"
            )
        with _private_folder() as folder:
            try:
                (description, operations, failure_probability), _ = self.call(
                    "compile",
                    to_mlir(circuit).encode(),
                    folder=folder,
                    gpu=device == "cuda",
                    security=SECURITY_BITS,
                    p_error=FAILURE_PROBABILITY,
                    like=like if circuit.lookups else None,
                )
            except ConcreteError as error:
                cause = str(error).replace("NoParametersFound", "its sums grow too noisy")
                raise ModelError(
                    f"Concrete cannot build the circuit, with lookups of {circuit.lookup_bits} "
                    f"bits, for the {device}: {cause}"
                ) from error
            files = {path.name: path.read_bytes() for path in Path(folder, "code").iterdir()}
        return Compiled(description, operations, failure_probability, files)

    def load(self, compiled: Compiled, key: Any) -> None:
        """Make the worker ready to `run` this code with this evaluation key."""
        with _private_folder() as folder:
            for name, content in compiled.files.items():
                Path(folder, name).write_bytes(content)
            self.call("load", key, folder=folder)

    def _require_gpu(self) -> None:
        (is_gpu_build, has_gpu), _ = self.call("gpu_support")
        if not is_gpu_build:
            raise ResourceError(
                "a TFHE program runs on CUDA only with the GPU build of concrete-python, and this "
                "is the CPU build; install Zama's GPU wheel of the same version, or use "
                "--device cpu"
            )
        if not has_gpu:
            raise ResourceError(
                "Concrete finds no CUDA device; check the driver, or use --device cpu"
            )


def require_concrete() -> None:
    """Refuse at once, without importing it, if the extra `tfhe` is not installed."""
    if find_spec("concrete") is not None:
        return
    is_linux_x86 = (sys.platform, platform.machine()) == ("linux", "x86_64")
    if sys.version_info[:2] > _NEWEST_PYTHON or not (is_linux_x86 or sys.platform == "darwin"):
        raise ResourceError(
            "TFHE needs concrete-python, which exists for Python 3.11 and 3.12 on Linux x86-64 "
            f"and macOS, and this is Python {platform.python_version()} on {platform.system()} "
            f"{platform.machine()}; install hecompile's extra 'tfhe' on one of those"
        )
    _refuse_missing("concrete")


class _Process:
    def __init__(self) -> None:
        require_concrete()
        self._owner = os.getpid()
        self._link, theirs = socket.socketpair()
        self._link.settimeout(None)
        self._stream = self._link.makefile("rb")
        with theirs:
            # In a session of its own it gets no Ctrl-C from the terminal. We stop it ourselves.
            self._child = subprocess.Popen(
                [sys.executable, "-P", worker.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
                start_new_session=True,
            )
        self.stop = weakref.finalize(self, _stop, self._owner, self._child, self._link)

    @property
    def is_running(self) -> bool:
        return self._owner == os.getpid() and self._child.poll() is None

    def exchange(self, content: Any, blobs: Any) -> tuple[Any, list[bytes]]:
        try:
            worker.send(self._link, content, blobs)
            return worker.receive(self._stream)
        except (EOFError, ConnectionError) as error:
            status = self._child.wait()
            if -status in (signal.SIGKILL, signal.SIGTERM):
                raise ResourceError(
                    "Concrete's process was killed; if that was for want of memory, free some"
                ) from error
            raise ConcreteError(f"Concrete's process ended with status {status}") from error
        except BaseException:
            self.stop()
            raise


def _stop(owner: int, child: "subprocess.Popen[bytes]", link: socket.socket) -> None:
    link.close()
    if owner == os.getpid() and child.poll() is None:
        os.killpg(child.pid, signal.SIGKILL)  # with its linker, if one is at work
        child.wait()


def _private_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="hecompile-")


def _refuse_missing(package: str) -> NoReturn:
    with needing("tfhe"):
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
