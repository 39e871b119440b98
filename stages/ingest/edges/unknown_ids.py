"""The edges that name no node, for `unknown_ids: drop`, and the rows of edges that an encoding is fitted on."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import Context, InputError
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.graph.sort.external_sort import task_count
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.nodes.splits import split_bits
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Part
from outcrop.stages.io.ids.node_set import Index, NodeSet


def _known(edges: EdgeTable, index: Index, room: int, part: Part | None) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
    """Yield the endpoints, and in shape (2, rows) whether each is a node."""
    for first, batch in edges.table.read([edges.src, edges.dst], room, part):
        yield batch, np.stack([index.rows_if_known(cells, edges.table, first) >= 0 for cells in batch])


def _count(edges: EdgeTable, nodes: NodeSet, part: Part | None, room: int) -> tuple[int, int, Any]:
    """Return the rows, those that name no node, and one such id."""
    rows, strays, stray = 0, 0, None
    for batch, known in _known(edges, Index(nodes), room, part):
        if stray is None and not known.all():
            at, end = divmod(int(known.T.argmin()), 2)
            stray = batch[end][at].cast(pa.string()).as_py()
        rows, strays = rows + known.shape[1], strays + known.shape[1] - int(known.all(0).sum())
    return rows, strays, stray


def count_dropped(edges: EdgeTable, nodes: NodeSet, context: Context) -> int:
    table, tasks = edges.table, context.tasks
    counters = [partial(_count, edges, nodes, part) for part in table.parts(task_count(tasks, table.rows))]
    fixed = nodes.index_bytes + table.working_bytes
    found = tasks.run("finding unknown ids", counters, fixed=fixed, useful=BYTES_PER_CELL << 17)
    rows, dropped = (sum(each[at] for each in found) for at in (0, 1))
    stray = next((each[2] for each in found if each[2] is not None), "")
    if dropped and dropped == rows:
        raise InputError(
            f"{table.path}: every edge names an unknown node, such as {stray!r}; the nodes are {nodes.origin}. Check "
            "`edges.src`, `edges.dst` and `nodes.id`, and that the ids are spelt alike."
        )
    if dropped:
        share = f"{dropped:,} of {rows:,} edge(s)"
        context.say(f"{table.path.name}: {share} name an unknown node, such as {stray!r}, and are dropped")
    return dropped


def mark_training_edges(edges: EdgeTable, nodes: NodeSet | None, folder: Path, room: int) -> DiskArray:
    """Mark the rows that `edges.split` calls training, if it is given, and that name only `nodes`, if those are."""
    table, index, marks, count = edges.table, nodes and Index(nodes), Spool(folder, bool, room // 8), 0
    columns = [edges.src, edges.dst, *([] if edges.split is None else [edges.split])]
    for first, batch in table.read(columns, room // 2):
        taken = np.ones(len(batch[0]), bool)
        if edges.split is not None:
            taken &= split_bits(batch[2], table, edges.split, first) == SPLITS["train"]
        for cells in batch[:2]:
            taken &= index.rows_if_known(cells, table, first) >= 0 if index else True
        marks.append(taken)
        count += int(taken.sum())
    if edges.split is not None and not count:
        raise InputError(
            f"{table.path}: {table.describe(edges.split)} marks no edge as train, so there is none to fit the encoding "
            "on. Mark some, or apply an earlier encoding with `encode: {like: STAGE}`."
        )
    return marks.close()
