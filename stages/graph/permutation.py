"""Reorder the rows of an array on disk.

Each batch of input rows is spilled in the order that the output wants them. A batch of output rows is then one short
read from each such run. Rows that are being computed are sorted into runs on their way to the disk.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import GIB, KIB, MIB, PAGE, ceil_div, ranges, round_up
from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.pipeline.memory.disk import DiskArray, Spool, spill
from outcrop.pipeline.store.arrays import RawArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.task_graph import Delayed, Task

INDEX_BYTES = 48  # for each row of a batch: its place, and sorting by it
MOST_PER_TASK = 4 * GIB  # so that a crash loses seconds
LEAST_BATCH, READ_BYTES = 8 * MIB, 128 * KIB  # a batch of output stays in cache, unless its reads would be shorter
INDEX_ROWS = 16384  # at a time, since indexing makes 64-bit copies of its indices


def ascending(keys: np.ndarray) -> np.ndarray:
    """Return the order that sorts `keys`, which fit an int32, with ties left as they are."""
    packed = np.left_shift(keys, 32, dtype=np.int64)  # NumPy sorts values ten times as fast as a stable order
    for low, high in ranges(0, len(keys), INDEX_ROWS):
        packed[low:high] |= np.arange(low, high)
    packed.sort()
    return packed.astype(np.int32)


def read_ascending(keys: DiskArray) -> np.ndarray:
    return ascending(keys.read())


def inverse(order: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Return the permutation that undoes `order`, in `out` if that is given."""
    undone = np.empty(len(order), np.int32) if out is None else out
    for low, high in ranges(0, len(order), INDEX_ROWS):
        undone[order[low:high]] = np.arange(low, high, dtype=np.int32)
    return undone


class RunSorter:
    """Takes a row of float32 for each of `keys`, and hands them on in runs that are each sorted by key.

    It holds `run_rows` rows and their order, and an eighth as many rows besides.
    """

    def __init__(self, keys: DiskArray, run_rows: int, width: int, receive: Callable[[np.ndarray], None]) -> None:
        self._keys, self._receive = keys, receive
        self._run, self._first, self._filled = np.empty((run_rows, width), np.float32), 0, 0

    def append(self, rows: np.ndarray) -> None:
        while len(rows):
            size = min(len(self._run), len(self._keys) - self._first)
            assert size, "each row has a key"
            count = min(len(rows), size - self._filled)
            self._run[self._filled : self._filled + count], rows = rows[:count], rows[count:]
            self._filled += count
            if self._filled == size:
                for batch in _sorted(self._run, self._keys.read(self._first, self._first + size), ceil_div(size, 8)):
                    self._receive(batch)
                self._first, self._filled = self._first + size, 0


def _sorted(rows: np.ndarray, keys: np.ndarray, most: int) -> Iterator[np.ndarray]:
    order = ascending(keys)
    return (rows.take(order[low:high], 0) for low, high in ranges(0, len(order), most))


@dataclass(frozen=True)
class _Maps:
    origins: DiskArray  # the input row of each output row
    places: DiskArray  # the output row of each input row


def add_permutation(
    tasks: Tasks, label: str, source: DiskArray, load_origins: Callable[[], np.ndarray], target: RawArray, fixed: int
) -> None:
    """Declare the tasks for target[i] = source[origins[i]]. Loading and inverting the origins takes `fixed` bytes."""
    (maps,) = tasks.add(f"mapping {label}", [partial(_spill_maps, load_origins, tasks.scratch)], fixed=fixed, useful=0)
    origins, places = maps.part("origins"), maps.part("places")

    wide = 4 * source.row_bytes  # so that a batch has room for at least one row
    room = tasks.even_room(f"spilling {label}", wide)
    size = _batch_rows(source, room)
    useful = min(room, 2 * len(source) * (source.row_bytes + INDEX_BYTES))
    writers = [Delayed(_write_run, source, places, *rows, tasks.scratch) for rows in ranges(0, len(source), size)]
    runs = tasks.add(f"spilling {label}", writers, fixed=wide, least=useful, useful=useful, frees=[places])
    add_merge(tasks, label, runs, size, origins, target, frees=[origins, *runs])


def add_merge(
    tasks: Tasks,
    label: str,
    spills: Sequence[DiskArray | Task[DiskArray]],
    run_rows: int,
    origins: DiskArray | Task[DiskArray],
    target: RawArray,
    frees: Sequence[object] = (),
) -> None:
    """Declare the tasks that fill `target` from runs of `run_rows` rows: a spill for each, or one that has them all."""
    batch = max(LEAST_BATCH, READ_BYTES * ceil_div(len(target), run_rows))
    useful = min(batch * 8 // 5, 2 * len(target) * (target.row_bytes + INDEX_BYTES))
    count = round_up(target.nbytes // MOST_PER_TASK + 1, tasks.width)
    groups = target.chunk_ranges(max(1, ceil_div(len(target.chunk_ranges()), count)))
    gatherers = [Delayed(_write_chunks, list(spills), run_rows, origins, target, *rows) for rows in groups]
    tasks.add(f"writing {label}", gatherers, fixed=4 * target.row_bytes, useful=useful, frees=frees)


def permute_rows(
    tasks: Tasks, label: str, source: DiskArray, load_origins: Callable[[], np.ndarray], target: RawArray, fixed: int
) -> None:
    add_permutation(tasks, label, source, load_origins, target, fixed)
    tasks.wait()


def _batch_rows(array: DiskArray, room: int) -> int:
    return max(1, room * 5 // 8 // (array.row_bytes + INDEX_BYTES))


def _spill_maps(load_origins: Callable[[], np.ndarray], folder: Path, room: int) -> _Maps:
    origins = load_origins()
    return _Maps(spill(folder, origins, room // 2), spill(folder, inverse(origins), room // 2))


def _write_run(source: DiskArray, places: DiskArray, low: int, high: int, folder: Path, room: int) -> DiskArray:
    spool, most = Spool(folder, source.dtype, room // 8, source.shape[1:]), _batch_rows(source, min(room // 8, MIB))
    for batch in _sorted(source.read(low, high), places.read(low, high), most):
        spool.append(batch)
    return spool.close()


def _write_chunks(
    spills: list[DiskArray], run_rows: int, origins: DiskArray, target: RawArray, low: int, high: int, room: int
) -> None:
    def batches() -> Iterator[np.ndarray]:
        runs = ceil_div(len(origins), run_rows)
        taken = np.zeros(runs, np.int64)  # rows of each run that belong before this point
        for before in origins.batches(room // 32, 0, low):
            taken += np.bincount(before // run_rows, minlength=runs)
        most = ceil_div(size := min(high - low, _batch_rows(target, room)), 4)
        rows = np.empty((size, *target.shape[1:]), target.dtype)
        whole, buffer = _as_items(rows), aligned_bytes(most * target.row_bytes + PAGE)
        for wanted in origins.batches(size, low, high):
            slots, counts = ascending(run_of := wanted // run_rows), np.bincount(run_of, minlength=runs)
            for run in np.flatnonzero(counts).tolist():
                number, first = divmod(run * run_rows + taken.item(run), len(spills[0]))
                for start, stop in ranges(first, first + counts.item(run), most):
                    whole[slots[: stop - start]] = _as_items(spills[number].read_into(start, stop, buffer))
                    slots = slots[stop - start :]
            taken += counts
            yield rows[: len(wanted)]

    target.write(low, high, batches())


def _as_items(rows: np.ndarray) -> np.ndarray:
    """View each row as one value, which NumPy then moves in one step."""
    return rows.reshape(-1).view(f"V{rows[0].nbytes}") if rows.size else rows
