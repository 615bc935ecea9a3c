"""From a kernel to PTX, and on to one architecture's machine code, which is kept on disk."""

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import Any

import numba_cuda
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda
from numba.cuda import types

from hecompile.common import kernel_cache
from hecompile.common.progress import announce
from hecompile.crypto.ring import modular
from hecompile.crypto.ring.cpu import simd  # tells numba that `modular.fma` is LLVM's
from hecompile.crypto.ring.cuda.kernel import MOST_THREADS, Array, Kernel, Parameter


def _numba_type(kind: Parameter) -> Any:
    if isinstance(kind, Array):
        return types.Array(getattr(types, kind.element.__name__), kind.dimensions, "A")
    return types.int64 if kind is int else types.float64


def ptx(kernel: Kernel, architecture: int) -> str:
    """A kernel as PTX, under its own name. `architecture` is 90 for sm_90."""
    signature = tuple(map(_numba_type, kernel.parameters))
    text: str = cuda.compile_ptx(
        kernel.function, signature, cc=divmod(architecture, 10), launch_bounds=(MOST_THREADS, 2)
    )[0]
    (mangled,) = re.findall(r"\.entry (\w+)", text)
    return text.replace(mangled, kernel.name)


def assemble(text: str, architecture: int) -> bytes:
    """PTX as machine code. A driver would refuse newer PTX, and might fuse a product and a sum."""
    options = LinkerOptions(arch=f"sm_{architecture}", ptxas_options="--fmad=false")
    return bytes(Linker(ObjectCode.from_ptx(text.encode()), options=options).link("cubin").code)


@cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    sources += [Path(modular.__file__), Path(simd.__file__)]
    text = b"".join(source.read_bytes() for source in sources)
    return hashlib.sha256(text + numba_cuda.__version__.encode()).hexdigest()[:16]


def machine_code(kernel: Kernel, architecture: int) -> bytes:
    name = kernel_cache.entry_name(kernel.name, (_source_digest(), architecture))
    if code := kernel_cache.load(name):
        return code
    announce("Compiling kernels for this GPU (first run only)")
    code = assemble(ptx(kernel, architecture), architecture)
    kernel_cache.save(name, code)
    return code
