"""The rows of the edge tables as entries for the sort, with their weights, features and types."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from outcrop.pipeline.base.errors import placed
from outcrop.pipeline.stage import Context, Facts, InputError
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.edge_writer import write_edges
from outcrop.stages.graph.sort.external_sort import MOST_PLACES, Entries, Kind, Rules
from outcrop.stages.graph.sort.payload import Payload
from outcrop.stages.graph.sort.runs import NO_VALUES
from outcrop.stages.ingest.edges.edge_table import UNKNOWN, EdgeTable
from outcrop.stages.ingest.edges.relations import MOST_BYTES, Relations, find_relations, names_bytes
from outcrop.stages.ingest.edges.shares import Ends, Indexes, bundle, cut
from outcrop.stages.ingest.edges.unknown_ids import count_dropped
from outcrop.stages.ingest.inputs.edge_values import (
    EdgeValues,
    EncodedColumns,
    FeatureColumns,
    RowCursor,
    Rows,
    count_types,
    finite_features,
    whole_types,
)
from outcrop.stages.ingest.inputs.graph_inputs import GraphInputs, Link, naming
from outcrop.stages.ingest.inputs.type_names import Triple
from outcrop.stages.ingest.nodes.matrices import as_array
from outcrop.stages.ingest.type_scopes import within
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.cells import as_weights
from outcrop.stages.io.formats.columns import ColumnArray
from outcrop.stages.io.formats.number_lists import feature_array
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Columns, Part, Table
from outcrop.stages.io.ids.node_set import Index, NodeSet


def link_rules(link: Link, nodes: int) -> Rules:
    """Return the rules by which an edge type would be sorted alone."""
    weighted, merge = link.edges.weight is not None, link.keys.merges and not link.values.width
    return Rules(nodes, weighted, merge, link.mirrored, drop_loops=link.keys.self_loops == "drop")


def _joint_rules(inputs: GraphInputs, nodes: int) -> Rules:
    own = [link_rules(link, nodes) for link in inputs.links]
    if not inputs.typed:
        return own[0]
    kinds = []
    for number, each in enumerate(inputs.edge_types([0] * len(own))):
        rules, mirror = (own[number], each.reverse) if number < len(own) else (own[each.reverse], -1)
        kinds.append(Kind(rules.weighted, rules.merge, mirror, rules.drop_loops))
    if nodes * nodes * len(kinds) >= MOST_PLACES:
        raise InputError(
            f"a graph of {nodes:,} nodes can have {(MOST_PLACES - 1) // nodes**2:,} edge type(s), and this one has "
            f"{len(kinds):,}. Join some, or leave some out."
        )
    return Rules(nodes, any(each.weighted for each in own), kinds=tuple(kinds))


def store_edges(inputs: GraphInputs, sets: Sequence[NodeSet], context: Context) -> Facts:
    """Store all edges as one matrix. Return what was found in them, and the facts of their features and types."""
    tasks, links, firsts = context.tasks, inputs.links, list(accumulate((each.count for each in sets), initial=0))
    rules, ends = _joint_rules(inputs, firsts[-1]), [Ends(sets[link.source], sets[link.target]) for link in links]
    tables, dropped = [link.edges.table for link in links], {}
    if dropping := [at for at, link in enumerate(links) if link.keys.unknown_ids == "drop"]:
        counts = count_dropped([links[at].edges for at in dropping], [ends[at] for at in dropping], context)
        dropped = dict(zip(dropping, counts, strict=True))
    with ExitStack() as spills:
        readers = []
        for number, (link, parts) in enumerate(zip(links, cut(tasks, tables), strict=True)):
            with within(context, link) as own:
                drops, begins = bool(dropped.get(number)), (firsts[link.source], firsts[link.target])
                reader = EdgeReader(link.edges, ends[number], parts, drops, begins, number, link.triple)
                readers.append(_with_values(reader, link.values, spills, own))
        width, relations = max(link.values.width for link in links), readers[0].type_count
        if width or relations:
            rules = replace(rules, payload=Payload(width, relations, rules.weighted))
        shares = bundle(tasks, tables, [reader.parts for reader in readers], ends)
        sources = [partial(_share_entries, [(readers[one], at) for one, at in each], rules) for each in shares]
        fixed = max(each.working_bytes + link.values.working_bytes for each, link in zip(readers, links, strict=True))
        expected = sum(table.rows for table in tables)
        found = write_edges(context, sources, rules, expected, fixed + BYTES_PER_CELL * rules.words)
    facts = {"edge_features": width, "relations": relations * (1 + rules.mirror)}
    found |= {name: count for name, count in facts.items() if count}
    return found | ({"dropped_edges": sum(dropped.values())} if dropping else {})


def _with_values(reader: "EdgeReader", values: EdgeValues, spills: ExitStack, context: Context) -> "EdgeReader":
    """Give a reader the features and the types of its edges."""
    tasks, table, column = context.tasks, reader.edges.table, reader.edges.relation
    if arrays := {key: _as_array(tasks, key, rows, spills) for key, rows in values.arrays.items()}:
        parts: list[Part | None] = reader.parts if all(array.seekable for array in arrays.values()) else [None]
        spans = _row_spans(tasks, table, parts, arrays)
        reader = replace(reader, parts=parts, spans=spans, features=arrays.get("edge_features"))
    if types := arrays.get("edge_type"):
        count = tasks.run_one("counting types", partial(count_types, types), fixed=types.row_bytes, useful=0)
        reader = replace(reader, types=types, type_count=count)
    if column is not None:
        find = partial(find_relations, table, column, context.draft.cold("relation_names").path)
        relations = tasks.run_one("finding the relations", find, fixed=table.working_bytes, useful=2 * MOST_BYTES)
        reader = replace(reader, relations=relations, type_count=relations.count)
    return replace(reader, columns=values.columns)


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


def _share_entries(share: Sequence[tuple["EdgeReader", int]], rules: Rules, room: int) -> Iterator[Entries]:
    indexes = Indexes()
    for reader, at in share:
        with naming("edge", reader.triple[1]):
            yield from reader.entries(at, indexes.of(reader.ends), rules, room)


@dataclass(frozen=True)
class EdgeReader:
    """Reads one edge type."""

    edges: EdgeTable
    ends: Ends
    parts: list[Part | None]
    drops: bool = False  # an edge that names no node is left out
    firsts: tuple[int, int] = (0, 0)  # the rows at which the types of its source and its target begin
    kind: int = 0
    triple: Triple = ("", "", "")
    spans: Sequence[tuple[int, int]] = ()  # the arrays' rows that belong to each part
    columns: FeatureColumns | EncodedColumns | None = None
    features: Array | None = None
    types: Array | None = None
    relations: Relations | None = None
    type_count: int = 0

    @property
    def working_bytes(self) -> int:
        names = names_bytes(self.relations.spellings) if self.relations else 0
        return self.ends.index_bytes + self.edges.table.working_bytes + names

    def entries(self, part: int, ends: Sequence[Index], rules: Rules, room: int) -> Iterator[Entries]:
        for targets, sources, values in self._listed(part, ends, rules, room):
            if self.drops:
                kept = (targets >= 0) & (sources >= 0)
                targets, sources, values = targets[kept], sources[kept], values[kept] if len(values) else values
            yield self._placed(targets, sources, values, rules)
            if self.edges.preamble.mirror < 0:
                apart = sources != targets
                yield self._placed(sources[apart], targets[apart], -values[apart] if len(values) else values, rules)

    def _placed(self, targets: np.ndarray, sources: np.ndarray, values: np.ndarray, rules: Rules) -> Entries:
        if not rules.kinds:
            return targets, sources, values
        columns = (sources + np.int64(self.firsts[0])) * len(rules.kinds) + self.kind
        return targets + np.int64(self.firsts[1]), columns, values

    def _rows(self, index: Index, end: int, ids: pa.Array, first: int) -> np.ndarray:
        key, name = ("src_type", "dst_type")[end], self.triple[2 * end]
        with placed(f"its `{key}` is {name!r}") if name else nullcontext():
            if self.drops:
                return index.rows_if_known(ids, self.edges.table, first)
            return index.rows(ids, self.edges.table, first, UNKNOWN)

    def _listed(self, part: int, ends: Sequence[Index], rules: Rules, room: int) -> Iterator[Entries]:
        """Yield the table's rows, with nodes numbered within their types."""
        edges, listed, payload = self.edges, self.columns, rules.payload
        own = [at for at in (edges.src, edges.dst, edges.weight, edges.relation) if at is not None]
        features = self.features and RowCursor(self.features, finite_features, *self.spans[part], room // 3)
        types = self.types and RowCursor(self.types, whole_types, *self.spans[part], room // 6)
        table, columns = (listed.table, own + listed.columns) if listed else (edges.table, own)
        rows = max(1, room // (BYTES_PER_CELL * (2 * (2 + payload.words) if payload else len(own))))
        for first, cells in table.batches(columns, rows, self.parts[part]):
            sources, targets = (self._rows(ends[end], end, cells[end], first) for end in (0, 1))
            if edges.weight is not None:
                values = as_weights(cells[2], edges.table, first)
            else:
                values = np.ones(len(targets), np.float32) if rules.weighted else NO_VALUES
            if payload:
                found: np.ndarray | None = listed.rows(cells[len(own) :], first) if listed else None
                found = features.take(len(targets)) if features else found
                numbers = types.take(len(targets)) if types else None
                if self.relations:
                    numbers = self.relations.of(cells[len(own) - 1], edges.table, first)
                values = payload.pack(_widened(found, len(targets), payload.features), numbers, values)
            yield targets, sources, values


def _widened(features: np.ndarray | None, rows: int, width: int) -> np.ndarray | None:
    """Fill an edge type's features up with zeros, to those of the widest type."""
    if features is None:
        return np.zeros((rows, width), np.float32) if width else None
    return features if features.shape[1] == width else np.pad(features, ((0, 0), (0, width - features.shape[1])))
