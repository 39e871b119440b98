"""Arrays that lie on disk as plain C-order bytes, and the spills that tasks hand to each other."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from uuid import uuid4

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from outcrop.pipeline.base.files import wrote
from outcrop.pipeline.base.sizes import MIB, PAGE, ranges, round_up
from outcrop.pipeline.memory.direct import DirectFile, aligned_bytes

MOST_SPOOL = 4 * MIB  # longer writes are no faster


@dataclass(frozen=True)
class DiskArray:
    """A description of the array, small enough to pass between tasks."""

    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return len(self) * self.row_bytes

    def _extents(self, start: int, stop: int) -> Iterator[tuple[Path, int, int]]:
        yield self.path, start, stop - start

    def first_page(self, row: int) -> int:
        """Return the byte at which a row's page begins."""
        return row * self.row_bytes // PAGE * PAGE

    def extents(self, low: int, high: int) -> Iterator[tuple[Path, int, int]]:
        """Yield the file, offset and length of each piece of rows [low, high), from the start of their first page."""
        if high > low:
            yield from self._extents(self.first_page(low), high * self.row_bytes)

    def buffer_bytes(self, low: int, high: int) -> int:
        """Return the size of the whole pages that hold rows [low, high)."""
        return round_up(high * self.row_bytes) - self.first_page(low)

    def place(self, low: int, high: int) -> slice:
        """Return where these rows' bytes go in a buffer that they are read into."""
        start = low * self.row_bytes % PAGE
        return slice(start, start + (high - low) * self.row_bytes)

    def read_into(self, low: int, high: int, buffer: np.ndarray) -> np.ndarray:
        done = 0
        for path, offset, count in self.extents(low, high):
            with DirectFile(path) as file:
                file.read(buffer[done:], offset, count)
            done += count
        return buffer[self.place(low, high)].view(self.dtype).reshape(high - low, *self.shape[1:])

    def read(self, low: int = 0, high: int | None = None) -> np.ndarray:
        high = len(self) if high is None else high
        return self.read_into(low, high, aligned_bytes(self.buffer_bytes(low, high)))

    def batches(self, rows: int, low: int = 0, high: int | None = None) -> Iterator[np.ndarray]:
        """Yield rows [low, high) in batches that share one buffer."""
        high = len(self) if high is None else high
        buffer = aligned_bytes(min(rows, high - low) * self.row_bytes + PAGE)
        for start, stop in ranges(low, high, rows):
            yield self.read_into(start, stop, buffer)

    def search(self, value: int, low: int = 0, high: int | None = None) -> int:
        """Return the first of rows [low, high) that is at or above `value`, or else `high`, in a sorted vector."""
        high = len(self) if high is None else high
        while high - low > PAGE:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self.read(middle, middle + 1)[0] < value else (low, middle)
        return low + int(np.searchsorted(self.read(low, high), self.dtype.type(value)))

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)


def joined_batches(
    arrays: Sequence[DiskArray], rows: int, low: int = 0, high: int | None = None
) -> Iterator[np.ndarray]:
    """Yield rows [low, high) of several arrays laid end to end."""
    high = sum(map(len, arrays)) if high is None else high
    for array in arrays:
        if low < len(array) and high > 0:
            yield from array.batches(rows, max(low, 0), min(high, len(array)))
        low, high = low - len(array), high - len(array)


@dataclass(frozen=True)
class Spill(DiskArray):
    checksum: str  # of its file, which is whole pages


class Spool:
    """Writes a new spill from start to end, through a buffer of at most `room` bytes."""

    def __init__(self, folder: Path, dtype: DTypeLike, room: int, row_shape: tuple[int, ...] = ()) -> None:
        self._path = folder / uuid4().hex
        self._dtype = np.dtype(dtype)
        self._row_shape = row_shape
        self._buffer = np.empty(0, np.uint8)
        self._rows = self._filled = self._offset = 0
        self._checksum = xxhash.xxh3_128()
        self.widen(room)

    def widen(self, room: int) -> None:
        """Let the buffer take this much from now on, if that is more than it has."""
        if (size := min(max(room - PAGE, 1), MOST_SPOOL)) > len(self._buffer):
            filled, self._buffer = self._buffer[: self._filled], aligned_bytes(size)
            self._buffer[: len(filled)] = filled

    def append(self, rows: np.ndarray) -> None:
        self._rows += len(rows)
        rest = np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8)
        while len(rest):
            count = min(len(rest), len(self._buffer) - self._filled)
            self._buffer[self._filled : self._filled + count] = rest[:count]
            self._filled += count
            rest = rest[count:]
            if self._filled == len(self._buffer):
                self._flush()

    def _flush(self) -> None:
        with DirectFile(self._path, os.O_WRONLY | os.O_CREAT) as file:
            file.write(self._buffer, self._offset, self._filled)
        self._checksum.update(self._buffer[: round_up(self._filled)].data)
        self._offset += self._filled
        self._filled = 0

    def close(self) -> Spill:
        self._flush()
        self._buffer = np.empty(0, np.uint8)
        wrote(self._path, self._checksum.hexdigest())
        return Spill(self._path, self._dtype, (self._rows, *self._row_shape), self._checksum.hexdigest())


def spill(folder: Path, rows: np.ndarray, room: int) -> DiskArray:
    spool = Spool(folder, rows.dtype, min(room, rows.nbytes + PAGE), rows.shape[1:])
    spool.append(rows)
    return spool.close()
