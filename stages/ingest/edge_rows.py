"""The rows of the edge table as entries for the sort, with their weights, features and types."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from outcrop.pipeline.stage import Context, Facts, InputError
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.edge_writer import write_edges
from outcrop.stages.graph.sort.external_sort import Entries, Rules, task_count
from outcrop.stages.graph.sort.payload import Payload
from outcrop.stages.graph.sort.runs import NO_VALUES
from outcrop.stages.ingest.edge_values import (
    EdgeValues,
    EncodedColumns,
    FeatureColumns,
    RowCursor,
    Rows,
    count_types,
    finite_features,
    whole_types,
)
from outcrop.stages.ingest.edges.edge_table import UNKNOWN, EdgeTable
from outcrop.stages.ingest.edges.unknown_ids import count_dropped
from outcrop.stages.ingest.nodes.matrices import as_array
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.cells import as_weights
from outcrop.stages.io.formats.columns import ColumnArray
from outcrop.stages.io.formats.number_lists import feature_array
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Columns, Part, Table
from outcrop.stages.io.ids.node_set import Index, NodeSet


def store_edges(
    edges: EdgeTable, values: EdgeValues, nodes: NodeSet, rules: Rules, drops: bool, context: Context
) -> Facts:
    """Return what was found in the edges, and the facts of their features and types if they have any.

    With `drops`, an edge that names no node is left out.
    """
    found = {"dropped_edges": count_dropped(edges, nodes, context)} if drops else {}
    return _store(edges, values, nodes, rules, bool(found.get("dropped_edges")), context) | found


def _store(edges: EdgeTable, values: EdgeValues, nodes: NodeSet, rules: Rules, drops: bool, context: Context) -> Facts:
    table, tasks = edges.table, context.tasks
    parts, fixed = table.parts(task_count(tasks, table.rows)), nodes.index_bytes + table.working_bytes
    if not (values.width or values.typed):
        sources = [partial(edge_entries, edges, nodes, drops, part) for part in parts]
        return write_edges(context, sources, rules, table.rows, fixed)

    with ExitStack() as spills:
        arrays = {key: _as_array(tasks, key, rows, spills) for key, rows in values.arrays.items()}
        parts = parts if all(array.seekable for array in arrays.values()) else [None]
        spans = _row_spans(tasks, table, parts, arrays) if arrays else [(0, 0)] * len(parts)
        relations = 0
        if types := arrays.get("edge_type"):
            relations = tasks.run_one("counting types", partial(count_types, types), fixed=types.row_bytes, useful=0)
        payload = Payload(values.width, relations, rules.weighted)
        reader = _Reader(edges, nodes, drops, payload, values.columns, arrays.get("edge_features"), types)
        sources = [partial(reader.entries, part, span) for part, span in zip(parts, spans, strict=True)]
        fixed += values.working_bytes + BYTES_PER_CELL * payload.words
        found = write_edges(context, sources, replace(rules, payload=payload), table.rows, fixed)
    facts = {"edge_features": values.width, "relations": relations * (1 + rules.mirror)}
    return found | {name: count for name, count in facts.items() if count}


def _as_array(tasks: Tasks, key: str, rows: Rows, spills: ExitStack) -> Array:
    with tasks.scope(key):
        if not isinstance(rows, Columns):
            return spills.enter_context(as_array(tasks, rows))
        count = tasks.run_one("counting rows", rows.table.count_all, fixed=rows.table.working_bytes, useful=0)
        what = "the edge's type" if key == "edge_type" else "the edge feature"
        return ColumnArray(feature_array(rows, 0).table, rows.columns, count, what)


def _row_spans(tasks: Tasks, table: Table, parts: list[Part | None], arrays: dict[str, Array]) -> list[tuple[int, int]]:
    """Return the rows of the whole table that each part has. Text does not say where a file's rows begin."""
    if table.counted and len(parts) <= 1:
        counts = [table.rows] * len(parts)
    else:
        counters = [partial(_count_rows, table, part) for part in parts]
        counts = tasks.run("counting edges", counters, fixed=table.working_bytes, useful=BYTES_PER_CELL << 16)
    for key, array in arrays.items():
        if array.shape[0] != sum(counts):
            raise InputError(
                f"{array.path} has {array.shape[0]:,} rows, but {table.path.name} has {sum(counts):,} edges. Give "
                f"`{key}` one row for each edge as it is listed, before any is mirrored or dropped."
            )
    return list(pairwise(accumulate(counts, initial=0)))


def _count_rows(table: Table, part: Part | None, room: int) -> int:
    return sum(len(cells) for _, (cells,) in table.read([0], room, part))


def _columns(edges: EdgeTable) -> list[int]:
    return [edges.src, edges.dst] if edges.weight is None else [edges.src, edges.dst, edges.weight]


def _entries(table: Table, index: Index, drops: bool, first: int, cells: list[pa.Array]) -> Entries:
    src, dst, *weight = cells
    find = index.rows_if_known if drops else partial(index.rows, advice=UNKNOWN)
    sources, targets = find(src, table, first), find(dst, table, first)
    return targets, sources, as_weights(weight[0], table, first) if weight else NO_VALUES


def _between_nodes(targets: np.ndarray, sources: np.ndarray, values: np.ndarray) -> Entries:
    kept = (targets >= 0) & (sources >= 0)
    return targets[kept], sources[kept], values[kept] if len(values) else values


def edge_entries(edges: EdgeTable, nodes: NodeSet, drops: bool, part: Part | None, room: int) -> Iterator[Entries]:
    index = Index(nodes)
    for first, cells in edges.table.read(_columns(edges), room, part):
        entries = _entries(edges.table, index, drops, first, cells)
        targets, sources, weights = _between_nodes(*entries) if drops else entries
        yield targets, sources, weights
        if edges.preamble.mirror < 0:
            apart = sources != targets
            yield sources[apart], targets[apart], NO_VALUES if edges.weight is None else -weights[apart]


@dataclass(frozen=True)
class _Reader:
    """Reads edges that have a payload."""

    edges: EdgeTable
    nodes: NodeSet
    drops: bool
    payload: Payload
    columns: FeatureColumns | EncodedColumns | None
    features: Array | None
    types: Array | None

    def entries(self, part: Part | None, span: tuple[int, int], room: int) -> Iterator[Entries]:
        """`span` is the arrays' rows that belong to this part of the table."""
        index, own, listed = Index(self.nodes), _columns(self.edges), self.columns
        features = self.features and RowCursor(self.features, finite_features, *span, room // 3)
        types = self.types and RowCursor(self.types, whole_types, *span, room // 6)
        table, columns = (listed.table, own + listed.columns) if listed else (self.edges.table, own)
        rows = max(1, room // 2 // (BYTES_PER_CELL * (2 + self.payload.words)))
        for first, cells in table.batches(columns, rows, part):
            targets, sources, weights = _entries(self.edges.table, index, self.drops, first, cells[: len(own)])
            found: np.ndarray | None = listed.rows(cells[len(own) :], first) if listed else None
            found = features.take(len(targets)) if features else found
            payload = self.payload.pack(found, types.take(len(targets)) if types else None, weights)
            yield _between_nodes(targets, sources, payload) if self.drops else (targets, sources, payload)
