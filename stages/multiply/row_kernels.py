"""Rows of a sparse product on the CPU (Gustavson 1978). Sums are float64, and those of zero are dropped, as in SciPy.

A row with few terms is kept as a sorted list. Any other adds into a dense vector, and marks its columns in a bitmap of
two levels, which gives them back in order.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, float64, int32, int64, types, uint64

from outcrop.stages.graph.jit.decorators import given, helper, inline, kernel
from outcrop.stages.graph.jit.intrinsics import lowest_bit, popcount, prefetch

ONE = np.uint64(1)
SPARE = 3  # entries past the end of a list, which may be written
FEW = 12  # terms, up to which a row is kept as a list; more where the bitmap's top level is long


class Block(NamedTuple):
    """Rows of the left factor. Empty weights stand for ones."""

    offsets: np.ndarray  # from 0
    columns: np.ndarray
    weights: np.ndarray
    bounds: np.ndarray  # each row's terms


class Held(NamedTuple):
    """Rows of the right factor. Row k has the length that `offsets` give it, and begins at `starts[k]`."""

    offsets: np.ndarray
    starts: np.ndarray
    columns: np.ndarray
    weights: np.ndarray


class Rows(NamedTuple):
    """Rows of the product, whose columns ascend."""

    lengths: np.ndarray
    columns: np.ndarray
    weights: np.ndarray


class Sums(NamedTuple):
    """The dense accumulator of one row. It is all zeros between rows."""

    values: np.ndarray
    marks: np.ndarray
    tops: np.ndarray  # a bit for each word of `marks`
    words: np.ndarray  # room to list those

    @classmethod
    def clear(cls, nodes: int) -> "Sums":
        bits = (np.zeros(nodes // each + 1, np.uint64) for each in (64, 4096))
        return cls(np.zeros(nodes), next(bits), next(bits), np.empty(nodes // 64 + 1 + SPARE, np.int32))


BLOCK = types.NamedTuple([int64[::1], int32[::1], float32[::1], int64[::1]], Block)
HELD = types.NamedTuple([int64[::1], int64[::1], int32[::1], float32[::1]], Held)
ROWS = types.NamedTuple([int32[::1], int32[::1], float32[::1]], Rows)
SUMS = types.NamedTuple([float64[::1], uint64[::1], uint64[::1], int32[::1]], Sums)


@inline
def _list_bits(word: np.uint64, first: int, out: np.ndarray, filled: int) -> int:
    """Write SPARE places whether or not their bits are set, since a loop over a few would be mispredicted."""
    end = filled + popcount(word)
    while True:
        for each in range(SPARE):
            out[np.uintp(filled + each)], word = first + lowest_bit(word), word & (word - ONE)
        if not word:
            return int(end)
        filled += SPARE


@helper
def _add(sums: Sums, scale: float, columns: np.ndarray, weights: np.ndarray, low: int, high: int) -> None:
    values, marks, tops, _ = sums
    for entry in range(low, high):
        column = np.uint64(columns[np.uintp(entry)])
        values[column] += scale * weights[np.uintp(entry)] if len(weights) else scale
        marks[column >> np.uint64(6)] |= ONE << (column & np.uint64(63))
        tops[column >> np.uint64(12)] |= ONE << (column >> np.uint64(6) & np.uint64(63))


@kernel(SUMS, ROWS, int64, slices=True)
def take_sums(sums: Sums, out: Rows, filled: int) -> int:
    """Move the sums to `out` from `filled` on, and return how far it is then filled."""
    values, marks, tops, words = sums
    count, end = 0, filled
    for top in range(len(tops)):
        count, tops[top] = _list_bits(tops[top], 64 * top, words, count), 0
    for word in words[:count]:
        end, marks[np.uintp(word)] = _list_bits(marks[np.uintp(word)], 64 * word, out.columns, end), 0
    for column in out.columns[filled:end]:
        value, values[np.uintp(column)] = np.float32(values[np.uintp(column)]), 0
        out.columns[np.uintp(filled)], out.weights[np.uintp(filled)] = column, value
        filled += value != 0
    return filled


@helper
def _list_row(block: Block, row: int, right: Held, values: np.ndarray, columns: np.ndarray) -> int:
    """Put a row's sums in order by insertion, and return how many there are."""
    count = 0
    for at in range(block.offsets[row], block.offsets[row + 1]):
        other, scale = block.columns[at], np.float64(block.weights[at]) if len(block.weights) else 1.0
        for entry in range(right.starts[other], right.starts[other] + right.offsets[other + 1] - right.offsets[other]):
            column = right.columns[entry]
            term = scale * right.weights[entry] if len(right.weights) else scale
            place = count
            while place and columns[place - 1] >= column:
                place -= 1
            if place < count and columns[place] == column:
                values[place] += term
                continue
            for moved in range(count, place, -1):
                columns[moved], values[moved] = columns[moved - 1], values[moved - 1]
            columns[place], values[place], count = column, term, count + 1
    return count


@kernel(BLOCK, HELD, SUMS, ROWS, slices=True)
def multiply_rows(block: Block, right: Held, sums: Sums, out: Rows) -> int:
    """Return how many entries were written."""
    filled, last = np.int64(0), len(block.columns) - 1
    for row in range(len(block.bounds)):
        before = filled
        if block.bounds[row] ** 2 <= FEW**2 + len(sums.tops):
            for place in range(_list_row(block, row, right, sums.values, out.columns[filled:])):
                value, sums.values[place] = np.float32(sums.values[place]), 0
                out.columns[filled], out.weights[filled] = out.columns[before + place], value
                filled += value != 0
        else:
            for at in range(block.offsets[row], block.offsets[row + 1]):
                prefetch(right.starts, np.int64(block.columns[np.uintp(min(at + 8, last))]))
                prefetch(right.columns, right.starts[np.uintp(block.columns[np.uintp(min(at + 3, last))])])
                other, scale = block.columns[at], np.float64(block.weights[at]) if len(block.weights) else 1.0
                low, length = right.starts[other], right.offsets[other + 1] - right.offsets[other]
                _add(sums, scale, right.columns, right.weights, low, low + length)
            filled = take_sums(sums, out, filled)
        out.lengths[row] = filled - before
    return int(filled)


@kernel(given(int64), int64, int64, int32[::1], float32[::1], given(float64), SUMS, slices=True)
def add_piece(
    offsets: np.ndarray, row: int, low: int, columns: np.ndarray, weights: np.ndarray, scales: np.ndarray, sums: Sums
) -> None:
    """Add the right factor's entries from `low` on, which begin in `row`, each times its row's scale."""
    while offsets[row] < low + len(columns):
        if scales[row]:
            first, last = max(0, offsets[row] - low), min(len(columns), offsets[row + 1] - low)
            _add(sums, scales[row], columns, weights, first, last)
        row += 1


@helper
def _count_from(sizes: np.ndarray, least: int) -> int:
    count = 0
    for size in sizes:
        count += size & 0x7FFFFFFF >= least
    return count


@kernel(ROWS, given(int32), int64, int64, slices=True)
def prune(rows: Rows, sizes: np.ndarray, least: int, most: int) -> int:
    """Keep each row's `most` largest entries of at least `least`, the first of any that tie. Return how many in all.

    `sizes` and `least` are the bits of float32 values, whose magnitudes sort as those do.
    """
    low = filled = 0
    for row in range(len(rows.lengths)):
        high, before, bar, ties = low + rows.lengths[row], filled, least, most
        if high - low > most and _count_from(sizes[low:high], least) > most:
            bar = 0
            for bit in range(30, -1, -1):
                bar += 1 << bit if _count_from(sizes[low:high], bar + (1 << bit)) >= most else 0
            ties = most - _count_from(sizes[low:high], bar + 1)
        for entry in range(low, high):
            size = sizes[entry] & 0x7FFFFFFF
            ties -= size == bar
            if size > bar or (size == bar and ties >= 0):
                rows.columns[filled] = rows.columns[entry]
                rows.weights[filled] = rows.weights[entry]
                filled += 1
        low, rows.lengths[row] = high, filled - before
    return filled
