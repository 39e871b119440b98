"""A stable external sort of 64-bit keys, each with an optional float32 value: sorted runs, then a streaming merge.

The merge holds a fixed share of each run, so no distribution of keys, hubs and repeats included, can overfill it.
A key may have a whole row of values, its payload. Such keys count as equal if they differ only in their lowest bit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import KIB
from outcrop.pipeline.memory.disk import DiskArray, Spool, spill

END = np.iinfo(np.int64).max  # above every key
NO_VALUES = np.empty(0, np.float32)
SAMPLES = 32
ROOM_PER_RUN = 128 * KIB  # less would make the merge's reads too small


@dataclass(frozen=True)
class Run:
    keys: DiskArray
    values: DiskArray | None
    samples: np.ndarray  # evenly spaced keys, to share the merge out fairly

    @property
    def words(self) -> int:
        """Return the length of a key's payload, or 0."""
        return 0 if self.values is None else sum(self.values.shape[1:])

    def delete(self) -> None:
        for array in (self.keys, self.values):
            if array is not None:
                array.delete()


def sorting_bytes(weighted: bool, words: int = 0) -> int:
    """Return what sorting holds for each key: with values, also a permutation and the permuted copies."""
    return 36 + 8 * words if weighted or words else 8


def merging_bytes(weighted: bool, words: int = 0) -> int:
    """A merge also holds each payload as it was read, and as it is handed on."""
    return sorting_bytes(weighted, words) + 16 * words


def room_per_run(words: int) -> int:
    """Return the least room in which a merge can hold a few entries of a run, however long their payloads are."""
    return max(ROOM_PER_RUN, 8 * merging_bytes(True, words))


def _sorted(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not len(values):
        keys.sort()  # equal keys cannot be told apart, so the vectorised unstable sort will do
        return keys, values
    order = np.argsort(keys if values.ndim == 1 else keys >> 1, kind="stable")
    return keys[order], values.take(order, axis=0)


def write_run(folder: Path, keys: np.ndarray, values: np.ndarray, room: int) -> Run:
    keys, values = _sorted(keys, values)
    samples = keys[np.arange(SAMPLES) * len(keys) // SAMPLES]
    return Run(spill(folder, keys, room), spill(folder, values, room) if len(values) else None, samples)


def key_ranges(runs: Sequence[Run], count: int) -> list[tuple[int, int]]:
    """Cut the keys, at even numbers, into at most `count` ranges of about equal size."""
    if not runs:
        return [(0, END)]
    samples = np.concatenate([run.samples for run in runs])
    order = np.argsort(samples)
    below = np.repeat([len(run.keys) for run in runs], SAMPLES)[order].cumsum()
    cuts = samples[order[np.searchsorted(below, below[-1] * np.arange(1, count) // count)]] & ~1
    return list(pairwise(sorted({0, END, *cuts.tolist()})))


class _Cursor:
    """The part of a run that is in memory and not yet merged."""

    def __init__(self, run: Run, low: int, high: int, size: int) -> None:
        start = run.keys.search(low) if low else 0
        stop = run.keys.search(high) if high < END else len(run.keys)
        self.unread = stop - start
        self._keys = run.keys.batches(size, start, stop)
        self._values = iter(()) if run.values is None else run.values.batches(size, start, stop)
        self.keys, self.values = np.empty(0, np.int64), NO_VALUES

    def refill(self) -> bool:
        if not len(self.keys) and self.unread:
            self.keys, self.values = next(self._keys), next(self._values, NO_VALUES)
            self.unread -= len(self.keys)
        return len(self.keys) > 0

    def take(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        taken = self.keys[:count], self.values[:count]
        self.keys, self.values = self.keys[count:], self.values[count:]
        return taken


def merge(runs: Sequence[Run], low: int, high: int, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the keys in [low, high) and their values, in order, at most `size` at a time."""
    cursors = [_Cursor(run, low, high, max(1, size // len(runs))) for run in runs]
    ignored = int(any(run.words for run in runs))  # the bit that does not order keys
    while cursors := [cursor for cursor in cursors if cursor.refill()]:
        # Nothing unread lies below `limit`. Equal keys leave in the order of their runs, so those after `first` wait.
        unread = ((cursor.keys[-1] | ignored, index) for index, cursor in enumerate(cursors) if cursor.unread)
        limit, first = min(unread, default=(END, 0))
        taken = [
            cursor.take(int(np.searchsorted(cursor.keys, limit if index <= first else limit - ignored - 1, "right")))
            for index, cursor in enumerate(cursors)
        ]
        yield _sorted(np.concatenate([keys for keys, _ in taken]), np.concatenate([values for _, values in taken]))


def combine(runs: Sequence[Run], folder: Path, room: int) -> Run:
    """Merge runs into one, for when there are too many to merge at once."""
    weighted, words = runs[0].values is not None, runs[0].words
    keys = Spool(folder, np.int64, room // 16)
    values = Spool(folder, np.float32, room // 16, (words,) if words else ())
    for batch_keys, batch_values in merge(runs, 0, END, room // 2 // (24 + merging_bytes(weighted, words))):
        keys.append(batch_keys)
        values.append(batch_values)
    samples = np.sort(np.concatenate([run.samples for run in runs]))[:: len(runs)]
    return Run(keys.close(), values.close() if weighted else None, samples)
