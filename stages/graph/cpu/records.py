"""Blocks to records and back. `outcrop.stages.graph.rows` describes the two forms."""

import numpy as np
from numba import boolean, float32, int64, uint8, uint16, uint32

from outcrop.stages.graph.compiled import given, inline, kernel


@inline
def _count(words: int, columns: int) -> int:
    """Return the entries of a packed row of this many words."""
    return words * 4 // 5 if columns <= 256 else words * 4 // 6


@kernel(given(float32, 2), int64, int64, uint32[::1], float32[::1], uint8[::1], uint16[::1])
def pack(
    block: np.ndarray,
    low: int,
    high: int,
    offsets: np.ndarray,
    values: np.ndarray,
    narrow: np.ndarray,
    wide: np.ndarray,
) -> int:
    """Write a packed record through four views of its bytes, and return its words."""
    numbers = np.zeros(high - low + 4, np.uint16)
    word = len(block) + 1
    for row in range(len(block)):
        offsets[row] = word
        count = 0
        for column in range(high - low):  # without a branch, which would be mispredicted
            value = block[row, np.uintp(low + column)]
            values[np.uintp(word + count)], numbers[np.uintp(count)] = value, column
            count += value != 0
        while count & 3:
            values[word + count], numbers[count] = 0, 0
            count += 1
        word += count
        if high - low <= 256:
            for index in range(count):
                narrow[np.uintp(4 * word + index)] = numbers[index]
            word += count // 4
        else:
            for index in range(count):
                wide[np.uintp(2 * word + index)] = numbers[index]
            word += count // 2
    offsets[len(block)] = word
    return word


@kernel(given(uint32), given(float32), given(uint8), given(uint16), given(int64), float32[:, ::1], int64, int64)
def unpack(
    offsets: np.ndarray,
    values: np.ndarray,
    narrow: np.ndarray,
    wide: np.ndarray,
    pick: np.ndarray,
    block: np.ndarray,
    low: int,
    high: int,
) -> None:
    for row in range(len(pick)):
        for column in range(low, high):
            block[row, np.uintp(column)] = 0
        if pick[row] >= 0:
            start = np.int64(offsets[pick[row]])
            count = _count(offsets[pick[row] + 1] - start, high - low)
            for index in range(count):
                if high - low <= 256:
                    number = narrow[np.uintp(4 * (start + count) + index)]
                else:
                    number = wide[np.uintp(2 * (start + count) + index)]
                block[row, np.uintp(low + number)] += values[np.uintp(start + index)]  # the padding adds zero


@kernel(given(float32, 2), given(int64), float32[:, ::1], int64)
def copy_rows(record: np.ndarray, pick: np.ndarray, block: np.ndarray, low: int) -> None:
    for row in range(len(pick)):
        source = pick[row]
        for column in range(record.shape[1]):
            block[row, np.uintp(low + column)] = record[np.uintp(source), column] if source >= 0 else 0


@kernel(given(uint16, 2), given(float32), given(int64), float32[:, ::1])
def widen(record: np.ndarray, halves: np.ndarray, pick: np.ndarray, block: np.ndarray) -> None:
    for row in range(len(pick)):
        source = pick[row]
        for column in range(record.shape[1]):
            block[row, column] = halves[record[np.uintp(source), column]] if source >= 0 else 0


@kernel(given(uint32), int64, given(int64), int64, boolean, int64[::1])
def locate(words: np.ndarray, first: int, nodes: np.ndarray, columns: int, packed: bool, where: np.ndarray) -> None:
    for row in range(len(nodes)):
        if packed:
            start = np.int64(words[first + row])
            where[nodes[row]] = (first + start) << 16 | _count(words[first + row + 1] - start, columns)
        else:
            where[nodes[row]] = (first + row * columns) << 16
