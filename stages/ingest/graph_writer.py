"""Run `ingest`: the node set, labels and splits, then features and edges, which are keyed apart."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from outcrop.pipeline.stage import Context, Facts, InputError, Outcome
from outcrop.stages.graph.edge_writer import write_edges
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.sort.external_sort import Entries, Rules, task_count
from outcrop.stages.graph.sort.runs import NO_VALUES
from outcrop.stages.ingest import BYTES_PER_NODE, Ingest
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.features import write_feature_names, write_features
from outcrop.stages.ingest.inputs.opened_files import Inputs
from outcrop.stages.ingest.nodes.labels import Labels, write_labels
from outcrop.stages.ingest.nodes.matrices import as_array
from outcrop.stages.ingest.nodes.node_keys import RandomFeatures
from outcrop.stages.ingest.nodes.node_table import SetLabels
from outcrop.stages.ingest.nodes.splits import scatter_labels, write_split
from outcrop.stages.ingest.structure import read_structure
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.cells import as_weights
from outcrop.stages.io.formats.npz import SparseFile
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Columns, Part
from outcrop.stages.io.ids.node_set import Index, NodeSet

LABELS = {
    "none": "no labels",
    "classes": "{:,} classes",
    "one-hot": "{:,} classes, one-hot",
    "lists": "lists of {:,} labels",
    "numbers": "{:,} number(s) as a label",
}


def ingest(stage: Ingest, context: Context) -> Outcome:
    inputs, draft = Inputs.open(stage), context.draft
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
        merge=stage.duplicates == "merge",
        mirror=stage.undirected or edges.preamble.mirror > 0,
        drop_loops=stage.self_loops == "drop",
    )
    depends_on = [context.identify(inputs.edge_file), nodes.identity, vars(rules)]
    found = draft.piece("edges", depends_on, partial(_write_edges, edges, nodes, rules, context))
    context.tasks.wait()  # for the features, if the edges were taken from an earlier result

    graph = GraphFacts(nodes.count, found["edges"], rules.weighted, rules.mirror, **facts)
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
    return [
        f"{graph.nodes:,} nodes, {nodes.origin}; ids are {kind}",
        f"{graph.edges:,} edges stored; {found['duplicates']:,} duplicate(s) {repeats}; "
        f"{found['self_loops']:,} self-loop(s) {'dropped' if rules.drop_loops else 'kept'}{both * rules.mirror}",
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


def _write_edges(edges: EdgeTable, nodes: NodeSet, rules: Rules, context: Context) -> Facts:
    table = edges.table
    sources = [partial(edge_entries, edges, nodes, part) for part in table.parts(task_count(context.tasks, table.rows))]
    return write_edges(context, sources, rules, table.rows, nodes.index_bytes + table.working_bytes)


def edge_entries(edges: EdgeTable, nodes: NodeSet, part: Part | None, room: int) -> Iterator[Entries]:
    table, index = edges.table, Index(nodes)
    columns = [edges.src, edges.dst] if edges.weight is None else [edges.src, edges.dst, edges.weight]
    for first, (src, dst, *weight) in table.read(columns, room, part):
        sources, targets = index.rows(src, table, first), index.rows(dst, table, first)
        weights = as_weights(weight[0], table, first) if weight else NO_VALUES
        yield targets, sources, weights
        if edges.preamble.mirror < 0:
            apart = sources != targets
            yield sources[apart], targets[apart], -weights[apart] if weight else NO_VALUES
