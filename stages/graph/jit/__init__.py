"""What numba kernels are written with: decorators, intrinsics and the random number generator."""
