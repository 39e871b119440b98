"""Any source of one row of numbers for each node, as a dense array."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from outcrop.pipeline.base.sizes import KIB, ranges
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.adjacency import BYTES_PER_ENTRY, Adjacency
from outcrop.stages.graph.sort.external_sort import Entries, EntrySource, Rules, sort_entries
from outcrop.stages.io.formats.array import BYTES_PER_VALUE, Array
from outcrop.stages.io.formats.npz import SparseFile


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


class _Densified(Array):
    """Entries that come in row order. Repeats add, as in SciPy."""

    seekable = False

    def __init__(self, matrix: SparseFile, entries: EntrySource) -> None:
        self.path, self.shape, self.dtype = matrix.path, matrix.shape, matrix.dtype
        self._entries = entries

    def batches(self, low: int, high: int, rows: int) -> Iterator[np.ndarray]:
        batches = self._entries(max(64 * KIB, rows * self.width * BYTES_PER_VALUE // 2))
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
