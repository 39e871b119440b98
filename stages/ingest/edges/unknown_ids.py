"""The edges that name no node, for `unknown_ids: drop`, and the rows of edges that an encoding is fitted on."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import Context, InputError
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.edges.shares import Ends, Indexes, bundle, cut
from outcrop.stages.ingest.nodes.splits import split_bits
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Part, in_row_order
from outcrop.stages.io.ids.node_set import Index


def _known(edges: EdgeTable, ends: Sequence[Index], batch: Sequence[pa.Array], first: int) -> np.ndarray:
    """Return in shape (2, rows) whether each endpoint is a node."""
    return np.stack(
        [index.rows_if_known(cells, edges.table, first) >= 0 for index, cells in zip(ends, batch, strict=False)]
    )


def _count(edges: EdgeTable, ends: Sequence[Index], part: Part | None, room: int) -> tuple[int, int, Any]:
    """Return the rows, those that name no node, and one such id with its end."""
    rows, strays, stray = 0, 0, None
    for first, batch in edges.table.read([edges.src, edges.dst], room, part):
        (known,) = in_row_order(lambda row, cells: _known(edges, ends, cells, row), first, batch)
        if stray is None and not known.all():
            at, end = divmod(int(known.T.argmin()), 2)
            stray = batch[end][at].cast(pa.string()).as_py(), end
        rows, strays = rows + known.shape[1], strays + known.shape[1] - int(known.all(0).sum())
    return rows, strays, stray


def _count_share(share: Sequence[tuple[EdgeTable, Ends, Part | None]], room: int) -> list[tuple[int, int, Any]]:
    indexes = Indexes()
    return [_count(edges, indexes.of(ends), part, room) for edges, ends, part in share]


def count_dropped(listed: Sequence[EdgeTable], ends: Sequence[Ends], context: Context) -> list[int]:
    """Return how many rows of each table name no node."""
    tasks, tables = context.tasks, [edges.table for edges in listed]
    with tasks.scope("unknown ids"):
        shares = bundle(tasks, tables, parts := cut(tasks, tables), ends)
    counters = [
        partial(_count_share, [(listed[one], ends[one], parts[one][at]) for one, at in each]) for each in shares
    ]
    fixed = max(each.index_bytes + table.working_bytes for each, table in zip(ends, tables, strict=True))
    found = tasks.run("finding unknown ids", counters, fixed=fixed, useful=BYTES_PER_CELL << 17)
    totals: list[tuple[int, int, Any]] = [(0, 0, None)] * len(tables)
    for (number, _), (rows, dropped, stray) in zip(chain(*shares), chain(*found), strict=True):
        totals[number] = totals[number][0] + rows, totals[number][1] + dropped, totals[number][2] or stray
    for table, nodes, (rows, dropped, stray) in zip(tables, ends, totals, strict=True):
        if dropped and dropped == rows:
            raise InputError(
                f"{table.path}: every edge names an unknown node, such as {stray[0]!r}; the nodes are "
                f"{nodes[stray[1]].origin}. Check `edges.src`, `edges.dst` and `nodes.id`, and that the ids are spelt "
                "alike."
            )
        if dropped:
            share = f"{dropped:,} of {rows:,} edge(s)"
            context.say(f"{table.path.name}: {share} name an unknown node, such as {stray[0]!r}, and are dropped")
    return [dropped for _, dropped, _ in totals]


def mark_training_edges(edges: EdgeTable, nodes: Ends | None, folder: Path, room: int) -> DiskArray:
    """Mark the rows that `edges.split` calls training, if it is given, and that name only `nodes`, if those are."""
    table, ends, marks, count = edges.table, nodes and Indexes().of(nodes), Spool(folder, bool, room // 8), 0
    columns = [edges.src, edges.dst, *([] if edges.split is None else [edges.split])]
    for first, batch in table.read(columns, room // 2):
        taken = np.ones(len(batch[0]), bool)
        if edges.split is not None:
            taken &= split_bits(batch[2], table, edges.split, first) == SPLITS["train"]
        if ends:
            taken &= _known(edges, ends, batch, first).all(0)
        marks.append(taken)
        count += int(taken.sum())
    if edges.split is not None and not count:
        raise InputError(
            f"{table.path}: {table.describe(edges.split)} marks no edge as train, so there is none to fit the encoding "
            "on. Mark some, or apply an earlier encoding with `encode: {like: STAGE}`."
        )
    return marks.close()
