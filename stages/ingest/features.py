"""Feature arrays to a dense stored matrix."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from outcrop.pipeline.context import Context
from outcrop.pipeline.errors import InputError
from outcrop.pipeline.sizes import MIB, ranges
from outcrop.pipeline.stage import Facts
from outcrop.pipeline.store.arrays import RawArray
from outcrop.stages.graph.adjacency import BYTES_PER_ENTRY, Adjacency
from outcrop.stages.graph.sorting import Entries, EntrySource, Rules, sort_entries
from outcrop.stages.ingest.npy import NpyFile
from outcrop.stages.ingest.npz import SparseFile

BYTES_PER_VALUE = 32  # as read, converted and checked, for this batch and the last
MOST_USEFUL = 32 * MIB


def write_features(context: Context, array: NpyFile | SparseFile) -> Facts:
    rows, width = (*array.shape, 1)[:2]
    if array.dtype.kind not in "biuf" or width == 0:
        raise InputError(f"{array.path} holds {array.dtype} in shape {array.shape}. Features must be numbers.")
    target = context.draft.raw("features", (rows, width), np.float16 if array.dtype.name == "float16" else np.float32)
    tasks, fixed = context.tasks, width * BYTES_PER_VALUE
    useful = min(MOST_USEFUL, rows * fixed)
    if isinstance(array, NpyFile):
        writers = [partial(_write_dense, array, target, *chunk) for chunk in target.chunk_ranges()]
    else:
        source: EntrySource = partial(_sparse_entries, array)
        if array.layout != "csr":
            entries = sort_entries(tasks, "features", [source], Rules(width, weighted=True), expected=array.count)
            source = Adjacency.spilled(tasks, entries, rows).entries
        writers = [partial(_write_sparse, array, source, target)]  # an inflating stream has one reader
    tasks.run("writing features", writers, fixed=fixed, useful=useful)
    return {"features": width, "feature_bytes": target.dtype.itemsize}


def _checked(rows: np.ndarray, first: int, array: NpyFile | SparseFile, target: RawArray) -> np.ndarray:
    with np.errstate(over="ignore"):
        converted = np.ascontiguousarray(rows, target.dtype)
    if not np.isfinite(converted).all():
        row, column = divmod(int(np.argmin(np.isfinite(converted))), rows.shape[1])
        found = "NaN" if np.isnan(rows[row, column]) else rows[row, column]
        raise InputError(
            f"{array.path}: the feature in row {first + row}, column {column} (from 0) is {found}. "
            "Replace it with a finite number that fits float32."
        )
    return converted


def _write_dense(array: NpyFile, target: RawArray, low: int, high: int, room: int) -> None:
    spans = ranges(low, high, max(1, room // (array.width * BYTES_PER_VALUE)))
    target.write(low, high, (_checked(array.read(start, stop), start, array, target) for start, stop in spans))


def _sparse_entries(array: SparseFile, room: int) -> Iterator[Entries]:
    for rows, columns, values in array.entries(room // BYTES_PER_ENTRY):
        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
        yield rows, columns, values


def _write_sparse(array: SparseFile, source: EntrySource, target: RawArray, room: int) -> None:
    """Densify entries that come in row order. Repeats add, as in SciPy."""

    def blocks() -> Iterator[np.ndarray]:
        width = target.shape[1]
        size = max(1, room // 2 // (width * 8))
        batches = source(room // 2)
        batch = next(batches, None)
        for low, high in ranges(0, len(target), size):
            block = np.zeros((high - low) * width, np.float32)
            while batch is not None:
                rows, columns, values = batch
                count = np.searchsorted(rows, high)
                np.add.at(block, (rows[:count] - low).astype(np.int64) * width + columns[:count], values[:count])
                if count < len(rows):
                    batch = rows[count:], columns[count:], values[count:]
                    break
                batch = next(batches, None)
            yield _checked(block.reshape(-1, width), low, array, target)

    target.write(0, len(target), blocks())
