"""The memory budget, and the buffers, direct I/O and prefetch that keep work within it."""
