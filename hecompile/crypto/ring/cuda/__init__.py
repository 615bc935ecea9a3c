"""The device for NVIDIA GPUs. numba-cuda compiles its kernels, and CuPy drives the card."""
