"""Find the endpoints and the node sets of a graph, and check that they are what its files mean."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from outcrop.pipeline.memory.budget import LEAST_ROOM, MOST_ROOM
from outcrop.pipeline.stage import Context, InputError
from outcrop.stages.graph.facts import MAX_NODES
from outcrop.stages.ingest.edges import edge_checks
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.edges.endpoints import choose_between_types, choose_endpoints
from outcrop.stages.ingest.edges.shares import Ends, Indexes, alike_together, count_readers
from outcrop.stages.ingest.inputs.graph_inputs import GraphInputs, Link
from outcrop.stages.ingest.inputs.opened_files import NodeInputs, Numbered
from outcrop.stages.ingest.nodes.discovery import endpoint_nodes, listed_nodes, with_endpoints
from outcrop.stages.ingest.nodes.id_checks import check_text_ids
from outcrop.stages.ingest.type_scopes import within
from outcrop.stages.io.formats.table import BYTES_PER_CELL, READER_ROOM, Columns, Table
from outcrop.stages.io.ids.node_set import NodeSet

MOST_USEFUL_ROWS = 1 << 16  # in a batch of a check


def read_structure(inputs: GraphInputs, context: Context) -> tuple[GraphInputs, list[NodeSet]]:
    """Return the inputs with their endpoints settled, and the nodes of each type."""
    for line in inputs.remarks:
        context.say(line)
    links, sets = [], []
    for link in inputs.links:
        with within(context, link) as own:
            links.append(replace(link, edges=_settled(link, own)))
    for number, one in enumerate(inputs.types):
        with within(context, one) as own:
            sets.append(_node_set(one, endpoint_columns(links, number), own))
    _check_headers(links, sets, [each.nodes is not None for each in inputs.types], context)
    for number, one in enumerate(inputs.types):
        with within(context, one) as own:
            adding = endpoint_columns((link for link in links if link.keys.unknown_ids == "add"), number)
            sets[number] = _with_added(one, sets[number], adding, own)
    if (total := sum(nodes.count for nodes in sets)) > MAX_NODES:
        raise InputError(f"the node types have {total:,} nodes in all. A graph can have {MAX_NODES:,}.")
    for link in links:
        if edge_checks.may_number_two_kinds(link.edges):
            nodes, table = sets[link.source], link.edges.table
            readers = count_readers(context.tasks, [table])
            check = partial(edge_checks.check_one_kind, link.edges, nodes, link.keys.unknown_ids == "drop", readers)
            fixed = table.working_bytes + nodes.index_bytes + nodes.count
            room = min(max(_useful(table), 2 * READER_ROOM * readers * (readers > 1)), context.budget.free - fixed)
            context.tasks.run_one("comparing the endpoints", check, fixed=fixed, least=room, useful=room)
    return replace(inputs, links=links), sets


def endpoint_columns(links: Iterable[Link], number: int) -> list[Columns]:
    """Return the columns of the edges that hold ids of one node type."""
    found = (Columns(link.edges.table, [at for end, at in link.ends if end == number]) for link in links)
    return [each for each in found if each.columns]


def chosen_ends(link: Link, room: int) -> tuple[int, int]:
    return (choose_endpoints if link.source == link.target else choose_between_types)(link.edges, room)


def _useful(table: Table) -> int:
    return 4 * BYTES_PER_CELL * min(table.rows, MOST_USEFUL_ROWS)


def _working_bytes(sources: Sequence[Columns]) -> int:
    return max(each.table.working_bytes for each in sources)


def _settled(link: Link, context: Context) -> EdgeTable:
    tasks, edges, table = context.tasks, link.edges, link.edges.table
    sizes = {"fixed": table.working_bytes, "useful": _useful(table)}
    if edges.candidates:
        edges = edges.between(*tasks.run_one("finding the endpoints", partial(chosen_ends, link), **sizes))
    for line in edges.describe():
        context.say(line)
    if edge_checks.first_row_is_doubtful(edges):
        tasks.run_one("checking the first row", partial(edge_checks.check_first_row, edges, link.keys.merges), **sizes)
    return edges


def _check_headers(links: Sequence[Link], sets: Sequence[NodeSet], listed: Sequence[bool], context: Context) -> None:
    guessed = [
        (link.edges, Ends(sets[link.source], sets[link.target]), listed[link.source] and listed[link.target])
        for link in links
        if link.edges.table.layout.header_is_guess
    ]
    if guessed:
        fixed = max(edges.table.working_bytes + ends.index_bytes for edges, ends, _ in guessed)
        context.tasks.run_one("checking the header", partial(_check_each_header, guessed), fixed=fixed, useful=0)


def _check_each_header(guessed: Sequence[tuple[EdgeTable, Ends, bool]], room: int) -> None:
    indexes = Indexes()
    for edges, ends, listed in map(guessed.__getitem__, alike_together([ends for _, ends, _ in guessed])):
        edge_checks.check_header(edges, indexes.of(ends), listed)


def _node_set(inputs: NodeInputs, ends: Sequence[Columns], context: Context) -> NodeSet:
    tasks, listed, as_text = context.tasks, inputs.nodes, inputs.keys.ids == "text"
    for line in inputs.remarks:
        context.say(line)
    if (bare := inputs.bare_table) and not listed:
        rows = tasks.run_one("counting rows", bare.count_all, useful=0)
        listed = Numbered.of_rows(rows, bare.path, inputs.keys.first_id)
    if isinstance(listed, Numbered):
        return NodeSet(listed.nodes, listed.origin, listed.first, by_rows=listed.by_rows)
    if not listed:
        return _checked(_discovered(partial(endpoint_nodes, ends, as_text), ends, 0, context), ends, as_text, context)
    table, read = listed.table, partial(listed_nodes, listed.table, listed.id, as_text, tasks.scratch)
    nodes = tasks.run_one("reading ids", read, fixed=table.working_bytes, useful=4 * BYTES_PER_CELL * table.rows)
    return _checked(nodes, [Columns(table, [listed.id])], as_text, context)


def _with_added(inputs: NodeInputs, nodes: NodeSet, ends: Sequence[Columns], context: Context) -> NodeSet:
    """Add the ids that only these columns of the edges have."""
    if (first := inputs.keys.first_id) is not None and (nodes.data is not None or nodes.first != first):
        raise InputError(
            f"`first_id` is {first}, but the nodes are {nodes.origin}, which do not count up from it. Remove "
            "`first_id`: row i of an array belongs to node i in that order."
        )
    if not (ends and (inputs.nodes or inputs.bare_table)):
        return nodes
    with context.tasks.scope("added"):
        found = _discovered(partial(with_endpoints, nodes, ends), ends, nodes.index_bytes, context)
        return _checked(found, ends, inputs.keys.ids == "text", context)


def _discovered(
    find: Callable[[int, int, Path, int], tuple[NodeSet | None, int]],
    ends: Sequence[Columns],
    held: int,
    context: Context,
) -> NodeSet:
    """How many ids the edges have is known only afterwards, so the task may take what the budget has left."""
    tasks, fixed = context.tasks, held + _working_bytes(ends)
    readers, free = count_readers(tasks, [each.table for each in ends]), context.budget.free - fixed
    useful = min(max(MOST_ROOM, 2 * READER_ROOM * readers), 8 * BYTES_PER_CELL * sum(each.table.rows for each in ends))
    room = max(LEAST_ROOM, min(free // 8, useful))
    task = partial(find, readers, free - room, tasks.scratch)
    found, needed = tasks.run_one("finding ids", task, fixed=fixed, least=room, useful=room, alone=True)
    with context.budget.hold(fixed + needed + (room if found else max(LEAST_ROOM, needed // 7 + 1))):
        assert found, "the budget has refused"
        return found


def _checked(nodes: NodeSet, sources: Sequence[Columns], as_text: bool, context: Context) -> NodeSet:
    """Index the nodes, whose ids came from these columns."""
    if nodes.slots is not None:
        return nodes
    tasks = context.tasks
    index = partial(nodes.indexed, sources[0].table.place, tasks.scratch)
    nodes = tasks.run_one("indexing ids", index, fixed=nodes.index_bytes, useful=0)
    if nodes.kind == "text" and not as_text:
        check = partial(check_text_ids, nodes, sources)
        tasks.run_one("checking ids", check, fixed=nodes.index_bytes + _working_bytes(sources), useful=0)
    return nodes
