"""Blocks to records and back. `outcrop.stages.graph.rows` describes the two forms."""

import numpy as np
from numba import boolean, float32, int64, uint8, uint16, uint32, uint64

from outcrop.stages.graph.compiled import given, inline, kernel
from outcrop.stages.graph.intrinsics import add_expanded_8, compress_8, popcount
from outcrop.stages.graph.rows import SPARE_WORDS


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


@kernel(given(float32, 2), int64, int64, uint32[::1], float32[::1], uint8[::1])
def pack(block: np.ndarray, low: int, high: int, offsets: np.ndarray, values: np.ndarray, masks: np.ndarray) -> int:
    """Write a packed record through three views of its bytes, and return its words."""
    columns, word = high - low, len(block) + 1
    for row in range(len(block)):
        offsets[row], first, byte = word, row * block.shape[1] + low, 4 * word
        word += (columns + 31) // 32
        for group in range(columns // 8):
            mask = compress_8(values, word, block, first + 8 * group)
            masks[np.uintp(byte + group)] = mask
            word += popcount(mask)
        if columns & 7:
            mask = 0
            for column in range(columns & ~7, columns):
                values[word] = block[row, low + column]
                mask |= (values[word] != 0) << (column & 7)
                word += values[word] != 0
            masks[byte + columns // 8] = mask
    offsets[len(block)] = word
    return word + SPARE_WORDS


@inline
def add_packed_row(
    out: np.ndarray, at: int, values: np.ndarray, masks: np.ndarray, start: int, columns: int, weight: float
) -> None:
    """out[at : at + columns] += weight × the packed row that begins at word `start`."""
    word = start + (columns + 31) // 32
    for group in range(columns // 8):
        mask = masks[np.uintp(4 * start + group)]
        add_expanded_8(out, at + 8 * group, values, word, mask, weight)
        word += popcount(mask)
    for column in range(columns & ~7, columns):
        if masks[4 * start + columns // 8] >> (column & 7) & 1:
            out[at + column] += weight * values[word]
            word += 1


@kernel(given(uint32), given(float32), given(uint8), given(int64), float32[:, ::1], int64, int64)
def unpack(
    offsets: np.ndarray, values: np.ndarray, masks: np.ndarray, pick: np.ndarray, block: np.ndarray, low: int, high: int
) -> None:
    out = block.reshape(block.size)
    for row in range(len(pick)):
        at = row * block.shape[1] + low
        for column in range(high - low):
            out[np.uintp(at + column)] = 0
        if pick[row] >= 0:
            add_packed_row(out, at, values, masks, np.int64(offsets[pick[row]]), high - low, np.float32(1))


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


@kernel(given(uint16, 2), given(float32), given(int64), float32[:, ::1], int64)
def widen(record: np.ndarray, halves: np.ndarray, pick: np.ndarray, block: np.ndarray, low: int) -> None:
    for row in range(len(pick)):
        source = pick[row]
        for column in range(record.shape[1]):
            block[row, np.uintp(low + column)] = halves[record[np.uintp(source), column]] if source >= 0 else 0


@kernel(given(uint32), int64, given(int64), int64, boolean, int64[::1])
def locate(words: np.ndarray, first: int, nodes: np.ndarray, columns: int, packed: bool, where: np.ndarray) -> None:
    """A packed row's place also says how many words it has, for prefetching."""
    for row in range(len(nodes)):
        if packed:
            start = np.int64(words[first + row])
            where[nodes[row]] = (first + start) << 16 | (words[first + row + 1] - start)
        else:
            where[nodes[row]] = (first + row * columns) << 16
