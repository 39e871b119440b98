"""Row-wise kernels: bias, ReLU and dropout in one vectorised pass, their gradient, dot products, and moving rows."""

import numpy as np
from numba import boolean, float32, float64, int32, int64

from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.rng import draw32, draw64

SUMMED_ROWS = 64


@kernel(given(float32, 2), given(float32), boolean, float64, int64, given(int32), given(int64), float32[:, ::1])
def activate(
    source: np.ndarray,
    bias: np.ndarray,
    relu: bool,
    dropout: float,
    key: int,
    names: np.ndarray,
    nodes: np.ndarray,
    out: np.ndarray,
) -> None:
    shift = np.zeros(source.shape[1], np.float32)
    for column in range(len(bias)):
        shift[column] = bias[column]
    zero, floor = np.float32(0), np.float32(0 if relu else -np.inf)
    scale, threshold = np.float32(1 / (1 - dropout)), np.uint32(dropout * 2.0**32)
    for row in range(source.shape[0]):
        own = draw64(key, names[nodes[row]]) if threshold else np.uint64(0)
        for column in range(source.shape[1]):
            value = source[row, column] + shift[column]
            value = floor if value <= floor else value  # so that NaN goes through
            if threshold:
                value = value * scale if draw32(own, column) >= threshold else zero
            out[row, column] = value


@kernel(given(float32, 2), given(float32, 2), float32, float32[:, ::1])
def mask_gradient(gradient: np.ndarray, activation: np.ndarray, scale: float, out: np.ndarray) -> None:
    for row in range(out.shape[0]):
        for column in range(out.shape[1]):
            value = gradient[row, column] * scale
            out[row, column] = value if activation[row, column] != 0 else np.float32(0)


@kernel(given(float32, 2), float32[::1])
def sum_rows(block: np.ndarray, out: np.ndarray) -> None:
    """Rows are added in groups, which loses less to rounding."""
    for low in range(0, len(block), SUMMED_ROWS):
        sums = np.zeros(block.shape[1], np.float32)
        for row in range(low, min(low + SUMMED_ROWS, len(block))):
            for column in range(len(sums)):
                sums[column] += block[row, column]
        for column in range(len(sums)):
            out[column] += sums[column]


@kernel(given(float32, 2), int64, given(float32, 2), int64, float32[:, :], reorder=True)
def dot_by_head(left: np.ndarray, first: int, right: np.ndarray, channels: int, out: np.ndarray) -> None:
    for row in range(len(out)):
        other = np.uintp(row if len(right) > 1 else 0)
        for head in range(out.shape[1]):
            total = np.float32(0)
            for column in range(head * channels, (head + 1) * channels):
                total += left[row, np.uintp(first + column)] * right[other, np.uintp(column)]
            out[row, head] = total


@kernel(given(float32), int64, given(int64), float32[:, ::1])
def take_rows(source: np.ndarray, stride: int, places: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(places)):
        first = places[row] * stride
        for column in range(out.shape[1]):
            out[row, column] = source[np.uintp(first + column)]


@kernel(float32[::1], int64, given(int64), given(float32, 2))
def add_rows(out: np.ndarray, stride: int, places: np.ndarray, rows: np.ndarray) -> None:
    for row in range(len(places)):
        first = places[row] * stride
        for column in range(rows.shape[1]):
            out[np.uintp(first + column)] += rows[row, column]
