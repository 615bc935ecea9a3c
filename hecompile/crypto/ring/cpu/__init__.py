"""The CPU device: numba kernels on explicit vectors."""
