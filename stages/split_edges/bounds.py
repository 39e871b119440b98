"""Find where the splits begin. Each pair or row has an int64 key: the lowest keys train, and the highest test."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from outcrop.pipeline.memory.disk import DiskArray, Spool, joined_batches

NONE = np.iinfo(np.int64).min  # the key of a row that is in no split
END = np.iinfo(np.int64).max  # above every key
BITS = 10  # of the keys, that one pass settles
HISTOGRAM_BYTES = 16 * 8 << BITS  # for all passes of two searches
BYTES_PER_KEY = 48
CACHED_KEYS = 1 << 17  # a larger batch falls out of the cache


@dataclass(frozen=True)
class Bounds:
    """The lowest key of each held-out split."""

    val: int
    test: int

    def splits(self, keys: np.ndarray) -> np.ndarray:
        """Return 0 for train, 1 for val, 2 for test and -1 for none."""
        return (keys >= self.val).view(np.int8) + (keys >= self.test).view(np.int8) - (keys == NONE).view(np.int8)


class Keys:
    """Finds keys by rank in a few passes, each of which narrows their range. Equal keys are never parted."""

    def __init__(self, arrays: Sequence[DiskArray], room: int) -> None:
        self._arrays, self._size = arrays, max(1, (room - HISTOGRAM_BYTES) // BYTES_PER_KEY)
        self._histograms: dict[tuple[int, int], np.ndarray] = {}
        self.count, self.lowest, self.highest = 0, END, NONE
        for keys in filter(len, self._within(NONE + 1, END)):
            self.count += len(keys)
            self.lowest, self.highest = min(self.lowest, int(keys.min())), max(self.highest, int(keys.max()))

    def _within(self, low: int, high: int) -> Iterator[np.ndarray]:
        for keys in joined_batches(self._arrays, min(self._size, CACHED_KEYS)):
            inside = (keys >= low) & (keys <= high)
            yield keys if inside.all() else keys[inside]

    def _histogram(self, low: int, high: int, shift: int) -> np.ndarray:
        """Count the keys of a range by their leading bits. Every search begins with the same range."""
        if (low, high) not in self._histograms:
            counts = self._histograms[low, high] = np.zeros(1 << BITS, np.int64)
            for keys in self._within(low, high):
                counts += np.bincount(((keys - low).view(np.uint64) >> shift).view(np.int64), minlength=len(counts))
        return self._histograms[low, high]

    def _ranked(self, rank: int) -> tuple[int, int, int]:
        """Return the key of this rank, how many are below it, and how many equal it."""
        low, high, below, count = self.lowest, self.highest, 0, self.count
        while count > self._size and low < high:
            counts = self._histogram(low, high, shift := max(0, (high - low).bit_length() - BITS))
            at = int(np.searchsorted(counts.cumsum(), rank - below, "right"))
            below, count = below + int(counts[:at].sum()), int(counts[at])
            low, high = low + (at << shift), min(high, low + (at + 1 << shift) - 1)
        if low == high:
            return low, below, count
        keys = np.sort(np.concatenate([each.copy() for each in self._within(low, high) if len(each)]))
        first, stop = (int(np.searchsorted(keys, keys[rank - below], side)) for side in ("left", "right"))
        return int(keys[first]), below + first, stop - first

    def cut(self, wanted: int, bound: int, below: int) -> tuple[int, int]:
        """Take about `wanted` of the highest among the keys `below` a bound. Return the new bound, and those below it.

        Equal keys go to the side that misses the wish by less, unless that leaves the other side empty.
        """
        if not (wanted and below):
            return bound, below
        key, lower, equal = self._ranked(rank := max(0, below - wanted))
        stays = lower + equal < below and (not lower or 2 * (rank - lower) > equal)
        return (key + 1, lower + equal) if stays else (key, lower)

    def divide(self, val: float, test: float) -> tuple[Bounds, list[int]]:
        """Return the bounds for these shares, and how many keys each split gets."""
        last, untested = self.cut(round(test * self.count), END, self.count)
        first, training = self.cut(round(val * self.count), last, untested)
        return Bounds(first, last), [training, untested - training, self.count - untested]

    def first_from(self, bound: int) -> int:
        return min(int(keys.min(initial=END)) for keys in self._within(bound, END))


def find_bounds(arrays: Sequence[DiskArray], val: float, test: float, room: int) -> Bounds:
    return Keys(arrays, room).divide(val, test)[0]


def spill_keys(source: Callable[[int], Iterator[np.ndarray]], folder: Path, room: int) -> DiskArray:
    spool = Spool(folder, np.int64, room // 8)
    for keys in source(room // 2):
        spool.append(keys)
    return spool.close()
