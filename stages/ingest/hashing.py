"""A hash table from ids to rows. Ids are byte strings laid out as in Arrow: `data`, and `offsets` into it."""

import numpy as np
import pyarrow as pa
from numba import int32, int64, uint8

from outcrop.stages.graph.compiled import given, inline, kernel
from outcrop.stages.graph.randomness import draw64


def id_bytes(ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets, from 0, and the data of int64 or text ids."""
    if pa.types.is_int64(ids.type):
        return np.arange(0, 8 * len(ids) + 1, 8), ids.to_numpy().view(np.uint8)
    _, offsets, data = ids.buffers()
    offsets = np.frombuffer(offsets, np.int64)[ids.offset : ids.offset + len(ids) + 1]
    return offsets - offsets[0], np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]


def slot_count(ids: int) -> int:
    return ids * 3 // 2 + 1


@inline
def _hash(data: np.ndarray, start: int, stop: int) -> int:
    value = 0
    for index in range(start, stop):
        value = (value ^ data[index]) * 0x100000001B3 + 1
    return np.int64(draw64(value, 0) >> np.uint64(1))  # type: ignore[return-value]


@inline
def _probe(slots: np.ndarray, offsets: np.ndarray, data: np.ndarray, other: np.ndarray, start: int, stop: int) -> int:
    """Return the slot that holds the id other[start:stop], or the empty one where it would go."""
    slot = _hash(other, start, stop) % len(slots)
    while slots[slot] >= 0:
        at, same = offsets[slots[slot]], 0
        if offsets[slots[slot] + 1] - at == stop - start:
            while same < stop - start and data[at + same] == other[start + same]:
                same += 1
            if same == stop - start:
                break
        slot = slot + 1 if slot + 1 < len(slots) else 0
    return slot


@kernel(given(int64), given(uint8), int64[::1])
def hashes(offsets: np.ndarray, data: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        out[row] = _hash(data, offsets[row], offsets[row + 1])


@kernel(int32[::1], given(int64), given(uint8))
def fill(slots: np.ndarray, offsets: np.ndarray, data: np.ndarray) -> tuple[int, int]:
    """Enter every id in slots that hold -1. Return the first two rows that share an id, or -1 twice."""
    for row in range(len(offsets) - 1):
        slot = _probe(slots, offsets, data, data, offsets[row], offsets[row + 1])
        if slots[slot] >= 0:
            return int(slots[slot]), row
        slots[slot] = row
    return -1, -1


@kernel(given(int32), given(int64), given(uint8), given(int64), given(uint8), int64[::1])
def look_up(
    slots: np.ndarray, offsets: np.ndarray, data: np.ndarray, wanted_at: np.ndarray, wanted: np.ndarray, out: np.ndarray
) -> None:
    """Write each wanted id's row, or -1."""
    for index in range(len(out)):
        out[index] = slots[_probe(slots, offsets, data, wanted, wanted_at[index], wanted_at[index + 1])]
