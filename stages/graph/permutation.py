"""Reorder the rows of an array on disk.

Each batch of input rows is spilled in the order that the output wants them. A batch of output rows is then one short
read from each such run.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import GIB, ceil_div, ranges, round_up
from outcrop.pipeline.memory.disk import DiskArray, Spool, spill
from outcrop.pipeline.store.arrays import RawArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.task_graph import Delayed

INDEX_BYTES = 48  # for each row of a batch: its place, and sorting by it
MOST_PER_TASK = 4 * GIB  # so that a crash loses seconds


def ascending(keys: np.ndarray) -> np.ndarray:
    """Return the order that sorts `keys`, with ties left as they are."""
    return np.argsort(keys, kind="stable").astype(np.int32)


def read_ascending(keys: DiskArray) -> np.ndarray:
    return ascending(keys.read())


def inverse(order: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Return the permutation that undoes `order`, in `out` if that is given."""
    undone = np.empty(len(order), np.int32) if out is None else out
    for low, high in ranges(0, len(order), 16384):  # indexing makes 64-bit copies of its indices
        undone[order[low:high]] = np.arange(low, high, dtype=np.int32)
    return undone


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

    count = round_up(target.nbytes // MOST_PER_TASK + 1, tasks.width)
    groups = target.chunk_ranges(max(1, ceil_div(len(target.chunk_ranges()), count)))
    gatherers = [Delayed(_write_chunks, runs, size, origins, target, *rows) for rows in groups]
    tasks.add(f"writing {label}", gatherers, fixed=wide, useful=useful, frees=[origins, *runs])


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
    rows, order = source.read(low, high), np.argsort(places.read(low, high))
    spool = Spool(folder, source.dtype, room // 8, source.shape[1:])
    for start, stop in ranges(0, len(order), _batch_rows(source, min(room // 8, 1 << 20))):
        spool.append(rows[order[start:stop]])
    return spool.close()


def _write_chunks(
    runs: list[DiskArray], run_rows: int, origins: DiskArray, target: RawArray, low: int, high: int, room: int
) -> None:
    def batches() -> Iterator[np.ndarray]:
        taken = np.zeros(len(runs), np.int64)  # rows of each run that belong before this point
        for before in origins.batches(room // 32, 0, low):
            taken += np.bincount(before // run_rows, minlength=len(runs))
        size = min(high - low, _batch_rows(target, room))
        rows = np.empty((size, *target.shape[1:]), target.dtype)
        for wanted in origins.batches(size, low, high):
            run_of = wanted // run_rows
            slots = np.argsort(run_of, kind="stable")
            for index, count in enumerate(np.bincount(run_of)):
                for piece in runs[index].batches(max(1, size // 4), taken[index], taken[index] + count):
                    rows[slots[: len(piece)]] = piece
                    slots = slots[len(piece) :]
                taken[index] += count
            yield rows[: len(wanted)]

    target.write(low, high, batches())
