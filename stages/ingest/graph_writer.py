"""Run `ingest`: the node set, labels and splits, then features and edges, which are keyed apart."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from outcrop.pipeline.stage import Context, Facts, InputError, Outcome
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.sort.external_sort import Rules
from outcrop.stages.ingest import BYTES_PER_NODE, Ingest
from outcrop.stages.ingest.edge_rows import store_edges
from outcrop.stages.ingest.edge_values import EdgeValues
from outcrop.stages.ingest.features import write_feature_names, write_features
from outcrop.stages.ingest.inputs.opened_files import Inputs
from outcrop.stages.ingest.nodes.labels import Labels, write_labels
from outcrop.stages.ingest.nodes.matrices import as_array
from outcrop.stages.ingest.nodes.node_keys import RandomFeatures
from outcrop.stages.ingest.nodes.node_table import SetLabels
from outcrop.stages.ingest.nodes.splits import scatter_labels, write_split
from outcrop.stages.ingest.structure import read_structure
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.npz import SparseFile
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Columns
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
        if isinstance(array, Array | SparseFile) and array.shape[0] != nodes.count:
            raise InputError(
                f"{array.path} has {array.shape[0]} rows, but there are {nodes.count} nodes ({nodes.origin}). "
                f"Give `{key}` one row for each node."
            )

    draft.piece("ids", nodes.identity, partial(_write_ids, nodes, context), slow=False)
    facts = _write_targets(stage, inputs, nodes, context) if inputs.labels or inputs.split else {}
    if inputs.features:
        write = partial(write_features, context, inputs.features, nodes)
        facts |= draft.piece("features", _identify_features(inputs, nodes, context), write)
    if isinstance(inputs.features, Columns) and any(inputs.features.table.names):
        write_feature_names(context, inputs.features)
    rules = Rules(
        nodes.count,
        weighted=edges.weight is not None,
        merge=stage.merges,
        mirror=stage.undirected or edges.preamble.mirror > 0,
        drop_loops=stage.self_loops == "drop",
    )
    settings = {name: value for name, value in vars(rules).items() if name != "payload"}  # the files decide that
    depends_on = [context.identify(inputs.edge_file), nodes.identity, settings]
    depends_on += [[key, context.identify(file)] for key, file in values.files.items()]
    found = draft.piece("edges", depends_on, partial(store_edges, edges, values, nodes, rules, context))
    context.tasks.wait()  # for the features, if the edges were taken from an earlier result

    facts |= {"edge_features": values.width, "relations": found.get("relations", 0)}
    graph = GraphFacts(nodes.count, found["edges"], rules.weighted, rules.mirror and not values.typed, **facts)
    remarks = [remark for table in inputs.tables for remark in table.remarks()]
    for line in remarks + _summary(graph, nodes, rules, found):
        context.say(line)
    return Outcome(graph.with_(), {"nodes": graph.nodes, "features": graph.features, **found})


def _write_ids(nodes: NodeSet, context: Context) -> Facts:
    context.tasks.run_one("writing ids", partial(nodes.store, context.draft.cold("ids")), useful=0)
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
    return context.identify(file)


def _write_targets(stage: Ingest, inputs: Inputs, nodes: NodeSet, context: Context) -> Facts:
    tasks, source, fixed = context.tasks, inputs.labels, nodes.index_bytes + nodes.count * BYTES_PER_NODE
    with tasks.scope("labels"), ExitStack() as spills:
        if isinstance(source, SetLabels):
            place = partial(scatter_labels, source, nodes, tasks.scratch)
            source = tasks.run_one("placing labels", place, fixed=fixed)
            spills.callback(source.path.unlink, missing_ok=True)
        labels = spills.enter_context(as_array(tasks, source)) if isinstance(source, Array | SparseFile) else source
        width = labels.width if isinstance(labels, Array) else len(labels.columns) if labels else 1
        fixed += labels.row_bytes if isinstance(labels, Array) else 0
        write = partial(_labels_and_split, stage, labels, inputs, nodes, context.folder)
        return tasks.run_one("reading labels", write, fixed=fixed, useful=nodes.count * width * BYTES_PER_CELL)


def _labels_and_split(
    stage: Ingest, source: Labels | None, inputs: Inputs, nodes: NodeSet, folder: Path, room: int
) -> Facts:
    keys = stage.unlabelled, stage.label_type
    labels, facts = write_labels(source, nodes.count, *keys, folder, room) if source else (None, {})
    if inputs.split:
        facts |= write_split(inputs.split, labels, nodes, stage.allows_overlap, folder, room)
    return facts
