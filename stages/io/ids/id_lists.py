"""Files that list some of a graph's nodes by id, or mark them in a mask."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from outcrop.pipeline.base.progress import note
from outcrop.pipeline.memory.disk import DiskArray, spill
from outcrop.pipeline.stage import InputError
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.io.formats.array import to_arrow
from outcrop.stages.io.formats.cells import ID_TYPES, is_text
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Expected, Table
from outcrop.stages.io.ids.masks import mask_rows, open_mask
from outcrop.stages.io.ids.node_set import Index, NodeSet, spill_ids
from outcrop.stages.io.readers import open_table

ID_LIST = Expected(1, lambda cells: "id" in map(str.lower, cells))


def _open(file: File, index: Index) -> tuple[Table, int]:
    table = open_table(file, ID_LIST)
    if not (table.typed or file.delimiter or table.row_numbers()) and len(table.names) > 1 and table.find("id") is None:
        table = open_table(file := file.model_copy(update={"delimiter": ","}), ID_LIST)  # ids may have spaces in them
    if table.layout.header_is_guess and index.find(pa.array(table.names[:1], pa.large_string()))[0] >= 0:
        table = open_table(file.model_copy(update={"header": False}), ID_LIST)
    if (named := table.find("id")) is not None:
        return table, named
    if len(table.names) - len(numbers := table.row_numbers()) != 1:
        raise InputError(f"{table.path} has {len(table.names)} columns and none named 'id'. Give one list of ids.")
    return table, next(column for column in range(len(table.names)) if column not in numbers)


def listed_rows(file: File, index: Index, room: int, fold: int | None = None) -> Iterator[np.ndarray]:
    """Yield the ingest rows of a file's ids, in its order. `fold` chooses among several masks."""
    if mask := open_mask(file, index.nodes, fold):
        yield from mask_rows(mask, index.nodes, room)
        return
    table, column = _open(file, index)
    if table.layout.header_is_guess:
        note(f"{table.path.name}: {table.describe(column)} is no node, and was taken for a header")
    for first, (cells,) in table.read([column], room):
        yield index.rows(cells, table, first)
    for remark in table.remarks():
        note(remark)


def mark_rows(file: File, index: Index, marks: np.ndarray, bit: int, room: int, fold: int | None = None) -> None:
    """Set a bit, which must be clear, in the mark of each node that a file lists."""
    listed = 0
    for rows in listed_rows(file, index, room, fold):
        marks[rows] |= bit
        listed += len(rows)
    if repeats := listed - np.count_nonzero(marks & bit):
        note(f"{file.path.name}: {repeats:,} id(s) repeat earlier ones; each node is taken once")


def mark_listed(tasks: Tasks, ids: ColdArray, file: File) -> DiskArray:
    """Return a byte for each node of a stored graph: 1 if the file lists it, and otherwise 0."""
    nodes = stored_nodes(tasks, ids)
    find = partial(_marks, nodes, file, tasks.scratch)
    fixed = nodes.index_bytes + 2 * nodes.count
    return tasks.run_one("finding nodes", find, fixed=fixed, useful=nodes.count * BYTES_PER_CELL)


def stored_nodes(tasks: Tasks, ids: ColdArray, indexed: bool = True) -> NodeSet:
    nodes = tasks.run_one("reading ids", partial(_stored_nodes, ids, tasks.scratch), useful=0)
    index = partial(nodes.indexed, str, tasks.scratch)
    return tasks.run_one("indexing ids", index, fixed=nodes.index_bytes, useful=0) if indexed else nodes


def _stored_nodes(ids: ColdArray, folder: Path, room: int) -> NodeSet:
    batches = (to_arrow(batch) for _, batch in ids.batches())
    typed = (batch.cast(ID_TYPES["text"]) if is_text(batch) else batch for batch in batches)
    return spill_ids(typed, "those of the graph", folder, room // 2)


def _marks(nodes: NodeSet, file: File, folder: Path, room: int) -> DiskArray:
    marks = np.zeros(nodes.count, np.uint8)
    mark_rows(file, Index(nodes), marks, 1, room // 2)
    return spill(folder, marks, room // 2)
