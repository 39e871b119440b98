"""The memory budget, and the buffers, direct I/O and transfers that keep work within it."""
