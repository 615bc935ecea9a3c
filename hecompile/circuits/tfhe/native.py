"""The one door to Concrete, with the cures for its habits.

Only its compiler bindings are used. Its Python front end would import torch, and saves programs
as native code or pickles.
"""

import atexit
import ctypes
import os
import shutil
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from hecompile.circuits.tfhe.instructions import FAILURE_PROBABILITY, Circuit
from hecompile.circuits.tfhe.mlir import FUNCTION, to_mlir
from hecompile.common.extras import needing
from hecompile.errors import ModelError, ResourceError

SECURITY_BITS = 128

_compiling = threading.Lock()


@cache
def concrete() -> Any:
    with needing("tfhe"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*pkg_resources")
        from concrete import compiler
    # Once a circuit has run, this hook would replace every exit status with 0.
    atexit.unregister(compiler._terminate_df_parallelization)
    return compiler


@dataclass(frozen=True)
class Compiled:
    description: str
    """Concrete's JSON for the keys and the ciphertexts, which is all that its client needs."""
    feedback: Any
    program: Any
    """Keeps the native code loaded."""

    def call(self, arguments: list[Any], keys: Any, threads: int) -> list[Any]:
        # OpenMP keeps this number for each calling thread.
        _runtime().omp_set_num_threads(threads)
        return list(self.program.get_server_circuit(FUNCTION).call(arguments, keys))


def compile_circuit(circuit: Circuit, device: str = "cpu", like: str | None = None) -> Compiled:
    """Choose parameters and generate native code. `like` describes keys that it has to use."""
    library = concrete()
    if device == "cuda":
        _require_gpu()
    if shutil.which("ld") is None:
        raise ResourceError(
            "TFHE programs are linked with `ld`, which is missing; install binutils"
        )
    options = library.CompilationOptions(
        library.Backend.GPU if device == "cuda" else library.Backend.CPU
    )
    options.set_security_level(SECURITY_BITS)
    options.set_p_error(FAILURE_PROBABILITY)
    options.set_global_p_error(1.0)
    options.set_optimizer_strategy(library.OptimizerStrategy.DAG_MULTI)
    options.set_enable_tlu_fusing(False)
    options.set_loop_parallelize(True)
    options.set_compress_evaluation_keys(True)
    options.set_compress_input_ciphertexts(True)
    # Concrete's cost model overlooks that wider keys no longer stream from memory fast enough.
    narrow = library.RangeRestriction()
    for dimension in (1, 2):
        narrow.add_available_glwe_dimension(dimension)
    options.set_range_restriction(narrow)
    if like is not None and circuit.lookups:
        options.set_keyset_restriction(program_info(like).get_keyset_info().get_restriction())
    with _scratch_folder() as folder:
        compiler = library.Compiler(folder, library.lookup_runtime_lib(), generate_static_lib=False)
        try:
            built = compiler.compile(to_mlir(circuit), options)
        except RuntimeError as error:
            raise ModelError(
                f"Concrete cannot build this circuit for the {device} ({str(error)[:200].strip()})"
                "; raise --tolerance, or use --backend ckks"
            ) from error
        description = built.get_program_info().serialize().decode()
        feedback = built.get_program_compilation_feedback()
        return Compiled(description, feedback, library.ServerProgram(built, False))


def program_info(description: str) -> Any:
    return concrete().ProgramInfo.deserialize(description.encode())


def _require_gpu() -> None:
    if not concrete().check_gpu_enabled():
        raise ResourceError(
            "a TFHE program runs on CUDA only with the GPU build of concrete-python, and this is "
            "the CPU build; install Zama's GPU wheel of the same version, or use --device cpu"
        )
    if not concrete().check_gpu_available():
        raise ResourceError("Concrete finds no CUDA device; check the driver, or use --device cpu")


@cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL(concrete().lookup_runtime_lib())


@contextmanager
def _scratch_folder() -> Iterator[str]:
    """A private folder that is also TMPDIR.

    Concrete's optimizer would otherwise leave a cache in the shared one, and trust what it finds.
    """
    with _compiling, tempfile.TemporaryDirectory(prefix="hecompile-") as folder:
        before = os.environ.get("TMPDIR")
        os.environ["TMPDIR"] = folder
        try:
            yield folder
        finally:
            if before is None:
                del os.environ["TMPDIR"]
            else:
                os.environ["TMPDIR"] = before
