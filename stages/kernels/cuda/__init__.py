"""The CUDA device and its kernels. Only `device` needs the extras."""
