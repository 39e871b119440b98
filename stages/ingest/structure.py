"""Find the endpoints and the node set of a graph, and check that they are what its files mean."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from outcrop.pipeline.memory.budget import LEAST_ROOM, MOST_ROOM
from outcrop.pipeline.stage import Context, InputError
from outcrop.stages.ingest import Ingest
from outcrop.stages.ingest.edges import edge_checks
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.edges.endpoints import choose_endpoints
from outcrop.stages.ingest.inputs.opened_files import Inputs, Numbered
from outcrop.stages.ingest.nodes.discovery import endpoint_nodes, listed_nodes, with_endpoints
from outcrop.stages.ingest.nodes.id_checks import check_text_ids
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Table
from outcrop.stages.io.ids.node_set import NodeSet

MOST_USEFUL_ROWS = 1 << 16  # in a batch of a check


def read_structure(stage: Ingest, inputs: Inputs, context: Context) -> tuple[EdgeTable, NodeSet]:
    tasks, edges, table = context.tasks, inputs.edges, inputs.edges.table
    fixed, useful = table.working_bytes, 4 * BYTES_PER_CELL * min(table.rows, MOST_USEFUL_ROWS)
    if edges.candidates:
        choose = partial(choose_endpoints, edges)
        edges = edges.between(*tasks.run_one("finding the endpoints", choose, fixed=fixed, useful=useful))
    for line in (*edges.describe(), *inputs.remarks):
        context.say(line)
    if edge_checks.first_row_is_doubtful(edges):
        check = partial(edge_checks.check_first_row, edges, stage.merges)
        tasks.run_one("checking the first row", check, fixed=fixed, useful=useful)
    nodes = _node_set(stage, inputs, edges, context)
    fixed += nodes.index_bytes
    if table.layout.header_is_guess:
        check = partial(edge_checks.check_header, edges, nodes, inputs.nodes is not None)
        tasks.run_one("checking the header", check, fixed=fixed, useful=0)
    if stage.first_id is not None and (nodes.data is not None or nodes.first != stage.first_id):
        raise InputError(
            f"`first_id` is {stage.first_id}, but the nodes are {nodes.origin}, which do not count up from it. Remove "
            "`first_id`: row i of an array belongs to node i in that order."
        )
    if stage.unknown_ids == "add" and (inputs.nodes or inputs.bare_table):
        with tasks.scope("added"):
            find = partial(with_endpoints, nodes, table, [edges.src, edges.dst])
            nodes = _checked(stage, _discovered(find, table, fixed, context), table, [edges.src, edges.dst], context)
    if edge_checks.may_number_two_kinds(edges):
        check = partial(edge_checks.check_one_kind, edges, nodes, stage.unknown_ids == "drop")
        fixed = table.working_bytes + nodes.index_bytes + nodes.count
        tasks.run_one("comparing the endpoints", check, fixed=fixed, useful=useful)
    return edges, nodes


def _node_set(stage: Ingest, inputs: Inputs, edges: EdgeTable, context: Context) -> NodeSet:
    tasks, listed, as_text = context.tasks, inputs.nodes, stage.ids == "text"
    if (bare := inputs.bare_table) and not listed:
        rows = tasks.run_one("counting rows", bare.count_all, useful=0)
        listed = Numbered.of_rows(rows, bare.path, stage.first_id)
    if isinstance(listed, Numbered):
        return NodeSet(listed.nodes, listed.origin, listed.first, by_rows=listed.by_rows)
    table, columns = (listed.table, [listed.id]) if listed else (edges.table, [edges.src, edges.dst])
    if listed:
        read = partial(listed_nodes, table, listed.id, as_text, tasks.scratch)
        nodes = tasks.run_one("reading ids", read, fixed=table.working_bytes, useful=4 * BYTES_PER_CELL * table.rows)
    else:
        nodes = _discovered(partial(endpoint_nodes, table, columns, as_text), table, table.working_bytes, context)
    return _checked(stage, nodes, table, columns, context)


def _discovered(
    find: Callable[[int, Path, int], tuple[NodeSet | None, int]], table: Table, fixed: int, context: Context
) -> NodeSet:
    """How many ids the edges have is known only afterwards, so the task may take what the budget has left."""
    tasks, free = context.tasks, context.budget.free - fixed
    room = max(LEAST_ROOM, min(free // 8, MOST_ROOM, 8 * BYTES_PER_CELL * table.rows))
    task = partial(find, free - room, tasks.scratch)
    found, needed = tasks.run_one("finding ids", task, fixed=fixed, useful=room, alone=True)
    with context.budget.hold(fixed + needed + (room if found else max(LEAST_ROOM, needed // 7 + 1))):
        assert found, "the budget has refused"
        return found


def _checked(stage: Ingest, nodes: NodeSet, table: Table, columns: list[int], context: Context) -> NodeSet:
    """Index the nodes, whose ids came from these columns."""
    if nodes.slots is not None:
        return nodes
    tasks = context.tasks
    index = partial(nodes.indexed, table.place, tasks.scratch)
    nodes = tasks.run_one("indexing ids", index, fixed=nodes.index_bytes, useful=0)
    if nodes.kind == "text" and stage.ids != "text":
        check = partial(check_text_ids, nodes, table, columns)
        tasks.run_one("checking ids", check, fixed=nodes.index_bytes + table.working_bytes, useful=0)
    return nodes
