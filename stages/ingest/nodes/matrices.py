"""Any source of one row of numbers for each node, as a dense array."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from outcrop.pipeline.base.sizes import KIB, ranges
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.adjacency import BYTES_PER_ENTRY, Adjacency
from outcrop.stages.graph.sort.external_sort import Entries, EntrySource, Rules, sort_entries
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.npz import SparseFile

BYTES_PER_VALUE = 48  # as read, converted and checked, for this batch and the last


def row_bytes(array: Array) -> int:
    """Return what reading one row at a time takes."""
    return array.working_bytes + array.width * BYTES_PER_VALUE


def batch_rows(array: Array, room: int) -> int:
    return max(1, room // (array.width * BYTES_PER_VALUE))


@contextmanager
def as_array(tasks: Tasks, source: Array | SparseFile) -> Iterator[Array]:
    if isinstance(source, Array):
        yield source
    elif source.layout == "csr":
        yield _Densified(source, partial(sparse_entries, source))
    else:
        rules, entries = Rules(source.shape[1], weighted=True), partial(sparse_entries, source)
        in_order = sort_entries(tasks, source.path.name, [entries], rules, expected=source.count)
        rows = Adjacency.spilled(tasks, in_order, source.shape[0])
        yield _Densified(source, rows.entries)
        rows.offsets.delete()
        in_order.delete()


def sparse_entries(matrix: SparseFile, room: int) -> Iterator[Entries]:
    for rows, columns, values in matrix.entries(room // BYTES_PER_ENTRY):
        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
        yield rows, columns, values


@dataclass
class _Densified(Array):
    """Entries that come in row order. Repeats add, as in SciPy."""

    matrix: SparseFile
    entries: EntrySource

    seekable = False

    def __post_init__(self) -> None:
        self.path, self.shape, self.dtype = self.matrix.path, self.matrix.shape, self.matrix.dtype

    def batches(self, low: int, high: int, rows: int) -> Iterator[np.ndarray]:
        batches = self.entries(max(64 * KIB, rows * self.width * BYTES_PER_VALUE // 2))
        batch = next(batches, None)
        for start, stop in ranges(low, high, rows):
            block = np.zeros((stop - start) * self.width, np.float32)
            while batch is not None:
                at, columns, values = batch
                count = np.searchsorted(at, stop)
                np.add.at(block, (at[:count] - start).astype(np.int64) * self.width + columns[:count], values[:count])
                if count < len(at):
                    batch = at[count:], columns[count:], values[count:]
                    break
                batch = next(batches, None)
            yield block.reshape(-1, self.width)
