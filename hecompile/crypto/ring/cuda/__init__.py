"""The CKKS kernels for NVIDIA GPUs. numba-cuda compiles them, and CuPy drives the card."""
