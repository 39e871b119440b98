"""Run `ingest`: the node set, labels and splits, then features and edges, which are keyed apart."""

from dataclasses import replace
from functools import partial
from typing import Any

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.stage import Context, Facts, InputError, Outcome
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.sort.external_sort import Rules
from outcrop.stages.ingest import Ingest
from outcrop.stages.ingest.column_encoding import find_encoding
from outcrop.stages.ingest.edge_rows import store_edges
from outcrop.stages.ingest.edge_values import EdgeValues, EncodedColumns
from outcrop.stages.ingest.encoding.encoding import Encoding, feature_names
from outcrop.stages.ingest.features import store_features, write_feature_names, write_features
from outcrop.stages.ingest.inputs.opened_files import Inputs
from outcrop.stages.ingest.nodes.joins import joined, padded
from outcrop.stages.ingest.nodes.node_keys import RandomFeatures
from outcrop.stages.ingest.nodes.node_table import NodeTable
from outcrop.stages.ingest.structure import read_structure
from outcrop.stages.ingest.table_features import encoded_features, plain_features
from outcrop.stages.ingest.targets import write_targets
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.npz import SparseFile
from outcrop.stages.io.formats.number_lists import feature_array
from outcrop.stages.io.formats.table import Columns
from outcrop.stages.io.ids.node_set import NodeSet

LABELS = {
    "none": "no labels",
    "classes": "{:,} classes",
    "one-hot": "{:,} classes, one-hot",
    "lists": "lists of {:,} labels",
    "numbers": "{:,} number(s) as a label",
}


def ingest(stage: Ingest, context: Context) -> Outcome:
    inputs, draft = Inputs.open(stage), context.draft
    values = EdgeValues.open(stage, inputs.edges)
    edges, nodes = read_structure(stage, inputs, context)
    for key, array in (("features", inputs.features), ("labels", inputs.labels)):
        if isinstance(array, Array | SparseFile) and array.shape[0] != nodes.count - nodes.added:
            raise InputError(
                f"{array.path} has {array.shape[0]} rows, but there are {nodes.count - nodes.added} nodes "
                f"({nodes.origin}). Give `{key}` one row for each node."
            )
    inputs = _with_a_row_for_each_node(inputs, nodes, context)

    facts = write_targets(stage, inputs, nodes, context) if inputs.labels or inputs.split else {}
    encoding = find_encoding(stage, inputs, edges, nodes, context) if stage.encode else Encoding([], [])
    facts |= _write_features(stage, inputs, encoding, nodes, context)
    draft.piece("ids", nodes.identity, partial(_write_ids, nodes, context), slow=False)
    if encoding.edges:
        values = replace(values, columns=EncodedColumns(edges.table, edges.features, encoding.edges))
    rules = Rules(
        nodes.count,
        weighted=edges.weight is not None,
        merge=stage.merges and not values.width,
        mirror=stage.undirected or edges.preamble.mirror > 0,
        drop_loops=stage.self_loops == "drop",
    )
    settings = {name: value for name, value in vars(rules).items() if name != "payload"}  # the files decide that
    depends_on = [context.identify(inputs.edge_file), nodes.identity, settings]
    depends_on += [[key, context.identify(file)] for key, file in values.files.items()]
    drops = stage.unknown_ids == "drop"
    depends_on += [["unknown_ids", "drop"]] * drops + encoding.to_json()["edges"]
    found = draft.piece("edges", depends_on, partial(store_edges, edges, values, nodes, rules, drops, context))
    context.tasks.wait()  # for the ids and the features, if the edges were taken from an earlier result

    facts |= {"edge_features": values.width, "relations": found.get("relations", 0)}
    graph = GraphFacts(nodes.count, found["edges"], rules.weighted, rules.mirror and not values.typed, **facts)
    remarks = [remark for table in inputs.tables for remark in table.remarks()]
    for line in remarks + _summary(graph, nodes, rules, found):
        context.say(line)
    added = {"added_nodes": nodes.added} if stage.unknown_ids == "add" else {}
    return Outcome(graph.with_(), {"nodes": graph.nodes, "features": graph.features, **found, **added})


def _with_a_row_for_each_node(inputs: Inputs, nodes: NodeSet, context: Context) -> Inputs:
    sources = [*inputs.listed[:1], inputs.labels, *(inputs.features if isinstance(inputs.features, list) else [])]
    views = {each.table: padded(each.table, nodes) for each in sources if isinstance(each, Columns | NodeTable)}
    for number, each in enumerate(inputs.listed[1:], 1):
        with context.tasks.scope(f"table {number}"):
            views[each.table] = joined(context.tasks, each.table, each.id, nodes)
    return inputs.through(views)


def _write_features(stage: Ingest, inputs: Inputs, encoding: Encoding, nodes: NodeSet, context: Context) -> Facts:
    source, tasks = inputs.features, context.tasks
    if encoding.nodes and not isinstance(source, list):
        raise InputError(
            f"the encoding has columns of the nodes, such as {encoding.nodes[0].column!r}. Give their table in "
            "`nodes`, and no `features`."
        )
    if not source or (stage.encode and isinstance(source, list) and not encoding.nodes):
        return {}
    if not isinstance(source, list):
        if isinstance(source, Columns) and any(source.table.names):
            write_feature_names(context, feature_array(source, 0).names())
        write = partial(write_features, context, source, nodes)
        return context.draft.piece("features", _identify_features(inputs, nodes, context), write)

    def write_columns() -> Facts:
        if encoding.nodes:
            array = encoded_features(tasks, source, encoding.nodes, nodes.count)
        else:
            array = plain_features(tasks, source, nodes.count)
        return store_features(context, array, array.spills)

    plain_names = (name for each in source for name in feature_array(each, 0).names())
    write_feature_names(context, feature_names(encoding.nodes) or list(plain_names))
    files = [context.fingerprints.identify(file, exclude={"label", "split"}) for file in stage.node_files]
    depends_on = [files, context.identify(stage.features), [each.columns for each in source], nodes.identity]
    return context.draft.piece("features", [*depends_on, encoding.to_json()["nodes"]], write_columns)


def _write_ids(nodes: NodeSet, context: Context) -> Facts:
    write = partial(nodes.store, context.draft.cold("ids"))
    context.tasks.add("writing ids", [write], useful=min(16 * MIB, 8 * nodes.index_bytes))
    return {}


def _summary(graph: GraphFacts, nodes: NodeSet, rules: Rules, found: Facts) -> list[str]:
    repeats = ("merged" + ", their weights added" * rules.weighted) if rules.merge else "kept"
    kind = "text" if nodes.kind == "text" else "integers"
    both = "; each goes both ways" + ", and a pair listed both ways counts once" * rules.merge
    carried = [f"{graph.edge_features:,} edge feature(s)"] * bool(graph.edge_features)
    carried += [f"{graph.relations:,} edge type(s){', half of them inverses' * rules.mirror}"] * bool(graph.relations)
    return [
        f"{graph.nodes:,} nodes, {nodes.origin}; ids are {kind}",
        f"{graph.edges:,} edges stored; {found['duplicates']:,} duplicate(s) {repeats}; "
        f"{found['self_loops']:,} self-loop(s) {'dropped' if rules.drop_loops else 'kept'}{both * rules.mirror}",
        *["; ".join(carried)] * bool(carried),
        f"{graph.features:,} features; {LABELS[graph.labels].format(graph.classes)}; "
        f"{graph.train:,} train, {graph.val:,} val, {graph.test:,} test",
    ]


def _identify_features(inputs: Inputs, nodes: NodeSet, context: Context) -> Any:
    """Leave out what the features do not depend on, such as the other columns of their table."""
    features, file = inputs.features, inputs.feature_file
    if isinstance(features, RandomFeatures):
        return [context.identify(features), nodes.identity]
    if isinstance(features, Columns) and file:
        keys = context.fingerprints.identify(file, exclude={"id", "label", "split", "features"})
        return [features.table.fingerprint(features.columns) or [keys, features.columns], nodes.count]
    return [context.identify(file), nodes.count] if nodes.added else context.identify(file)
