"""The first layer's product with sparse features, and its gradient. Each entry meets one row of the weights."""

import numpy as np
from numba import boolean, float32, float64, int32, int64

from outcrop.stages.graph.jit.decorators import given, inline, kernel
from outcrop.stages.graph.jit.intrinsics import LINE, prefetch_many
from outcrop.stages.graph.jit.rng import draw32, draw64

AHEAD = 12


@inline
def _ask_for(rows: np.ndarray, columns: np.ndarray, entry: int, width: int) -> None:
    start = columns[np.uintp(min(entry + AHEAD, len(columns) - 1))] * width
    for offset in range(0, width, LINE):
        prefetch_many(rows, start + offset)


@inline
def _add(out: np.ndarray, scale: float, row: np.ndarray) -> None:
    for column in range(len(out)):
        out[column] += scale * row[column]


@kernel(
    *(given(int64), int64, given(int32), given(float32), given(int64), float64, int64, given(int32)),
    *(given(float32), float32[::1], int64, boolean),
    fast=True,
    slices=True,
)
def multiply_features(
    offsets: np.ndarray,
    first: int,
    columns: np.ndarray,
    values: np.ndarray,
    nodes: np.ndarray,
    dropout: float,
    key: int,
    names: np.ndarray,
    source: np.ndarray,
    out: np.ndarray,
    width: int,
    transposed: bool,
) -> None:
    """out += x · source, or xᵀ · source, where those two are rows of `width`, flattened."""
    scale, threshold = np.float32(1 / (1 - dropout)), np.uint32(dropout * 2.0**32)
    for row in range(len(nodes)):
        own = draw64(key, names[nodes[row]])
        for entry in range(offsets[nodes[row]] - first, offsets[nodes[row] + 1] - first):
            column, value = np.int64(columns[entry]), values[entry] * scale
            if threshold and draw32(own, column) < threshold:
                continue
            if transposed:
                _ask_for(out, columns, entry, width)
                _add(out[column * width : (column + 1) * width], value, source[row * width : (row + 1) * width])
            else:
                _ask_for(source, columns, entry, width)
                _add(out[row * width : (row + 1) * width], value, source[column * width : (column + 1) * width])
