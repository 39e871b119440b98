"""A stable external sort of 64-bit keys, each with an optional float32 value: sorted runs, then a streaming merge.

The merge holds a fixed share of each run, so no distribution of keys, hubs and repeats included, can overfill it.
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

    def delete(self) -> None:
        for array in (self.keys, self.values):
            if array is not None:
                array.delete()


def sorting_bytes(weighted: bool) -> int:
    """Return what sorting holds for each key: with values, also a permutation and the permuted copies."""
    return 36 if weighted else 8


def _sorted(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not len(values):
        keys.sort()  # equal keys cannot be told apart, so the vectorised unstable sort will do
        return keys, values
    order = np.argsort(keys, kind="stable")
    return keys[order], values[order]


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
    while cursors := [cursor for cursor in cursors if cursor.refill()]:
        # Nothing unread lies below `limit`. Equal keys leave in the order of their runs, so those after `first` wait.
        unread = ((cursor.keys[-1], index) for index, cursor in enumerate(cursors) if cursor.unread)
        limit, first = min(unread, default=(END, 0))
        taken = [
            cursor.take(int(np.searchsorted(cursor.keys, limit, "right" if index <= first else "left")))
            for index, cursor in enumerate(cursors)
        ]
        yield _sorted(np.concatenate([keys for keys, _ in taken]), np.concatenate([values for _, values in taken]))


def combine(runs: Sequence[Run], folder: Path, room: int) -> Run:
    """Merge runs into one, for when there are too many to merge at once."""
    weighted = runs[0].values is not None
    keys, values = Spool(folder, np.int64, room // 16), Spool(folder, np.float32, room // 16)
    for batch_keys, batch_values in merge(runs, 0, END, room // 2 // (24 + sorting_bytes(weighted))):
        keys.append(batch_keys)
        values.append(batch_values)
    samples = np.sort(np.concatenate([run.samples for run in runs]))[:: len(runs)]
    return Run(keys.close(), values.close() if weighted else None, samples)
