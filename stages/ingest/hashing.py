"""A hash table from ids to rows. Ids are byte strings laid out as in Arrow: `data`, and `offsets` into it."""

import numpy as np
import pyarrow as pa
from numba import int32, int64, uint8

from outcrop.stages.graph.compiled import given, kernel
from outcrop.stages.graph.intrinsics import prefetch
from outcrop.stages.graph.randomness import draw64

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


@kernel(given(int64), given(uint8), int64, int64[::1])
def _hash_group(offsets: np.ndarray, data: np.ndarray, first: int, out: np.ndarray) -> None:
    for index in range(len(out)):
        value = 0
        for at in range(offsets[first + index], offsets[first + index + 1]):
            value = (value ^ data[np.uintp(at)]) * 0x100000001B3 + 1
        out[index] = draw64(value, 0) >> np.uint64(1)


@kernel(given(int32), given(int64), given(uint8), given(int64))
def _warm(slots: np.ndarray, offsets: np.ndarray, data: np.ndarray, hashes: np.ndarray) -> None:
    """A probe is three cache misses, each waiting for the last. Asked for a group at a time, they overlap."""
    for value in hashes:
        prefetch(slots, value % len(slots))
    for value in hashes:
        for slot in range(value % len(slots), min(value % len(slots) + 2, len(slots))):
            prefetch(offsets, slots[slot])
    for value in hashes:
        for slot in range(value % len(slots), min(value % len(slots) + 2, len(slots))):
            prefetch(data, offsets[max(slots[slot], 0)])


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
    hashes = np.empty(GROUP, np.int64)
    for first in range(0, len(wanted_at) - 1, GROUP):
        group = hashes[: min(GROUP, len(wanted_at) - 1 - first)]
        _hash_group(wanted_at, wanted, first, group)
        _warm(slots, offsets, data, group)
        for index in range(len(group)):
            if group[index] >> (63 - halvings):
                continue
            start, slot = wanted_at[first + index], group[index] % len(slots)
            length = wanted_at[first + index + 1] - start
            row = slots[slot]
            while row >= 0:
                if offsets[row + 1] - offsets[row] == length:
                    differ = 0
                    for byte in range(length):
                        differ |= data[np.uintp(offsets[row] + byte)] ^ wanted[np.uintp(start + byte)]
                    if not differ:
                        break
                slot = slot + 1 if slot + 1 < len(slots) else 0
                row = slots[slot]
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
