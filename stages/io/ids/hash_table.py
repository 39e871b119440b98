"""A hash table from ids to rows. Ids are byte strings laid out as in Arrow: `data`, and `offsets` into it."""

import numpy as np
import pyarrow as pa
from numba import int32, int64, uint8, uint64

from outcrop.stages.graph.jit.decorators import given, inline, kernel
from outcrop.stages.graph.jit.intrinsics import prefetch, word_at
from outcrop.stages.graph.jit.rng import draw64

FIND, ENTER, APPEND = range(3)
GROUP = 64
NO_ROWS = np.empty(0, np.int64)


def id_bytes(ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets, from 0, and the data of 64-bit or text ids."""
    if pa.types.is_integer(ids.type):
        return np.arange(0, 8 * len(ids) + 1, 8), ids.to_numpy().view(np.uint8)
    _, offsets, data = ids.buffers()
    offsets = np.frombuffer(offsets, np.int64)[ids.offset : ids.offset + len(ids) + 1]
    return offsets - offsets[0], np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]


def from_bytes(offsets: np.ndarray, data: np.ndarray, kind: str) -> pa.Array:
    """Undo `id_bytes`, without copying."""
    if kind != "text":
        return pa.array(data.view(kind))
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


def slot_count(ids: int) -> int:
    return 2 * ids + 1


def table_bytes(ids: int, data_bytes: int) -> int:
    return data_bytes + 8 * ids + 4 * slot_count(ids)


@inline
def _hash(data: np.ndarray, start: int, stop: int) -> np.uint64:
    """The last word overlaps the one before, so that no byte outside the id is read."""
    value = np.int64(stop - start)
    if stop - start < 8:
        for at in range(start, stop):
            value = value << 8 | data[np.uintp(at)]
    else:
        for at in range(start, stop - 8, 8):
            value = np.int64(draw64(value ^ word_at(data, at), 0))
        value ^= word_at(data, stop - 8)
    return draw64(value, 0)


@kernel(given(int64), given(uint8), uint64[::1])
def _hash_each(offsets: np.ndarray, data: np.ndarray, hashes: np.ndarray) -> None:
    for index in range(len(hashes)):
        hashes[index] = _hash(data, offsets[index], offsets[index + 1])


def hash_all(ids: pa.Array) -> np.ndarray:
    hashes = np.empty(len(ids), np.uint64)
    _hash_each(*id_bytes(ids), hashes)
    return hashes


@inline
def _same(one: np.ndarray, start: int, other: np.ndarray, other_start: int, length: int) -> bool:
    differ = 0
    if length < 8:
        for at in range(length):
            differ |= one[np.uintp(start + at)] ^ other[np.uintp(other_start + at)]
    else:
        for at in range(0, length - 8, 8):
            differ |= word_at(one, start + at) ^ word_at(other, other_start + at)
        differ |= word_at(one, start + length - 8) ^ word_at(other, other_start + length - 8)
    return differ == 0


@inline
def _warm(slots: np.ndarray, offsets: np.ndarray, data: np.ndarray, homes: np.ndarray) -> None:
    """A probe is three cache misses, each waiting for the last. Asked for a group at a time, they overlap."""
    for home in homes:
        prefetch(slots, home)
    for home in homes:
        prefetch(offsets, slots[np.uintp(home)])
        prefetch(offsets, slots[np.uintp(min(home + 1, len(slots) - 1))])
    for home in homes:
        prefetch(data, offsets[np.uintp(max(slots[np.uintp(home)], 0))])
        prefetch(data, offsets[np.uintp(max(slots[np.uintp(min(home + 1, len(slots) - 1))], 0))])


@kernel(int32[::1], int64[::1], uint8[::1], int64, given(int64), given(uint8), int64, int64, int64[::1])
def probe(
    slots: np.ndarray,
    offsets: np.ndarray,
    data: np.ndarray,
    count: int,
    wanted_at: np.ndarray,
    wanted: np.ndarray,
    mode: int,
    halvings: int,
    rows: np.ndarray,
) -> int:
    """Find ids in a table of `count`, and return its count afterwards. Empty slots hold -1.

    `rows`, unless empty, gets the row of each id that was there, and otherwise -1. With mode APPEND, an absent id is
    added; with ENTER, it already is the next in `data` and only gets its slot. Of the ids, only one in 2^halvings is
    taken, by hash.
    """
    homes, hashes = np.empty(GROUP, np.int64), np.empty(GROUP, np.int64)
    for first in range(0, len(wanted_at) - 1, GROUP):
        size = min(GROUP, len(wanted_at) - 1 - first)
        for index in range(size):
            hashes[index] = _hash(wanted, wanted_at[first + index], wanted_at[first + index + 1]) >> np.uint64(32)
            homes[index] = np.uint64(hashes[index]) * np.uint64(len(slots)) >> np.uint64(32)
        _warm(slots, offsets, data, homes[:size])
        for index in range(size):
            if hashes[index] & ((1 << halvings) - 1):
                continue
            start, slot = wanted_at[first + index], homes[index]
            length = wanted_at[first + index + 1] - start
            row = slots[np.uintp(slot)]
            while row >= 0:
                at = offsets[np.uintp(row)]
                if offsets[np.uintp(row + 1)] - at == length and _same(data, at, wanted, start, length):
                    break
                slot = slot + 1 if slot + 1 < len(slots) else 0
                row = slots[np.uintp(slot)]
            if len(rows):
                rows[first + index] = row
            if row < 0 and mode != FIND:
                slots[slot] = count
                if mode == APPEND:
                    offsets[count + 1] = offsets[count] + length
                    for byte in range(length):
                        data[offsets[count] + byte] = wanted[start + byte]
                count += 1
            elif mode == ENTER:
                return count
    return count


def fill(slots: np.ndarray, offsets: np.ndarray, data: np.ndarray) -> int:
    """Enter ids in order, up to the first that repeats an earlier one. Return how many were entered."""
    slots.fill(-1)
    return int(probe(slots, offsets, data, 0, offsets, data, ENTER, 0, NO_ROWS))


def look_up(slots: np.ndarray, offsets: np.ndarray, data: np.ndarray, ids: pa.Array) -> np.ndarray:
    """Return each id's row, or -1."""
    rows = np.empty(len(ids), np.int64)
    probe(slots, offsets, data, 0, *id_bytes(ids), FIND, 0, rows)
    return rows
