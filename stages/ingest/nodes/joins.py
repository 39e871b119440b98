"""Join a table to the nodes by id.

No cell moves here. The table is read in its own order, without the rows that name no node, and with a row of nulls at
its end for each node that it lacks. What is made of those rows is then put in the nodes' order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import numpy as np
import pyarrow as pa

from outcrop.pipeline.base.progress import note
from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import InputError
from outcrop.pipeline.store.arrays import RawArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.permutation import add_permutation, inverse
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Batch, Part, Table
from outcrop.stages.io.ids.node_set import Index, NodeSet

SCAN_ROWS = 1 << 14


@dataclass(frozen=True)
class Match:
    """How a table's rows fit the nodes."""

    matched: int  # rows that name a node
    kept: DiskArray | None = None  # whether each row does, unless all do
    order: DiskArray | None = None  # the node of each of those and then of each row of nulls, unless they count up
    added: int = 0  # the last rows of nulls, which stand for nodes that the edges added


class MatchedTable(Table):
    def __init__(self, table: Table, nodes: NodeSet, match: Match) -> None:
        self.path, self.names, self.rows = table.path, table.names, nodes.count
        self.typed, self.layout, self.working_bytes = table.typed, table.layout, table.working_bytes
        self.match, self._table, self._nodes = match, table, nodes

    def batches(self, columns: Sequence[int], rows: int, part: Part | None = None) -> Iterator[Batch]:
        done, kept, types = 0, self.match.kept, [pa.string()] * len(columns)
        for first, batch in self._table.batches(columns, rows):
            if kept is not None:
                taken = pa.array(kept.read(first, first + len(batch[0])))
                batch = [cells.filter(taken) for cells in batch]
            if len(batch[0]):
                yield done, batch
            done, types = done + len(batch[0]), [cells.type for cells in batch]
        if done != self.match.matched:
            raise InputError(
                f"{self.path} has {done} rows, but there are {self.match.matched} nodes. Give one for each."
            )
        for low, high in ranges(done, self.rows, rows):
            yield low, [pa.nulls(high - low, kind) for kind in types]

    def place(self, row: int) -> str:
        kept, order = self.match.kept, self.match.order
        if row >= self.match.matched:
            node = row if order is None else int(order.read(row, row + 1)[0])
            return f"{self.path}, which has no row for node {self._nodes.read(node, node + 1).tolist()[0]!r}"
        for low, high in ranges(0, 0 if kept is None else len(kept), SCAN_ROWS):
            assert kept is not None
            if row < len(taken := np.flatnonzero(kept.read(low, high))):
                return self._table.place(low + int(taken[row]))
            row -= len(taken)
        return self._table.place(row)

    def remarks(self) -> list[str]:
        return self._table.remarks()


def padded(table: Table, nodes: NodeSet) -> Table:
    """Extend a table that has a row for each node that was listed."""
    return MatchedTable(table, nodes, Match(nodes.count - nodes.added, added=nodes.added)) if nodes.added else table


def joined(tasks: Tasks, table: Table, ids: int, nodes: NodeSet) -> MatchedTable:
    find = partial(_match, table, ids, nodes, tasks.scratch)
    fixed, useful = nodes.index_bytes + nodes.count + table.working_bytes, 4 * BYTES_PER_CELL * table.rows
    return MatchedTable(table, nodes, tasks.run_one("matching ids", find, fixed=fixed, useful=useful))


def _match(table: Table, ids: int, nodes: NodeSet, folder: Path, room: int) -> Match:
    index, seen, name = Index(nodes), np.zeros(nodes.count, bool), table.path.name
    kept, order = Spool(folder, bool, room // 8), Spool(folder, np.int32, room // 8)
    matched, strays, in_order, stray = 0, 0, True, None
    for first, (cells,) in table.read([ids], room // 2):
        rows = index.rows_if_known(cells, table, first)
        kept.append(known := rows >= 0)
        if not known.all():
            stray = stray if strays else cells[int(known.argmin())].as_py()
            strays, rows = strays + len(rows) - int(known.sum()), rows[known]
        order.append(rows)
        in_order = in_order and np.array_equal(rows, np.arange(matched, matched + len(rows)))
        seen[rows], matched = True, matched + len(rows)
    if np.count_nonzero(seen) < matched:
        _refuse_repeat(table, ids, index, seen, room // 2)
    if not (matched or strays):
        raise InputError(f"{table.path} has no rows. Check the export, or remove the table from `nodes`.")
    if not matched:
        raise InputError(
            f"{table.path}: no value of {table.describe(ids)}, such as {stray!r}, is a node; the nodes are "
            f"{nodes.origin}. Name the right column in the table's `id`, or spell the ids alike."
        )
    for low, high in ranges(0, nodes.count, max(1, room // 32)):
        order.append(low + np.flatnonzero(~seen[low:high]))
    if strays:
        note(f"{name}: {strays:,} row(s) name no node, such as {stray!r}, and are left out")
    if matched < nodes.count:
        note(f"{name}: {nodes.count - matched:,} node(s) have no row, so their cells count as empty")
    added = nodes.added - int(np.count_nonzero(seen[nodes.count - nodes.added :]))
    return Match(matched, kept.close() if strays else None, None if in_order else order.close(), added)


def _refuse_repeat(table: Table, ids: int, index: Index, seen: np.ndarray, room: int) -> NoReturn:
    seen.fill(False)
    for first, (cells,) in table.read([ids], room):
        places = np.flatnonzero((rows := index.rows_if_known(cells, table, first)) >= 0)
        again = np.ones(len(places), bool)
        again[np.unique(rows[places], return_index=True)[1]] = False
        if (again := again | seen[rows[places]]).any():
            at = int(places[again.argmax()])
            raise InputError(
                f"{table.place(first + at)}: id {cells[at].as_py()!r} is on an earlier row too. A table that is joined "
                "has at most one row for each node: keep one, or sum them up."
            )
        seen[rows[places]] = True
    raise InputError(f"{table.path} changed during the run. Run again once it is complete.")


def order_of(source: object) -> DiskArray | None:
    """Return the node of each row of a table, unless row i is node i."""
    return source.match.order if isinstance(source, MatchedTable) else None


def by_node(values: np.ndarray, table: object) -> np.ndarray:
    """Put a value for each row of a table in the order of the nodes."""
    if (order := order_of(table)) is None:
        return values
    placed = np.empty_like(values)
    for low, high in ranges(0, len(order), SCAN_ROWS):
        placed[order.read(low, high)] = values[low:high]
    return placed


def _origins(order: DiskArray) -> np.ndarray:
    return inverse(order.read())


def add_reordering(tasks: Tasks, label: str, rows: DiskArray, order: DiskArray, target: RawArray) -> None:
    """Declare the tasks that do as `by_node` does, on disk."""
    add_permutation(tasks, label, rows, partial(_origins, order), target, 2 * order.nbytes)
