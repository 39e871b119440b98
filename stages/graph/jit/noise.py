"""Rows of noise that depend on a key and each row's name alone."""

import numpy as np
from numba import float32, int64

from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.rng import draw64, uniform


@kernel(int64, given(int64), float32[:, ::1])
def add_normal(key: int, names: np.ndarray, rows: np.ndarray) -> None:
    """Add noise of unit variance and nearly normal shape: the sum of a draw's four 16-bit quarters."""
    for row in range(rows.shape[0]):
        own = draw64(key, names[row])
        for column in range(rows.shape[1]):
            bits = np.int64(draw64(own, column))
            total = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48 & 0xFFFF)
            rows[row, column] += (total - 2 * 0xFFFF) * (3**0.5 / 0x10000)


@kernel(int64, given(int64), float32[:, ::1])
def add_uniform(key: int, names: np.ndarray, rows: np.ndarray) -> None:
    """Add noise that is uniform between -1 and 1."""
    for row in range(rows.shape[0]):
        own = draw64(key, names[row])
        for column in range(rows.shape[1]):
            rows[row, column] += 2 * uniform(own, column) - 1
