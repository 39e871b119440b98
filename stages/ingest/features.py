"""Features to a stored matrix."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from outcrop.pipeline.base.sizes import MIB, ceil_div, ranges
from outcrop.pipeline.stage import Context, Facts, InputError
from outcrop.pipeline.store.arrays import RawArray
from outcrop.stages.graph.edge_writer import write_edges
from outcrop.stages.graph.features import SPARSE, find_fullest
from outcrop.stages.graph.jit.noise import add_normal
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.graph.sort.external_sort import Entries, Rules, task_count
from outcrop.stages.ingest.edges.shares import find_pieces
from outcrop.stages.ingest.inputs.opened_files import Rows
from outcrop.stages.ingest.nodes.matrices import as_array, sparse_entries
from outcrop.stages.ingest.nodes.node_keys import RandomFeatures
from outcrop.stages.io.formats.array import Array, finite_rows, not_finite
from outcrop.stages.io.formats.npz import SparseFile
from outcrop.stages.io.formats.number_lists import feature_array
from outcrop.stages.io.formats.table import Columns
from outcrop.stages.io.ids.node_set import NodeSet

MOST_USEFUL = 48 * MIB
GROUPS_PER_TASK = 4  # of a table, at least, since a task reads part of one in vain
PAGE_BYTES, BYTES_PER_STORED_VALUE = 4 * MIB, 32  # what Parquet holds of each column that it reads: the less of these

node_features = partial(
    finite_rows, what="the feature", advice="; for the columns of a table, `encode: auto` fills gaps"
)


class _Random(Array):
    """A node's row depends on the seed, its type and its id alone, so it is the same in any graph and any order."""

    def __init__(self, keys: RandomFeatures, nodes: NodeSet, node_type: str) -> None:
        self.path, self.shape, self.dtype = Path("random"), (nodes.count, keys.random), np.dtype(np.float32)
        salt = xxhash.xxh32_intdigest(node_type.encode()) << 31 if node_type else 0
        self._key, self._nodes = stream(keys.seed ^ salt), nodes

    def batches(self, low: int, high: int, rows: int) -> Iterator[np.ndarray]:
        for start, stop in ranges(low, high, min(rows, 2048)):
            ids, block = self._nodes.read(start, stop), np.zeros((stop - start, self.width), np.float32)
            if self._nodes.kind == "text":
                ids = np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in ids.tolist()], np.uint64)
            add_normal(self._key, ids.view(np.int64), block)
            yield block


class _Padded(Array):
    """The rows of the nodes that were listed, and zeros for those that the edges added."""

    def __init__(self, array: Array, count: int) -> None:
        self.path, self.shape, self.dtype, self._array = array.path, (count, array.width), array.dtype, array
        self.seekable, self.working_bytes = array.seekable, array.working_bytes

    def batches(self, low: int, high: int, rows: int) -> Iterator[np.ndarray]:
        if low < (listed := self._array.shape[0]):
            yield from self._array.batches(low, min(high, listed), rows)
        for start, stop in ranges(max(low, listed), high, rows):
            yield np.zeros((stop - start, self.width), self.dtype)

    def place(self, row: int, column: int) -> str:
        return self._array.place(row, column)


def write_features(context: Context, source: Rows | RandomFeatures, nodes: NodeSet, node_type: str) -> Facts:
    """Dense rows spill nothing, so their tasks are only declared, and run beside the sort of the edges."""
    if isinstance(source, RandomFeatures):
        return store_features(context, _Random(source, nodes, node_type))
    if isinstance(source, Columns):
        return _store_columns(context, source, nodes)
    if isinstance(source, SparseFile) and source.stays_sparse and not node_type:
        return _store_sparse(context, source, nodes.count)
    with as_array(context.tasks, source) as array:
        facts = store_features(context, _Padded(array, nodes.count))
        if isinstance(source, SparseFile):
            context.tasks.wait()  # its sorted entries are freed next
        return facts


def _store_columns(context: Context, source: Columns, nodes: NodeSet) -> Facts:
    """Tasks share the table if it is known at which row each of its groups begins."""
    tasks, table, listed = context.tasks, source.table, nodes.count - nodes.added
    if (count := task_count(tasks, listed * feature_array(source, 0).width)) > 1:
        pieces = 2 * GROUPS_PER_TASK * count
        find_pieces(tasks, {file: 1 + pieces * file.rows // max(1, table.rows) for file in table.files()})
    array = feature_array(source, listed)
    largest = max((rows for _, rows in array.groups), default=nodes.count)
    if (rows := max(GROUPS_PER_TASK * largest, ceil_div(nodes.count, count))) < nodes.count and table.typed:
        pages = min(PAGE_BYTES * len(source.columns), BYTES_PER_STORED_VALUE * largest * array.width)
        array.working_bytes += min(pages, tasks.budget.free // 2)
    return store_features(context, _Padded(array, nodes.count), task_rows=rows)


def write_feature_names(context: Context, names: list[str]) -> None:
    """They are a piece of their own, so that stages which replace the features keep the names."""

    def write() -> Facts:
        context.draft.cold("feature_names").save(np.array(names, np.dtypes.StringDType()))
        return {}

    context.draft.piece("feature_names", names, write, slow=False)


def _store_sparse(context: Context, matrix: SparseFile, rows: int) -> Facts:
    """Repeats add, as in SciPy."""
    width, sources = matrix.shape[1], [partial(_finite_entries, matrix)]
    write_edges(context, sources, Rules(width, weighted=True, merge=True), matrix.count, names=SPARSE, rows=rows)
    count = partial(find_fullest, context.draft.made(SPARSE[0]))
    return {"features": width, "fullest": context.tasks.run_one("counting features", count, fixed=16 * rows, useful=0)}


def _finite_entries(matrix: SparseFile, room: int) -> Iterator[Entries]:
    for rows, columns, values in sparse_entries(matrix, room):
        if not np.isfinite(values[at := np.argmin(np.isfinite(values))]):
            raise not_finite(f"{matrix.path}, row {rows[at]}, column {columns[at]} (from 0)", values[at], "the feature")
        yield rows, columns, values


def store_features(context: Context, array: Array, frees: Sequence[Any] = (), task_rows: int = 0) -> Facts:
    """A task takes whole chunks with at least `task_rows`. By default that is one, or all if the array cannot seek."""
    if array.dtype.kind not in "biuf" or array.width == 0:
        raise InputError(f"{array.path} holds {array.dtype} in shape {array.shape}. Features must be numbers.")
    count = array.shape[0]
    dtype = np.float16 if array.dtype.name == "float16" else np.float32
    target = context.draft.raw("features", (count, array.width), dtype)
    spans = target.chunk_ranges(ceil_div(task_rows or (1 if array.seekable else count), target.chunk_rows))
    writers = [partial(_write, array, target, *span) for span in spans]
    useful = min(MOST_USEFUL, count * array.row_bytes)
    context.tasks.add("writing features", writers, fixed=array.row_bytes, useful=useful, frees=frees)
    return {"features": array.width, "feature_bytes": target.dtype.itemsize}


def _write(array: Array, target: RawArray, low: int, high: int, room: int) -> None:
    target.write(low, high, (node_features(array, *batch, target.dtype) for batch in array.read(low, high, room)))
