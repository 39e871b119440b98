"""Products with an activation that ReLU and dropout have left mostly zero.

In backward, only its non-zeros count in the weight's gradient, and only they pass a gradient on. So both products
can skip the rest. A tile of rows is taken a column at a time, with that column's sums and weights in registers.
"""

import numpy as np
from numba import float32

from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.intrinsics import LINE, lowest_bit, popcount
from outcrop.stages.kernels.cpu.simd import add_scaled, add_scaled_and_dot, compress_8

TILE = 128  # rows, which stay in the second-level cache
SAMPLED_ROWS = 16


@kernel(given(float32, 2))
def density(block: np.ndarray) -> float:
    """Return the share of non-zeros in a few of its rows."""
    sample = block[:: len(block) // SAMPLED_ROWS + 1]
    return np.count_nonzero(sample) / max(1, sample.size)


@kernel(given(float32, 2), given(float32, 2), float32[:, ::1], given(float32, 2), float32[:, ::1])
def cross(sparse: np.ndarray, dense: np.ndarray, total: np.ndarray, weight: np.ndarray, passed: np.ndarray) -> None:
    """total += thinᵀ · dense. Unless `passed` is empty, it gains dense · weightᵀ wherever `sparse` is not zero."""
    (count, width), columns = sparse.shape, dense.shape[1]
    masks, rows, starts = np.empty((TILE // 64, width), np.uint64), np.empty(TILE, np.uintp), np.empty(TILE, np.int64)
    scales, parts = np.empty(TILE, np.float32), np.empty(LINE * TILE, np.float32)
    for low in range(0, count, TILE):
        masks[:] = 0
        for row in range(low, min(low + TILE, count)):
            word, bit = np.uintp((row - low) >> 6), np.uint64(1) << np.uint64(row & 63)
            for column in range(width):
                masks[word, column] |= bit if sparse[np.uintp(row), column] != 0 else np.uint64(0)
        for column in range(width):
            found = 0
            for group in range(len(masks)):
                mask = masks[group, column]
                while mask:
                    row, slot = low + 64 * group + lowest_bit(mask), np.uintp(found)
                    rows[slot], starts[slot], scales[slot] = row, row * columns, sparse[np.uintp(row), column]
                    found, mask = found + 1, mask & (mask - np.uint64(1))
            if not len(passed):
                add_scaled(total, weight, column * columns, dense, columns, starts, scales, found, parts)
                continue
            add_scaled_and_dot(total, weight, column * columns, dense, columns, starts, scales, found, parts)
            for entry in range(found):
                passed[rows[entry], column] += parts[LINE * entry]


@kernel(given(float32, 2), given(float32, 2), float32[:, :])
def multiply(sparse: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
    """out += sparse · weight, where out may be some columns of a wider block."""
    (width, columns), places = weight.shape, np.arange(1, len(weight) + 1).astype(np.float32)
    starts, scales, marked = np.empty(width, np.int64), np.empty(width + 8, np.float32), np.empty_like(places)
    found = np.empty_like(scales)
    for row in range(len(sparse)):
        count = 0
        for column in range(width):
            marked[column] = places[column] if sparse[row, column] != 0 else np.float32(0)
        for column in range(0, width & ~7, 8):
            compress_8(found, count, marked, column)
            count += popcount(compress_8(scales, count, sparse, row * width + column))
        for column in range(width & ~7, width):
            found[count], scales[count], count = marked[column], sparse[row, column], count + (marked[column] != 0)
        for entry in range(count):
            starts[entry] = (np.int32(found[entry]) - 1) * columns
        add_scaled(out, weight, row * out.strides[0] // 4, weight, columns, starts, scales, count, found)
