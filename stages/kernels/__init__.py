"""The `Device` boundary, with an implementation for the CPU and one for CUDA."""
