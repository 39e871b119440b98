"""Find the endpoints and the node set of a graph, and check that they are what its files mean."""

from functools import partial

from outcrop.pipeline.memory.budget import LEAST_ROOM, MOST_ROOM
from outcrop.pipeline.stage import Context, InputError
from outcrop.stages.ingest import Ingest
from outcrop.stages.ingest.edges import edge_checks
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.edges.endpoints import choose_endpoints
from outcrop.stages.ingest.inputs.opened_files import Inputs, Numbered
from outcrop.stages.ingest.nodes.discovery import endpoint_nodes, listed_nodes
from outcrop.stages.ingest.nodes.id_checks import check_text_ids
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Columns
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
    if edge_checks.may_number_two_kinds(edges):
        check = partial(edge_checks.check_one_kind, edges, nodes)
        tasks.run_one("comparing the endpoints", check, fixed=fixed + nodes.count, useful=useful)
    if stage.first_id is not None and (nodes.data is not None or nodes.first != stage.first_id):
        raise InputError(
            f"`first_id` is {stage.first_id}, but the nodes are {nodes.origin}, which do not count up from it. Remove "
            "`first_id`: row i of an array belongs to node i in that order."
        )
    return edges, nodes


def _node_set(stage: Ingest, inputs: Inputs, edges: EdgeTable, context: Context) -> NodeSet:
    tasks, budget, listed, as_text = context.tasks, context.budget, inputs.nodes, stage.ids == "text"
    bare = next((each.table for each in (inputs.features, inputs.labels) if isinstance(each, Columns)), None)
    if bare and not listed:
        rows = tasks.run_one("counting rows", bare.count_all, useful=0)
        listed = Numbered.of_rows(rows, bare.path, stage.first_id)
    if isinstance(listed, Numbered):
        return NodeSet(listed.nodes, listed.origin, listed.first, by_rows=listed.by_rows)
    table, columns = (listed.table, [listed.id]) if listed else (edges.table, [edges.src, edges.dst])
    if listed:
        read = partial(listed_nodes, table, listed.id, as_text, tasks.scratch)
        nodes = tasks.run_one("reading ids", read, fixed=table.working_bytes, useful=4 * BYTES_PER_CELL * table.rows)
    else:
        # How many ids there are is known only afterwards, so the task may take what the budget has left.
        free = budget.free - table.working_bytes
        room = max(LEAST_ROOM, min(free // 8, MOST_ROOM, 8 * BYTES_PER_CELL * table.rows))
        find = partial(endpoint_nodes, table, columns, as_text, free - room, tasks.scratch)
        found, needed = tasks.run_one("finding ids", find, fixed=table.working_bytes, useful=room, alone=True)
        with budget.hold(table.working_bytes + needed + (room if found else max(LEAST_ROOM, needed // 7 + 1))):
            assert found, "the budget has refused"
            nodes = found
    index = partial(nodes.indexed, table.place, tasks.scratch)
    nodes = tasks.run_one("indexing ids", index, fixed=nodes.index_bytes, useful=0)
    if nodes.kind == "text" and not as_text:
        check = partial(check_text_ids, nodes, table, columns)
        tasks.run_one("checking ids", check, fixed=nodes.index_bytes + table.working_bytes, useful=0)
    return nodes
