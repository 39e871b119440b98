"""The CPU device and its numba kernels."""
