"""Run `ingest`: the node set, labels and splits, then features and edges, which are keyed apart."""

from functools import partial

from outcrop.pipeline.context import Context
from outcrop.pipeline.errors import InputError
from outcrop.pipeline.memory.budget import LEAST_ROOM, MOST_ROOM
from outcrop.pipeline.stage import Facts, Outcome
from outcrop.stages.graph.adjacency import write_edges
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.sorting import Rules, task_count
from outcrop.stages.ingest import BYTES_PER_NODE, Ingest, SplitFiles
from outcrop.stages.ingest.discovery import endpoint_nodes, listed_nodes
from outcrop.stages.ingest.edges import EdgeTable
from outcrop.stages.ingest.features import write_features
from outcrop.stages.ingest.ids import NodeSet
from outcrop.stages.ingest.labels import Column, Targets
from outcrop.stages.ingest.survey import count_rows, open_array
from outcrop.stages.ingest.tables import BYTES_PER_CELL, SparseTable, Table, open_table


def ingest(stage: Ingest, context: Context) -> Outcome:
    draft, say = context.draft, context.progress.say
    edges = EdgeTable.open(stage.edges)
    columns = _node_columns(stage)
    targets = _targets(stage, columns)
    for line in [edges.describe(), *edges.table.remarks(), *_describe(columns)]:
        say(line)

    nodes = _node_set(stage, edges, columns.get("id"), context)
    for key, file in (("features", stage.features), ("labels", stage.labels)):
        if file and (rows := open_array(file).shape[0]) != nodes.count:
            raise InputError(
                f"{file.path} has {rows} rows, but there are {nodes.count} nodes ({nodes.origin}). "
                f"Give `{key}` one row for each node."
            )

    context.tasks.run_one("writing ids", partial(nodes.store, draft.cold("ids")), useful=0)
    facts = _write_targets(targets, nodes, context) if targets.labels or targets.split else {}
    if features := stage.features:
        facts |= draft.piece(
            "features", context.identify(features), lambda: write_features(context, open_array(features))
        )
    rules = Rules(
        nodes.count,
        weighted=edges.weight is not None,
        merge=stage.duplicates == "merge",
        mirror=stage.undirected,
        drop_loops=stage.self_loops == "drop",
    )
    depends_on = [context.identify(stage.edges), nodes.identity, vars(rules)]
    found = draft.piece("edges", depends_on, partial(_write_edges, stage, edges, nodes, rules, context))

    graph = GraphFacts(nodes.count, found["edges"], rules.weighted, stage.undirected, **facts)
    say(
        f"ids are {'text' if nodes.text else 'integers'}; {graph.classes:,} classes; "
        f"{graph.train:,} train, {graph.val:,} val, {graph.test:,} test; "
        f"duplicates {'merged' if rules.merge else 'kept'}, self-loops {'dropped' if rules.drop_loops else 'kept'}"
    )
    return Outcome(graph.with_(), {"nodes": graph.nodes, "features": graph.features, **found})


def _node_columns(stage: Ingest) -> dict[str, Column]:
    if stage.nodes is None:
        return {}
    wanted = {"id": stage.nodes.id, "label": stage.nodes.label, "split": stage.nodes.split}
    names = {name.lower() for name in (*wanted, *wanted.values()) if isinstance(name, str)}
    table = open_table(stage.nodes, names, least_columns=1)
    columns = {}
    for key, given, elsewhere in zip(wanted, wanted.values(), (None, stage.labels, stage.split), strict=True):
        if given is not None and elsewhere:
            raise InputError(f"`nodes.{key}` names a column, and the stage has its own key for that too. Keep one.")
        column = table.find(key) if given is None else table.column(given, f"nodes.{key}")
        if column is not None and not elsewhere:
            columns[key] = table, column
    if "id" not in columns:
        if len(table.names) > 1 or columns or table.header_is_guess:
            raise InputError(
                f"{table.path} has no column named 'id'; it has {table.names}. Name the column in `nodes.id`, or give "
                "its position from 0. If the first row is a node, set `nodes.header: false`."
            )
        columns["id"] = table, 0
    if table.header_is_guess:
        raise InputError(
            f"{table.path}: the first row could be a header or a node. Set `nodes.header` to true or false."
        )
    return columns


def _describe(columns: dict[str, Column]) -> list[str]:
    if not columns:
        return []
    table = columns["id"][0]
    found = ", ".join(f"{key} in {table.describe(column)}" for key, (_, column) in columns.items())
    return [f"{table.path.name}: {found}", *table.remarks()]


def _targets(stage: Ingest, columns: dict[str, Column]) -> Targets:
    labels = columns.get("label")
    if stage.labels:
        shape = open_array(stage.labels).shape
        if stage.labels.kind != "npy" or shape[1:] not in ((), (1,)):
            raise InputError(
                f"{stage.labels.path} has shape {shape}. Give labels as a .npy of one class for each node."
            )
        labels = open_table(stage.labels, (), 1), 0
    if not isinstance(stage.split, SplitFiles):
        return Targets(labels, stage.split or columns.get("split"))
    files: dict[str, Table] = {name: open_table(file, {"id"}, 1) for name, file in stage.split if file}
    for table in files.values():
        if len(table.names) != 1 and table.find("id") is None:
            raise InputError(f"{table.path} has {len(table.names)} columns and none named 'id'. Give one list of ids.")
    return Targets(labels, files)


def _node_set(stage: Ingest, edges: EdgeTable, listed: Column | None, context: Context) -> NodeSet:
    tasks, budget = context.tasks, context.budget
    if listed and stage.nodes:
        useful = 4 * BYTES_PER_CELL * count_rows(stage.nodes)
        nodes = tasks.run_one("reading ids", partial(listed_nodes, *listed, tasks.scratch), useful=useful)
    elif file := stage.features or stage.labels:
        rows = open_array(file).shape[0]
        return NodeSet(rows, f"0 to {rows - 1}, one for each row of {file.path.name}")
    elif isinstance(edges.table, SparseTable):
        return NodeSet(edges.table.matrix.shape[0], f"the rows of {edges.table.path.name}")
    else:
        # How many ids there are is known only afterwards, so the task may take what the budget has left.
        room = max(LEAST_ROOM, min(budget.free // 8, MOST_ROOM, 8 * BYTES_PER_CELL * count_rows(stage.edges)))
        find = partial(endpoint_nodes, edges.table, [edges.src, edges.dst], budget.free - room, tasks.scratch)
        found, needed = tasks.run_one("finding ids", find, useful=room)
        with budget.hold(needed + (room if found else max(LEAST_ROOM, needed // 7 + 1))):
            assert found, "the budget has refused"
            nodes = found
    index = partial(nodes.indexed, (listed[0] if listed else edges.table).place, tasks.scratch)
    return tasks.run_one("indexing ids", index, fixed=nodes.index_bytes, useful=0)


def _write_targets(targets: Targets, nodes: NodeSet, context: Context) -> Facts:
    write = partial(targets.write, nodes, {name: context.draft.cold(name) for name in ("labels", "classes", "split")})
    fixed = nodes.index_bytes + nodes.count * BYTES_PER_NODE
    facts, remarks = context.tasks.run_one("reading labels", write, fixed=fixed, useful=nodes.count * BYTES_PER_CELL)
    for remark in remarks:
        context.progress.say(remark)
    return facts


def _write_edges(stage: Ingest, edges: EdgeTable, nodes: NodeSet, rules: Rules, context: Context) -> Facts:
    expected = count_rows(stage.edges)
    sources = [partial(edges.entries, nodes, part) for part in edges.table.parts(task_count(context.tasks, expected))]
    return write_edges(context, sources, rules, expected, nodes.index_bytes)
