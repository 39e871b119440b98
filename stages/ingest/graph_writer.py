"""Run `ingest`: the node set, labels and splits, then features and edges, which are keyed apart."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.stage import Context, Facts, InputError, Outcome
from outcrop.stages.graph.encodings import ENCODING
from outcrop.stages.graph.facts import GraphFacts, RowFacts
from outcrop.stages.ingest import Ingest
from outcrop.stages.ingest.column_encoding import Encodable, find_encoding
from outcrop.stages.ingest.datasets.link_table import LinkTable
from outcrop.stages.ingest.datasets.negatives import store_negatives
from outcrop.stages.ingest.edge_rows import link_rules, store_edges
from outcrop.stages.ingest.edges.shares import Ends
from outcrop.stages.ingest.encoding.encoding import Encoding, feature_names
from outcrop.stages.ingest.features import store_features, write_feature_names, write_features
from outcrop.stages.ingest.inputs.edge_values import EncodedColumns
from outcrop.stages.ingest.inputs.graph_inputs import GraphInputs, Link
from outcrop.stages.ingest.inputs.opened_files import NodeInputs
from outcrop.stages.ingest.nodes.joins import joined, padded
from outcrop.stages.ingest.nodes.node_keys import RandomFeatures
from outcrop.stages.ingest.nodes.node_table import NodeTable
from outcrop.stages.ingest.structure import read_structure
from outcrop.stages.ingest.summary import summary
from outcrop.stages.ingest.table_features import encoded_features, plain_features
from outcrop.stages.ingest.targets import write_targets
from outcrop.stages.ingest.type_scopes import within
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.npz import SparseFile
from outcrop.stages.io.formats.number_lists import feature_array
from outcrop.stages.io.formats.table import Columns
from outcrop.stages.io.ids.node_set import NodeSet


def ingest(stage: Ingest, context: Context) -> Outcome:
    inputs, sets = read_structure(GraphInputs.open(stage), context)
    identity = cache(partial(context.fingerprints.identify, stage, {"undirected", "self_loops", "duplicates"}))
    types, encodings = dict[int, GraphFacts](), dict[str, Encoding]()
    # Pieces are locked in this order, which must not depend on that of the recipe.
    for number, one in sorted(enumerate(inputs.types), key=lambda pair: pair[1].name):
        with within(context, one) as own:
            link = None if inputs.typed else inputs.links[0]
            types[number], encodings[one.name] = _write_nodes(one, sets[number], link, identity, own)
    links = []
    for link in inputs.links:
        with within(context, link) as own:
            if inputs.typed:
                ends = Ends(sets[link.source], sets[link.target])
                encodings[link.key] = find_encoding(Encodable(None, link), ends, identity, own)
            links.append(_with_encoded_columns(link, encodings[link.key]))
    inputs = replace(inputs, links=links)
    if inputs.typed and (
        used := {name: each.to_json() for name, each in encodings.items() if each.nodes or each.edges}
    ):
        context.draft.piece(ENCODING, used, lambda: Encoding([], []).to_json() | {"types": used}, slow=False)

    depends_on = [part for link in links for part in _identify_edges(link, sets, encodings[link.key], context)]
    depends_on += [[each.name, nodes.count] for each, nodes in zip(inputs.types, sets, strict=True) if each.name]
    found = dict(context.draft.piece("edges", depends_on, partial(store_edges, inputs, sets, context)))
    context.tasks.wait()  # for the ids and the features, if the edges were taken from an earlier result
    for link in links:
        if isinstance(table := link.edges.table, LinkTable) and any(table.negatives.values()):
            with within(context, link) as own:
                pairs, counts = own.draft.made("row_pairs"), (sets[link.source].count, sets[link.target].count)
            write = partial(store_negatives, table, pairs, counts, context)
            context.draft.piece("negatives", depends_on, write, slow=False)

    sizes, widths = found.pop("sizes", [found["edges"]]), [link.values.width for link in links]
    ordered, rows = [types[number] for number in range(len(sets))], [RowFacts(**each) for each in found.pop("rows", ())]
    graph = inputs.facts(ordered, sizes, widths, found.get("relations", 0), rows)
    remarks = [remark for table in inputs.tables for remark in table.remarks()]
    for line in remarks + summary(graph, inputs, sets, found):
        context.say(line)
    metrics = {"nodes": graph.nodes, **({} if inputs.typed else {"features": graph.features}), **found}
    if any(link.keys.unknown_ids == "add" for link in links):
        metrics["added_nodes"] = sum(nodes.added for nodes in sets)
    if inputs.typed:
        metrics["node_types"] = {each.name: each.nodes for each in graph.types}
        metrics["edge_types"] = dict(zip(graph.link_names, sizes, strict=True))
    return Outcome(graph.with_(), metrics)


def _write_nodes(
    inputs: NodeInputs, nodes: NodeSet, link: Link | None, identity: Callable[[], Any], context: Context
) -> tuple[GraphFacts, Encoding]:
    """`link` is given if its columns are encoded together with those of the nodes."""
    for key, array in (("features", inputs.features), ("labels", inputs.labels)):
        if isinstance(array, Array | SparseFile) and array.shape[0] != nodes.count - nodes.added:
            raise InputError(
                f"{array.path} has {array.shape[0]} rows, but there are {nodes.count - nodes.added} nodes "
                f"({nodes.origin}). Give `{key}` one row for each node."
            )
    inputs = _with_a_row_for_each_node(inputs, nodes, context)
    facts = write_targets(inputs, nodes, context) if inputs.labels or inputs.split else {}
    encoding = find_encoding(Encodable(inputs, link), Ends(nodes, nodes), identity, context)
    facts |= _write_features(inputs, encoding, nodes, context)
    context.draft.piece("ids", nodes.identity, partial(_write_ids, nodes, context), slow=False)
    return GraphFacts(nodes.count, 0, name=inputs.name, **facts), encoding


def _with_encoded_columns(link: Link, encoding: Encoding) -> Link:
    if not encoding.edges:
        return link
    columns = EncodedColumns(link.edges.table, link.edges.features, encoding.edges)
    return replace(link, values=replace(link.values, columns=columns))


def _identify_edges(link: Link, sets: Sequence[NodeSet], encoding: Encoding, context: Context) -> list[Any]:
    rules = vars(link_rules(link, sets[link.target].count))
    settings = {name: value for name, value in rules.items() if name not in ("payload", "kinds")}
    depends_on = [context.identify(link.keys.edges), sets[link.target].identity, settings]
    depends_on += [[key, context.identify(file)] for key, file in link.values.files.items()]
    depends_on += [["unknown_ids", "drop"]] * (link.keys.unknown_ids == "drop") + encoding.to_json()["edges"]
    depends_on += [["rows", link.unlabelled, link.label_type]] * link.edges.keeps_rows
    return depends_on + [[link.triple, sets[link.source].identity]] * bool(link.name)


def _with_a_row_for_each_node(inputs: NodeInputs, nodes: NodeSet, context: Context) -> NodeInputs:
    sources = [*inputs.listed[:1], inputs.labels, *(inputs.features if isinstance(inputs.features, list) else [])]
    views = {each.table: padded(each.table, nodes) for each in sources if isinstance(each, Columns | NodeTable)}
    for number, each in enumerate(inputs.listed[1:], 1):
        with context.tasks.scope(f"table {number}"):
            views[each.table] = joined(context.tasks, each.table, each.id, nodes)
    return inputs.through(views)


def _write_features(inputs: NodeInputs, encoding: Encoding, nodes: NodeSet, context: Context) -> Facts:
    stage, source, tasks = inputs.keys, inputs.features, context.tasks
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
        write = partial(write_features, context, source, nodes, inputs.name)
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


def _identify_features(inputs: NodeInputs, nodes: NodeSet, context: Context) -> Any:
    """Leave out what the features do not depend on, such as the other columns of their table."""
    features, file = inputs.features, inputs.feature_file
    if isinstance(features, RandomFeatures):
        return [context.identify(features), nodes.identity]
    if isinstance(features, Columns) and file:
        keys = context.fingerprints.identify(file, exclude={"id", "label", "split", "features"})
        return [features.table.fingerprint(features.columns) or [keys, features.columns], nodes.count]
    return [context.identify(file), nodes.count] if nodes.added else context.identify(file)
