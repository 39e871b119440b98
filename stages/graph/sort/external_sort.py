"""Put a sparse matrix's entries in row order, on disk, merging and mirroring them as asked.

An entry's key is (row × width + column) × 2, plus 1 if it is a mirrored copy. Equal entries keep the order of their
sources, and their weights add in float64 in that order, so the outcome is the same at any budget and thread count.

Entries with a payload are never merged. A mirrored copy then ties with the other entries of its row and column, so
parallel edges lie in the order of their sources whichever way each was listed.

Entries may be of several kinds, each with its own rules. A source then gives column × kinds + kind as the column, so
only entries of one kind can be equal.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numba import boolean, float32, float64, int32, int64

from outcrop.pipeline.base.sizes import ceil_div, ranges, round_up
from outcrop.pipeline.memory.budget import MOST_ROOM, most_room
from outcrop.pipeline.memory.disk import MOST_SPOOL, DiskArray, Spool
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.task_graph import Task
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.sort.payload import Payload
from outcrop.stages.graph.sort.runs import (
    END,
    NO_VALUES,
    Run,
    batch_size,
    combine,
    key_ranges,
    merge,
    room_per_run,
    sorting_bytes,
    write_run,
)

# Rows, columns and weights, which are empty if there are none. Where the rules have a payload, that takes their place.
Entries = tuple[np.ndarray, np.ndarray, np.ndarray]
EntrySource = Callable[[int], Iterator[Entries]]  # takes the bytes that it may hold

LEAST_PER_TASK = 1 << 18  # fewer entries are not worth a task of their own
MOST_PER_TASK = 1 << 27  # so that a crash loses seconds
WAVES = 4  # of a round of combining. Each frees its runs, so the round takes less disk than the merge
COLLAPSE_BYTES = 48  # for each key of a batch, in `_write_segment`
MOST_PLACES = 1 << 62  # rows × columns × kinds, so that a key fits 64 bits


class Kind(NamedTuple):
    """What `Rules` says of all entries, for those of one kind."""

    weighted: bool  # if not, and others are, its weights are 1
    merge: bool  # its payloads must then be blank but for the weight
    mirror: int  # the kind of each entry's reverse, or -1 to add none
    drop_loops: bool


WEIGHTED, MERGE, MIRROR, DROP_LOOPS = range(4)


@dataclass(frozen=True)
class Rules:
    width: int  # columns of the matrix
    weighted: bool
    merge: bool = False  # repeats become one entry, and their weights add
    mirror: bool = False  # add each entry's reverse; when merging, a pair keeps its larger weight
    drop_loops: bool = False
    payload: Payload | None = None
    kinds: tuple[Kind, ...] = ()  # in place of `merge`, `mirror` and `drop_loops`

    def __post_init__(self) -> None:
        assert not (self.merge and self.payload), "payloads cannot be added up"

    @property
    def words(self) -> int:
        return self.payload.words if self.payload else 0

    @property
    def table(self) -> np.ndarray:
        """Return a `Kind` in each row."""
        return np.array(self.kinds or [(self.weighted, self.merge, self.mirror - 1, self.drop_loops)], np.int64)

    @property
    def mirrors_loops(self) -> bool:
        """A loop is its own reverse, unless that is of another relation."""
        return bool(self.payload and self.payload.relations and not self.kinds)

    def first_key(self, row: int) -> int:
        return row * self.width * max(1, len(self.kinds)) * 2


@dataclass(frozen=True)
class Segment:
    """The entries of one range of keys. A row's entries add up over all its `counts`, here and in other segments."""

    repeats: int  # as found, before mirroring, merging and dropping
    loops: int
    sizes: list[int]  # the entries of each kind
    rows: DiskArray
    counts: DiskArray
    columns: DiskArray
    weights: DiskArray
    features: DiskArray | None = None  # both are there if the entries had a payload or kinds, and may be empty
    types: DiskArray | None = None  # from the payload, or else the kinds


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
    keys = expected * (1 + (rules.mirror or bool(rules.kinds)))
    sizes: dict[str, Any] = {"useful": 4 * keys * sorting_bytes(rules.weighted, rules.words)}
    sizes["most"] = most_room(4 * keys * sorting_bytes(False))
    per_run = room_per_run(rules.words)
    writers = [partial(_write_runs, source, rules, tasks.scratch) for source in sources]
    written = tasks.run(f"sorting {label}", writers, fixed=fixed, least=2 * per_run, **sizes)
    runs = list(chain.from_iterable(written))

    segments = task_count(tasks, sum(len(run.keys) for run in runs))
    for number in count():
        with tasks.scope(f"round {number}"):
            if len(runs) <= (fan_in := max(2, tasks.even_room(f"combining {label}") // per_run)):
                break
            runs = _combine(tasks, f"combining {label}", runs, min(fan_in, ceil_div(len(runs), fan_in)), per_run)

    spans = key_ranges(runs, segments)
    mergers = [partial(_write_segment, runs, *span, rules, tasks.scratch) for span in spans]
    merges = tasks.add(f"merging {label}", mergers, least=len(runs) * per_run, frees=runs, **sizes)
    return dict(zip(spans, merges, strict=True))


def _combine(tasks: Tasks, label: str, runs: list[Run], each: int, per_run: int) -> list[Run]:
    """Make one run of `each`."""
    groups, combined = [runs[low:high] for low, high in ranges(0, len(runs), each)], []
    for wave, (low, high) in enumerate(ranges(0, len(groups), ceil_div(len(groups), WAVES))):
        calls = [partial(combine, group, tasks.scratch) for group in groups[low:high]]
        with tasks.scope(f"wave {wave}"):
            combined += tasks.run(label, calls, least=each * per_run, frees=runs[low * each : high * each])
    return combined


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
    runs, filled, mirrors = [], 0, rules.table[:, MIRROR].copy()
    for rows, columns, weights in source(min(room, MOST_ROOM) // 4):
        rows, columns = np.ascontiguousarray(rows, np.int64), np.ascontiguousarray(columns, np.int64)
        done = 0
        while done < len(rows):
            done, filled = encode(
                rows, columns, weights, done, rules.width, mirrors, rules.mirrors_loops, keys, values, filled
            )
            if done < len(rows):
                runs.append(write_run(folder, keys[:filled], values[:filled], room // 8))
                filled = 0
    if filled:
        runs.append(write_run(folder, keys[:filled], values[:filled], room // 8))
    return runs


@kernel(given(int64), given(int64), given(float32), int64, int64, int64[::1], boolean, int64[::1], float32[::1], int64)
def _encode(
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    done: int,
    width: int,
    mirrors: np.ndarray,
    loops: bool,
    keys: np.ndarray,
    values: np.ndarray,
    filled: int,
) -> tuple[int, int]:
    """Append entries from `done` on as keys, until either side runs out. Return how far each side got."""
    kinds = len(mirrors)
    while done < len(rows) and filled + 2 <= len(keys):
        row, column, kind = rows[done], columns[done], 0
        if kinds > 1:
            column, kind = divmod(column, kinds)
        keys[filled] = ((row * width + column) * kinds + kind) * 2
        keys[filled + 1] = ((column * width + row) * kinds + mirrors[kind]) * 2 + 1
        if len(values):
            values[filled] = values[filled + 1] = weights[done]
        filled += 2 if mirrors[kind] >= 0 and (loops or row != column) else 1
        done += 1
    return done, filled


def _encode_payloads(
    rows: np.ndarray,
    columns: np.ndarray,
    payloads: np.ndarray,
    done: int,
    width: int,
    mirrors: np.ndarray,
    loops: bool,
    keys: np.ndarray,
    values: np.ndarray,
    filled: int,
) -> tuple[int, int]:
    """Do as `_encode` does, with a row of values for each entry."""
    last, end = _encode(rows, columns, NO_VALUES, done, width, mirrors, loops, keys, NO_VALUES, filled)
    origins = np.cumsum(1 - (keys[filled:end] & 1)) + (done - 1)  # a mirrored copy follows its entry
    payloads.take(origins, axis=0, out=values[filled:end], mode="clip")  # any other mode copies twice
    return last, end


def _write_segment(runs: list[Run], low: int, high: int, rules: Rules, folder: Path, room: int) -> Segment:
    merging = room - 6 * min(room // 16, MOST_SPOOL)
    size = batch_size(runs, merging, COLLAPSE_BYTES)
    dtypes = (np.int64, np.int64, np.int32, np.float32)
    rows, counts, columns, weights, kinds = (np.empty(size, dtype) for dtype in (*dtypes, np.int32))
    spools = [Spool(folder, dtype, room // 16) for dtype in dtypes]
    batches, table = merge(runs, low, high, merging, COLLAPSE_BYTES), rules.table
    if rules.payload or rules.kinds:
        spools.append(Spool(folder, np.float32, room // 16, (rules.payload.features if rules.payload else 0,)))
        spools.append(Spool(folder, np.int32, room // 16))
    if rules.payload:
        batches = _spool_payloads(batches, rules, *spools[4:])
    state, sums, sizes = np.array([-1, 0, 0, -1]), np.zeros(2), np.zeros(len(table), np.int64)
    for keys, values in chain(batches, [(np.array([END]), NO_VALUES)]):
        listed, written = _collapse(
            keys, values, rules.width, table, state, sums, rows, counts, columns, weights, kinds
        )
        parts = rows[:listed], counts[:listed], columns[:written], weights[: written if rules.weighted else 0]
        for spool, part in zip(spools, parts, strict=False):
            spool.append(part)
        if rules.kinds:
            spools[5].append(kinds[:written])
        sizes += np.bincount(kinds[:written], minlength=len(table)) if rules.kinds else written
    return Segment(int(state[1]), int(state[2]), sizes.tolist(), *(spool.close() for spool in spools))


def _spool_payloads(
    batches: Iterator[tuple[np.ndarray, np.ndarray]], rules: Rules, features: Spool, types: Spool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Write the features and types of the entries that stay, and pass all keys on with their weights."""
    assert rules.payload
    table, last = rules.table > 0, -1
    for keys, values in batches:
        kept: slice | np.ndarray = slice(None)
        if table[:, [MERGE, DROP_LOOPS]].any():
            places, kinds = np.divmod(keys >> 1, len(table))
            dropped = np.equal(*np.divmod(places, rules.width)) & table[kinds, DROP_LOOPS]
            kept = ~(dropped | ((np.diff(keys >> 1, prepend=last) == 0) & table[kinds, MERGE]))
            last = keys[-1] >> 1
        for spool, part in zip((features, types), rules.payload.unpack(keys[kept], values[kept]), strict=True):
            spool.append(part)
        yield keys, np.ascontiguousarray(values[:, -1]) if rules.weighted else NO_VALUES


@kernel(
    *(given(int64), given(float32), int64, int64[:, ::1], int64[::1], float64[::1]),
    *(int64[::1], int64[::1], int32[::1], float32[::1], int32[::1]),
)
def _collapse(
    keys: np.ndarray,
    values: np.ndarray,
    width: int,
    table: np.ndarray,
    state: np.ndarray,
    sums: np.ndarray,
    rows: np.ndarray,
    counts: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    kinds: np.ndarray,
) -> tuple[int, int]:
    """Turn sorted keys into counted rows and their entries, and return how many of each were written.

    An entry is written when the next one shows that it is complete, so the last key must be END. Between calls,
    `state` holds the last key, the repeats and loops found, and the last key that was no mirrored copy. `sums` holds
    the open entry's weight in each direction.
    """
    last, unmirrored, listed, written, stride = state[0], state[3], 0, 0, width * len(table)
    row, place = divmod(max(last, 0) >> 1, stride)
    column, kind = divmod(place, len(table))
    for index in range(len(keys)):
        key = keys[index]
        if last < 0 or not (table[kind, MERGE] and key >> 1 == last >> 1):
            if last >= 0 and not (table[kind, DROP_LOOPS] and column == row):
                if listed == 0 or rows[listed - 1] != row:
                    rows[listed], counts[listed] = row, 0
                    listed += 1
                counts[listed - 1] += 1
                columns[written], kinds[written] = column, kind
                weights[written] = max(sums[0], sums[1]) if table[kind, WEIGHTED] else 1.0
                written += 1
            sums[0] = sums[1] = -np.inf
        if key == END:
            break
        if key >> 1 >= (row + 1) * stride:
            row = (key >> 1) // stride
        column = (key >> 1) - row * stride
        if len(table) > 1:
            column, kind = divmod(column, len(table))
        if len(values):
            sums[key & 1] = values[index] + (0.0 if sums[key & 1] == -np.inf else sums[key & 1])
        if not key & 1:
            state[1] += key == unmirrored
            unmirrored = key
            state[2] += column == row
        last = key
    state[0], state[3] = last, unmirrored
    return listed, written
