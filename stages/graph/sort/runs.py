"""A stable external sort of 64-bit keys, each with an optional float32 value: sorted runs, then a streaming merge.

The merge holds a fixed share of each run, so no distribution of keys, hubs and repeats included, can overfill it.
A key may have a whole row of values, its payload. Such keys count as equal if they differ only in their lowest bit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from numba import float32, int64

from outcrop.pipeline.base.sizes import KIB, MIB, PAGE, round_up
from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.pipeline.memory.disk import DiskArray, Spool, spill
from outcrop.stages.graph.jit.decorators import given, kernel

END = np.iinfo(np.int64).max  # above every key
NO_VALUES = np.empty(0, np.float32)
LEAST_SAMPLES, MOST_SAMPLES = 32, 256
ROOM_PER_RUN = 128 * KIB  # less would make the merge's reads too small
MOST_READ = 2 * MIB  # of one run at a time
MOST_BATCH = 1 << 18  # merged keys, which are then sorted in the cache

# A run's cursor: its keys in memory, where their values begin there, and its keys that are yet to be read.
HEAD, TAIL, VALUE, NEXT, STOP = range(5)


@dataclass(frozen=True)
class Run:
    keys: DiskArray
    values: DiskArray | None
    samples: np.ndarray  # the keys at `_sampled`, to share the merge out fairly and to start a search from

    @property
    def words(self) -> int:
        """Return the length of a key's payload, or 0."""
        return 0 if self.values is None else sum(self.values.shape[1:])

    def search(self, key: int) -> int:
        """Return how many keys lie below an even one."""
        places, at = [0, *_sampled(len(self.keys)).tolist(), len(self.keys)], np.searchsorted(self.samples, key)
        return len(self.keys) if key == END else self.keys.search(key, *places[at : at + 2])

    def delete(self) -> None:
        for array in (self.keys, self.values):
            if array is not None:
                array.delete()


def _sampled(length: int) -> np.ndarray:
    count = min(MOST_SAMPLES, max(LEAST_SAMPLES, length // PAGE))
    return np.arange(count) * length // count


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
    order, bits = keys >> (values.ndim > 1), len(keys).bit_length()
    order -= order.min()
    if order.max() >> (63 - bits):
        order = np.argsort(order, kind="stable")
    else:  # with its place in its low bits no key ties, and that sort is several times faster
        order <<= bits
        order |= np.arange(len(keys))
        order.sort()
        order &= (1 << bits) - 1
    return keys[order], values.take(order, axis=0)


def write_run(folder: Path, keys: np.ndarray, values: np.ndarray, room: int) -> Run:
    keys, values = _sorted(keys, values)
    samples = keys[_sampled(len(keys))]
    return Run(spill(folder, keys, room), spill(folder, values, room) if len(values) else None, samples)


def key_ranges(runs: Sequence[Run], count: int) -> list[tuple[int, int]]:
    """Cut the keys, at even numbers, into at most `count` ranges of about equal size."""
    if not runs:
        return [(0, END)]
    samples = np.concatenate([run.samples for run in runs])
    order = np.argsort(samples)
    below = np.concatenate([np.diff(_sampled(len(run.keys)), append=len(run.keys)) for run in runs])[order].cumsum()
    cuts = samples[order[np.searchsorted(below, below[-1] * np.arange(1, count) // count)]] & ~1
    return list(pairwise(sorted({0, END, *cuts.tolist()})))


def merge(runs: Sequence[Run], low: int, high: int, room: int, held: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the keys in [low, high) and their values, in order, in batches that may be reused.

    The caller holds `held` bytes for each key of a batch, which `batch_size` gives. That is counted in `room`.
    """
    if not (spans := [(run, *span) for run in runs if (span := (run.search(low), run.search(high)))[0] < span[1]]):
        return
    words, size = runs[0].words, batch_size(runs, room, held)
    width = 0 if runs[0].values is None else max(1, words)
    share = min(MOST_READ, (room - size * (held + merging_bytes(width > 0, words))) // len(spans) - 4 * PAGE)
    count = max(1, min(share // (8 + 4 * width), max(stop - start for _, start, stop in spans)))
    key_bytes, value_bytes = round_up(8 * count + PAGE), round_up(4 * width * count + PAGE) * bool(width)
    keys, values = aligned_bytes(len(spans) * key_bytes), aligned_bytes(len(spans) * value_bytes)
    cursors = np.zeros((len(spans), 5), np.int64)

    def refill(number: int, start: int) -> None:
        run, _, stop = spans[number]
        end, value = min(start + count, stop), 0
        run.keys.read_into(start, end, keys[number * key_bytes :])
        if run.values is not None:
            run.values.read_into(start, end, values[number * value_bytes :])
            value = (number * value_bytes + run.values.place(start, end).start) // 4
        head = (number * key_bytes + run.keys.place(start, end).start) // 8
        cursors[number] = head, head + end - start, value, end, stop

    for number, (_, start, _) in enumerate(spans):
        refill(number, start)
    batch, carried = np.empty(size, np.int64), np.empty((size, width), np.float32)
    filled, read = 0, (keys.view(np.int64), values.view(np.float32))
    while True:
        filled, emptied = _take(*read, cursors, int(words > 0), batch, carried, filled)
        if emptied >= 0:
            refill(emptied, int(cursors[emptied, NEXT]))
        elif not filled:
            return
        else:
            yield _sorted(batch[:filled], carried[:filled] if words else carried[:filled].reshape(-1))
            filled = 0


def batch_size(runs: Sequence[Run], room: int, held: int) -> int:
    """Return the most keys that `merge` yields at a time. Most of its room goes to reading, so that reads are long."""
    each = held + merging_bytes(
        any(run.values is not None for run in runs), max((run.words for run in runs), default=0)
    )
    return max(1, len(runs), min(MOST_BATCH, room // 3 // each))


@kernel(given(int64), given(float32), int64[:, ::1], int64, int64[::1], float32[:, ::1], int64)
def _take(
    keys: np.ndarray,
    values: np.ndarray,
    cursors: np.ndarray,
    ignored: int,
    batch: np.ndarray,
    carried: np.ndarray,
    filled: int,
) -> tuple[int, int]:
    """Append the runs' lowest keys to `batch`, until it is half full or a run must be read. `ignored` orders no keys.

    Return the batch's length, and that run or -1. Each turn takes at most `quota` keys of a run, and leaves none below
    `limit`. Equal keys leave in the order of their runs, so those of runs after `first` wait.
    """
    width = carried.shape[1]
    while 2 * filled < len(batch) and filled + len(cursors) <= len(batch):
        quota, limit, first = (len(batch) - filled) // len(cursors), END, -1
        for run in range(len(cursors)):
            stop = min(cursors[run, HEAD] + quota, cursors[run, TAIL])
            more = stop < cursors[run, TAIL] or cursors[run, NEXT] < cursors[run, STOP]
            if more and keys[stop - 1] | ignored < limit:
                limit, first = keys[stop - 1] | ignored, run
        for run in range(len(cursors)):
            head, value = cursors[run, HEAD], cursors[run, VALUE]
            stop, bound = min(head + quota, cursors[run, TAIL]), limit if run <= first else limit - ignored - 1
            while head < stop and keys[np.uintp(head)] <= bound:
                batch[np.uintp(filled)] = keys[np.uintp(head)]
                for word in range(width):
                    carried[np.uintp(filled), word] = values[np.uintp(value + word)]
                head, value, filled = head + 1, value + width, filled + 1
            cursors[run, HEAD], cursors[run, VALUE] = head, value
        if first < 0:
            break
        if cursors[first, HEAD] == cursors[first, TAIL]:
            return filled, first
    return filled, -1


def combine(runs: Sequence[Run], folder: Path, room: int) -> Run:
    """Merge runs into one, for when there are too many to merge at once."""
    weighted, words = runs[0].values is not None, runs[0].words
    keys = Spool(folder, np.int64, room // 16)
    values = Spool(folder, np.float32, room // 16, (words,) if words else ())
    places, samples = _sampled(sum(len(run.keys) for run in runs)), []
    for batch_keys, batch_values in merge(runs, 0, END, room * 3 // 4, 0):
        keys.append(batch_keys)
        values.append(batch_values)
        samples.append(batch_keys[places[places < len(batch_keys)]])
        places = places[places >= len(batch_keys)] - len(batch_keys)
    return Run(keys.close(), values.close() if weighted else None, np.concatenate(samples))
