"""Plain references for a device's kernels. The tests and `outcrop doctor` compare the two."""
