"""Store the rows of all edge tables as one matrix, with their weights, features and types."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from itertools import accumulate, pairwise

from outcrop.pipeline.stage import Context, Facts, InputError
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.edge_types import RELATION_NAMES
from outcrop.stages.graph.edge_writer import write_edges
from outcrop.stages.graph.sort.external_sort import MOST_PLACES, Entries, Kind, Rules
from outcrop.stages.graph.sort.payload import Payload
from outcrop.stages.ingest.edge_reader import EdgeReader
from outcrop.stages.ingest.edges.relations import MOST_BYTES, find_relations
from outcrop.stages.ingest.edges.shares import Ends, Indexes, bundle, cut
from outcrop.stages.ingest.edges.unknown_ids import count_dropped
from outcrop.stages.ingest.inputs.edge_values import EdgeValues, Rows, count_types
from outcrop.stages.ingest.inputs.graph_inputs import GraphInputs, Link, naming
from outcrop.stages.ingest.kept_rows import store_rows
from outcrop.stages.ingest.nodes.matrices import as_array
from outcrop.stages.ingest.type_scopes import within
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.columns import ColumnArray
from outcrop.stages.io.formats.number_lists import feature_array
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Columns, Part, Table
from outcrop.stages.io.ids.node_set import NodeSet


def link_rules(link: Link, nodes: int) -> Rules:
    """Return the rules by which an edge type would be sorted alone."""
    return Rules(
        nodes, link.edges.weight is not None, link.merges, link.mirrored, drop_loops=link.keys.self_loops == "drop"
    )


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
        rows = []
        for link, reader in zip(links, readers, strict=True):
            if link.edges.keeps_rows:
                with within(context, link) as own, tasks.scope("rows"):
                    rows.append(asdict(store_rows(link, reader, own)))
    facts = {"edge_features": width, "relations": relations * (1 + rules.mirror), "rows": rows}
    found |= {name: count for name, count in facts.items() if count}
    return found | ({"dropped_edges": sum(dropped.values())} if dropping else {})


def _with_values(reader: EdgeReader, values: EdgeValues, spills: ExitStack, context: Context) -> EdgeReader:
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
        find = partial(find_relations, table, column, context.draft.cold(RELATION_NAMES).path)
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


def _share_entries(share: Sequence[tuple[EdgeReader, int]], rules: Rules, room: int) -> Iterator[Entries]:
    indexes = Indexes()
    for reader, at in share:
        with naming("edge", reader.triple[1]):
            yield from reader.entries(at, indexes.of(reader.ends), rules, room)
