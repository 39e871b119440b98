"""Put a sparse matrix's entries in row order, on disk, merging and mirroring them as asked.

An entry's key is (row × width + column) × 2, plus 1 if it is a mirrored copy. Equal entries keep the order of their
sources, and their weights add in float64 in that order, so the outcome is the same at any budget and thread count.

Entries with a payload are never merged. A mirrored copy then ties with the other entries of its row and column, so
parallel edges lie in the order of their sources whichever way each was listed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path

import numpy as np
from numba import boolean, float32, float64, int32, int64

from outcrop.pipeline.base.sizes import ceil_div, ranges, round_up
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.task_graph import Task
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.sort.payload import Payload
from outcrop.stages.graph.sort.runs import (
    END,
    NO_VALUES,
    Run,
    combine,
    key_ranges,
    merge,
    merging_bytes,
    room_per_run,
    sorting_bytes,
    write_run,
)

# Rows, columns and weights, which are empty if there are none. Where the rules have a payload, that takes their place.
Entries = tuple[np.ndarray, np.ndarray, np.ndarray]
EntrySource = Callable[[int], Iterator[Entries]]  # takes the bytes that it may hold

LEAST_PER_TASK = 1 << 18  # fewer entries are not worth a task of their own
MOST_PER_TASK = 1 << 27  # so that a crash loses seconds


@dataclass(frozen=True)
class Rules:
    width: int  # columns of the matrix
    weighted: bool
    merge: bool = False  # repeats become one entry, and their weights add
    mirror: bool = False  # add each entry's reverse, loops excepted; when merging, a pair keeps its larger weight
    drop_loops: bool = False
    payload: Payload | None = None

    def __post_init__(self) -> None:
        assert not (self.merge and self.payload), "payloads cannot be added up"

    @property
    def words(self) -> int:
        return self.payload.words if self.payload else 0

    def first_key(self, row: int) -> int:
        return row * self.width * 2


@dataclass(frozen=True)
class Segment:
    """The entries of one range of keys. A row's entries add up over all its `counts`, here and in other segments."""

    repeats: int  # as found, before mirroring, merging and dropping
    loops: int
    rows: DiskArray
    counts: DiskArray
    columns: DiskArray
    weights: DiskArray
    features: DiskArray | None = None  # both are there if the entries had a payload, and empty if it had none of them
    types: DiskArray | None = None


@dataclass(frozen=True)
class SortedEntries:
    segments: list[Segment]

    def __len__(self) -> int:
        return sum(map(len, self.columns))

    @property
    def columns(self) -> list[DiskArray]:
        return [segment.columns for segment in self.segments]

    @property
    def weights(self) -> list[DiskArray]:
        return [segment.weights for segment in self.segments if len(segment.weights)]

    def offsets(self, low: int, high: int, room: int) -> np.ndarray:
        """Return the CSR offsets of rows [low, high), starting from 0."""
        offsets = np.zeros(high - low + 1, np.int64)
        for segment in self.segments:
            span = room // 32, segment.rows.search(low), segment.rows.search(high)
            for rows, counts in zip(segment.rows.batches(*span), segment.counts.batches(*span), strict=True):
                np.add.at(offsets, rows - (low - 1), counts)
        return np.cumsum(offsets, out=offsets)

    @property
    def row_spills(self) -> list[DiskArray]:
        """The spills that only `offsets` reads."""
        return [array for segment in self.segments for array in (segment.rows, segment.counts)]

    def delete(self) -> None:
        values = (array for each in self.segments for array in (each.weights, each.features, each.types))
        for array in (*self.row_spills, *self.columns, *values):
            if array is not None:
                array.delete()


def task_count(tasks: Tasks, entries: int) -> int:
    return max(1, min(round_up(entries // MOST_PER_TASK + 1, tasks.width), entries // LEAST_PER_TASK))


def task_ranges(tasks: Tasks, length: int, entries: int) -> list[tuple[int, int]]:
    """Cut [0, length) into a range for each task, where the whole is as much work as sorting `entries`."""
    return list(ranges(0, length, max(1, ceil_div(length, task_count(tasks, entries)))))


def add_sort(
    tasks: Tasks, label: str, sources: Sequence[EntrySource], rules: Rules, *, expected: int, fixed: int = 0
) -> dict[tuple[int, int], Task[Segment]]:
    """Write the sorted runs, and declare the task that merges each range of keys.

    There are about `expected` entries, from sources that each hold `fixed` bytes besides their batches. The merges
    cannot be declared sooner: the runs' keys decide their ranges, and the number of runs decides their memory.
    """
    useful = 4 * expected * sorting_bytes(rules.weighted, rules.words) * (1 + rules.mirror)
    per_run = room_per_run(rules.words)
    writers = [partial(_write_runs, source, rules, tasks.scratch) for source in sources]
    written = tasks.run(f"sorting {label}", writers, fixed=fixed, least=2 * per_run, useful=useful)
    runs = list(chain.from_iterable(written))

    segments = task_count(tasks, sum(len(run.keys) for run in runs))
    for number in count():
        with tasks.scope(f"round {number}"):
            if len(runs) <= (fan_in := max(2, tasks.even_room(f"combining {label}") // per_run)):
                break
            groups = [partial(combine, runs[low:high], tasks.scratch) for low, high in ranges(0, len(runs), fan_in)]
            runs = tasks.run(f"combining {label}", groups, least=fan_in * per_run, frees=runs)

    spans = key_ranges(runs, segments)
    mergers = [partial(_write_segment, runs, *span, rules, tasks.scratch) for span in spans]
    merges = tasks.add(f"merging {label}", mergers, least=len(runs) * per_run, useful=useful, frees=runs)
    return dict(zip(spans, merges, strict=True))


def sort_entries(
    tasks: Tasks, label: str, sources: Sequence[EntrySource], rules: Rules, *, expected: int, fixed: int = 0
) -> SortedEntries:
    """Sort as `add_sort` does, and wait for the merges."""
    merges = add_sort(tasks, label, sources, rules, expected=expected, fixed=fixed)
    return SortedEntries(tasks.wait(list(merges.values())))


def _write_runs(source: EntrySource, rules: Rules, folder: Path, room: int) -> list[Run]:
    capacity = room // 2 // sorting_bytes(rules.weighted, rules.words)
    shape = (capacity, rules.words) if rules.payload else (capacity if rules.weighted else 0,)
    keys, values = np.empty(capacity, np.int64), np.empty(shape, np.float32)
    encode = _encode_payloads if rules.payload else _encode
    runs, filled = [], 0
    for rows, columns, weights in source(room // 4):
        rows, columns = np.ascontiguousarray(rows, np.int64), np.ascontiguousarray(columns, np.int64)
        done = 0
        while done < len(rows):
            done, filled = encode(rows, columns, weights, done, rules.width, rules.mirror, keys, values, filled)
            if done < len(rows):
                runs.append(write_run(folder, keys[:filled], values[:filled], room // 8))
                filled = 0
    if filled:
        runs.append(write_run(folder, keys[:filled], values[:filled], room // 8))
    return runs


@kernel(given(int64), given(int64), given(float32), int64, int64, boolean, int64[::1], float32[::1], int64)
def _encode(
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    done: int,
    width: int,
    mirror: bool,
    keys: np.ndarray,
    values: np.ndarray,
    filled: int,
) -> tuple[int, int]:
    """Append entries from `done` on as keys, until either side runs out. Return how far each side got."""
    while done < len(rows) and filled + 2 <= len(keys):
        row, column = rows[done], columns[done]
        keys[filled], keys[filled + 1] = (row * width + column) * 2, (column * width + row) * 2 + 1
        if len(values):
            values[filled] = values[filled + 1] = weights[done]
        filled += 2 if mirror and row != column else 1
        done += 1
    return done, filled


def _encode_payloads(
    rows: np.ndarray,
    columns: np.ndarray,
    payloads: np.ndarray,
    done: int,
    width: int,
    mirror: bool,
    keys: np.ndarray,
    values: np.ndarray,
    filled: int,
) -> tuple[int, int]:
    """Do as `_encode` does, with a row of values for each entry."""
    last, end = _encode(rows, columns, NO_VALUES, done, width, mirror, keys, NO_VALUES, filled)
    origins = np.cumsum(1 - (keys[filled:end] & 1)) + (done - 1)  # a mirrored copy follows its entry
    payloads.take(origins, axis=0, out=values[filled:end], mode="clip")  # any other mode copies twice
    return last, end


def _write_segment(runs: list[Run], low: int, high: int, rules: Rules, folder: Path, room: int) -> Segment:
    size = room // 2 // (48 + merging_bytes(rules.weighted, rules.words))
    dtypes = (np.int64, np.int64, np.int32, np.float32)
    rows, counts, columns, weights = (np.empty(size, dtype) for dtype in dtypes)
    spools = [Spool(folder, dtype, room // 16) for dtype in dtypes]
    batches, weighted = merge(runs, low, high, size), rules.weighted and not rules.payload
    if rules.payload:
        spools.append(Spool(folder, np.float32, room // 16, (rules.payload.features,)))
        spools.append(Spool(folder, np.int32, room // 16))
        batches = _spool_payloads(batches, rules, spools[3:])
    state, sums = np.array([-1, 0, 0, -1]), np.zeros(2)
    for keys, values in chain(batches, [(np.array([END]), NO_VALUES)]):
        listed, written = _collapse(
            keys, values, rules.width, rules.merge, rules.drop_loops, state, sums, rows, counts, columns, weights
        )
        parts = rows[:listed], counts[:listed], columns[:written], weights[: written if weighted else 0]
        for spool, part in zip(spools, parts, strict=False):
            spool.append(part)
    return Segment(int(state[1]), int(state[2]), *(spool.close() for spool in spools))


def _spool_payloads(
    batches: Iterator[tuple[np.ndarray, np.ndarray]], rules: Rules, spools: list[Spool]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Write the weights, features and types of the entries that stay, and pass all keys on without them."""
    assert rules.payload
    for keys, values in batches:
        kept = np.not_equal(*np.divmod(keys >> 1, rules.width)) if rules.drop_loops else slice(None)
        for spool, part in zip(spools, rules.payload.unpack(keys[kept], values[kept]), strict=True):
            spool.append(part)
        yield keys, NO_VALUES


@kernel(
    *(given(int64), given(float32), int64, boolean, boolean, int64[::1], float64[::1]),
    *(int64[::1], int64[::1], int32[::1], float32[::1]),
)
def _collapse(
    keys: np.ndarray,
    values: np.ndarray,
    width: int,
    merging: bool,
    drop_loops: bool,
    state: np.ndarray,
    sums: np.ndarray,
    rows: np.ndarray,
    counts: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
) -> tuple[int, int]:
    """Turn sorted keys into counted rows and their entries, and return how many of each were written.

    An entry is written when the next one shows that it is complete, so the last key must be END. Between calls,
    `state` holds the last key, the repeats and loops found, and the last key that was no mirrored copy. `sums` holds
    the open entry's weight in each direction.
    """
    last, unmirrored, listed, written = state[0], state[3], 0, 0
    row = max(last, 0) // 2 // width
    for index in range(len(keys)):
        key = keys[index]
        if last < 0 or not (merging and key >> 1 == last >> 1):
            column = (last >> 1) - row * width
            if last >= 0 and not (drop_loops and column == row):
                if listed == 0 or rows[listed - 1] != row:
                    rows[listed], counts[listed] = row, 0
                    listed += 1
                counts[listed - 1] += 1
                columns[written], weights[written] = column, max(sums[0], sums[1])
                written += 1
            sums[0] = sums[1] = -np.inf
        if key == END:
            break
        if key >> 1 >= (row + 1) * width:
            row = (key >> 1) // width
        if len(values):
            sums[key & 1] = values[index] + (sums[key & 1] if merging and key == last else 0.0)
        if not key & 1:
            state[1] += key == unmirrored
            unmirrored = key
            state[2] += key >> 1 == row * width + row
        last = key
    state[0], state[3] = last, unmirrored
    return listed, written
