"""Whether this machine can use a GPU, and if not, what it lacks. Needs none of the extra."""

from importlib import import_module
from typing import Any

from hecompile.common.extras import install_command, needing
from hecompile.errors import ResourceError

_OLDEST_DRIVER = 12000  # CUDA 12.0
_OLDEST_ARCHITECTURE = 70


def find_cuda() -> Any:
    """The module `cupy.cuda`, ready for `Card`."""
    with needing("cuda"):
        import_module("numba_cuda")  # without it, `numba.cuda` is an older compiler
        cuda, pathfinder = import_module("cupy").cuda, import_module("cuda.pathfinder")
    _check_hardware(cuda)
    try:
        for library in ("cublas", "nvvm", "nvJitLink"):
            pathfinder.load_nvidia_dynamic_lib(library)  # CuPy 13 does not look in wheels itself
    except pathfinder.DynamicLibNotFoundError as error:
        raise ResourceError(
            f"this needs NVIDIA's library {library!r}, from hecompile's extra 'cuda'; install it "
            f"with: {install_command('cuda')}"
        ) from error
    return cuda


def _check_hardware(cuda: Any) -> None:
    version = cuda.runtime.driverGetVersion()
    if version < _OLDEST_DRIVER:
        found = f"only supports CUDA {version // 1000}" if version else "is not installed"
        raise ResourceError(
            f"the NVIDIA driver {found}; install one for CUDA 12 or later (in a container, also "
            "pass --gpus all), or use --device cpu"
        )
    try:
        cuda.runtime.getDeviceCount()  # raises if there is none
    except cuda.runtime.CUDARuntimeError as error:
        raise ResourceError(
            f"the NVIDIA driver finds no GPU ({error}); check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or use --device cpu"
        ) from error
    if (architecture := int(cuda.Device(0).compute_capability)) < _OLDEST_ARCHITECTURE:
        raise ResourceError(
            f"the GPU has compute capability {architecture / 10}, and {_OLDEST_ARCHITECTURE / 10} "
            "is needed; choose another with CUDA_VISIBLE_DEVICES, or use --device cpu"
        )
