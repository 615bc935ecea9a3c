"""The CPU device: numba kernels on explicit vectors, and the threads and memory that they use."""
