"""Encode blocks as records, and decode them. `record_sizes` describes the forms of a record."""

import numpy as np
from numba import boolean, float32, int64, uint8, uint16, uint32, uint64

from outcrop.stages.graph.jit.decorators import given, inline, kernel
from outcrop.stages.graph.jit.intrinsics import popcount
from outcrop.stages.kernels.cpu.simd import PACKED_AHEAD, add_packed, add_packed_half, clear, compress_8
from outcrop.stages.kernels.record_sizes import SPARE_WORDS

BATCH = 16  # rows that are unpacked together, and stay in cache once zeroed


@kernel(given(uint64), int64, int64, int64[::1])
def list_nodes(bits: np.ndarray, low: int, high: int, nodes: np.ndarray) -> None:
    count = 0
    for node in range(low, high):
        if not len(bits) or bits[node >> 6] >> np.uint64(node & 63) & np.uint64(1):
            nodes[count] = node
            count += 1


@kernel(given(uint64), given(uint32), int64, given(int64), int64[::1])
def find_rows(bits: np.ndarray, rank: np.ndarray, first: int, nodes: np.ndarray, pick: np.ndarray) -> None:
    """Write each node's row in a record, or -1."""
    for index, node in enumerate(nodes):
        pick[index] = node - first
        if len(bits):
            word, bit = bits[node >> 6], np.uint64(1) << np.uint64(node & 63)
            pick[index] = rank[node >> 6] + popcount(word & (bit - np.uint64(1))) - first if word & bit else -1


@inline
def _narrowed(value: np.float32) -> np.uint16:
    """Return the nearest bfloat16, or the even one of two."""
    bits = np.float32(value).view(np.uint32)
    rounded = np.uint32(bits + np.uint32(0x7FFF) + np.uint32(bits >> np.uint32(16) & np.uint32(1)))
    return np.uint16(rounded >> np.uint32(16)) if value == value else np.uint16(0x7FC0)


@inline
def _widened(half: int) -> np.float32:
    return np.uint32(np.uint32(half) << np.uint32(16)).view(np.float32)


@kernel(given(float32, 2), int64, int64, uint16[:, ::1])
def narrow(block: np.ndarray, low: int, high: int, record: np.ndarray) -> None:
    for row in range(len(block)):
        record[row, -1] = 0
        for column in range(high - low):
            record[row, column] = _narrowed(block[row, np.uintp(low + column)])


@kernel(given(float32, 2), int64, int64, boolean, uint8[::1])
def pack(block: np.ndarray, low: int, high: int, half: bool, masks: np.ndarray) -> int:
    """Write a packed record into the bytes `masks`, and return its words."""
    offsets, halves, columns, word = masks.view(np.uint32), masks.view(np.uint16), high - low, len(block) + 1
    values = np.empty(columns + SPARE_WORDS, np.float32) if half else masks.view(np.float32)
    for row in range(len(block)):
        offsets[row], first, byte = word, row * block.shape[1] + low, 4 * word
        word += (columns + 31) // 32
        at = 0 if half else word
        for group in range(columns // 8):
            mask = compress_8(values, at, block, first + 8 * group)
            masks[np.uintp(byte + group)] = mask
            at += popcount(mask)
        if columns & 7:
            mask = 0
            for column in range(columns & ~7, columns):
                values[at] = block[row, low + column]
                mask |= (values[at] != 0) << (column & 7)
                at += values[at] != 0
            masks[byte + columns // 8] = mask
        if half:
            for each in range(at + (at & 1)):
                halves[np.uintp(2 * word + each)] = _narrowed(values[each])
        word = word + (at + 1) // 2 if half else at
    offsets[len(block)] = word
    return word + SPARE_WORDS


@inline
def run_end(values: np.ndarray, low: int, limit: int) -> int:
    """Return where the run of values that equal the one at `low` ends."""
    high = low + 1
    while high < limit and values[np.uintp(high)] == values[np.uintp(low)]:
        high += 1
    return high


@kernel(given(int64), given(float32), given(int64), int64, given(float32), int64, boolean, float32[:, ::1], int64)
def add_packed_rows(
    places: np.ndarray,
    weights: np.ndarray,
    ends: np.ndarray,
    rows: int,
    memory: np.ndarray,
    columns: int,
    half: bool,
    block: np.ndarray,
    first: int,
) -> None:
    """Row r, from the value `first` on, gains weight × the packed row at each place in [ends[r], ends[r + 1]).

    `places` has PACKED_AHEAD entries to spare.
    """
    for row in range(rows):
        at, low, high = first + row * block.shape[1], ends[row], ends[row + 1]
        if half:
            add_packed_half(block, at, memory, columns, places, weights, low, high)
        else:
            add_packed(block, at, memory, columns, places, weights, low, high)


@kernel(given(uint8), given(int64), float32[:, ::1], int64, int64, boolean)
def unpack(record: np.ndarray, pick: np.ndarray, block: np.ndarray, low: int, high: int, half: bool) -> None:
    offsets, values, ones = record.view(np.uint32), record.view(np.float32), np.ones(BATCH, np.float32)
    places, ends = np.zeros(BATCH + PACKED_AHEAD, np.int64), np.zeros(BATCH + 1, np.int64)
    for first in range(0, len(pick), BATCH):
        count, rows = 0, min(BATCH, len(pick) - first)
        for row in range(first, first + rows):
            clear(block, row * block.shape[1] + low, high - low)
            if pick[row] >= 0:
                places[count], count = np.int64(offsets[pick[row]]) << 16, count + 1
            ends[row - first + 1] = count
        add_packed_rows(places, ones, ends, rows, values, high - low, half, block, first * block.shape[1] + low)


@inline
def _add_spans(
    out: np.ndarray, at: int, codes: np.ndarray, start: int, entries: np.ndarray, span: int, count: int, weight: float
) -> None:
    for code in range(count):
        entry = np.uintp(codes[np.uintp(start + (code >> 1))] >> 4 * (code & 1) & 15)
        for each in range(span):
            out[np.uintp(at + code * span + each)] += (
                weight * entries[np.uintp(code), entry * np.uintp(span) + np.uintp(each)]
            )


@inline
def add_decoded(
    out: np.ndarray, at: int, codes: np.ndarray, start: int, entries: np.ndarray, span: int, columns: int, weight: float
) -> None:
    """out[at : at + columns] += weight × the row whose codes begin at byte `start`. A constant span unrolls."""
    whole = columns // span
    if span == 1:
        _add_spans(out, at, codes, start, entries, 1, whole, weight)
    elif span == 2:
        _add_spans(out, at, codes, start, entries, 2, whole, weight)
    else:
        _add_spans(out, at, codes, start, entries, span, whole, weight)
    for column in range(whole * span, columns):
        entry = codes[start + (whole >> 1)] >> 4 * (whole & 1) & 15
        out[at + column] += weight * entries[whole, entry * span + column - whole * span]


@kernel(given(uint8, 2), given(float32, 2), int64, float32[:, ::1])
def expand(codes: np.ndarray, entries: np.ndarray, span: int, block: np.ndarray) -> None:
    out, flat, columns = block.reshape(block.size), codes.reshape(codes.size), block.shape[1]
    for row in range(len(block)):
        for column in range(columns):
            out[np.uintp(row * columns + column)] = 0
        add_decoded(out, row * columns, flat, row * codes.shape[1], entries, span, columns, np.float32(1))


@kernel(given(float32, 2), given(int64), float32[:, ::1], int64)
def copy_rows(record: np.ndarray, pick: np.ndarray, block: np.ndarray, low: int) -> None:
    for row in range(len(pick)):
        source = pick[row]
        for column in range(record.shape[1]):
            block[row, np.uintp(low + column)] = record[np.uintp(source), column] if source >= 0 else 0


@kernel(given(uint32), given(int64), int64, uint32[::1])
def select(record: np.ndarray, pick: np.ndarray, row_words: int, out: np.ndarray) -> int:
    """Write a record of some rows of another, and return its words. With no `row_words`, both are packed."""
    at = 0 if row_words else len(pick) + 1
    for index, row in enumerate(pick):
        low, count = row * row_words, row_words
        if not row_words:
            out[index], low, count = at, int(np.int64(record[row])), int(np.int64(record[row + 1] - record[row]))
        source, target = record[low : low + count], out[at : at + count]
        for word in range(count):
            target[word] = source[word]
        at += count
    if row_words:
        return at
    out[len(pick)] = at
    return at + SPARE_WORDS


@kernel(given(uint16, 2), given(float32), given(int64), float32[:, ::1], int64, int64)
def widen(record: np.ndarray, table: np.ndarray, pick: np.ndarray, block: np.ndarray, low: int, high: int) -> None:
    """`table` has the value of each float16, or is empty for bfloat16."""
    for row in range(len(pick)):
        source, out = record[max(0, pick[row]) :], block[row, low:high]
        if pick[row] < 0:
            out[:] = 0
        elif len(table):
            for column in range(high - low):
                out[column] = table[source[0, column]]
        else:
            for column in range(high - low):
                out[column] = _widened(source[0, column])


@kernel(given(uint32), int64, given(int64), int64, boolean, int64[::1])
def locate(words: np.ndarray, first: int, nodes: np.ndarray, row_words: int, packed: bool, where: np.ndarray) -> None:
    """A packed row's place also says how many words it has, for prefetching."""
    for row in range(len(nodes)):
        if packed:
            start = np.int64(words[first + row])
            where[nodes[row]] = (first + start) << 16 | (words[first + row + 1] - start)
        else:
            where[nodes[row]] = (first + row * row_words) << 16
