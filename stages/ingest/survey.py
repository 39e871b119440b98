"""A graph's size from its files' headers and lengths, for planning."""

from dataclasses import replace

from outcrop.pipeline.stage import Facts, InputError
from outcrop.stages.graph.facts import GraphFacts, RowFacts
from outcrop.stages.ingest.column_encoding import Encodable, guess_widths
from outcrop.stages.ingest.inputs.graph_inputs import GraphInputs, Link, naming
from outcrop.stages.ingest.inputs.opened_files import NodeInputs, Numbered
from outcrop.stages.ingest.nodes.node_keys import RandomFeatures, SplitFractions
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.npz import SparseFile
from outcrop.stages.io.formats.number_lists import feature_array
from outcrop.stages.io.formats.table import Columns

USUAL_CLASSES = 16
USUAL_DEGREE = 10
USUAL_RELATIONS = 4


def _node_count(inputs: NodeInputs, edges: int) -> tuple[int, bool]:
    """Return it, and whether it is sure."""
    arrays = [each.shape[0] for each in (inputs.features, inputs.labels) if isinstance(each, Array | SparseFile)]
    if isinstance(inputs.nodes, Numbered) or arrays:
        return min([inputs.nodes.nodes] if isinstance(inputs.nodes, Numbered) else arrays), True
    if inputs.nodes:
        return inputs.nodes.table.rows, inputs.nodes.table.counted
    return edges // USUAL_DEGREE, False


def _feature_size(inputs: NodeInputs, encoded: bool) -> tuple[int, int]:
    """Return the width, and the bytes of a value."""
    features = inputs.features
    if features is None or isinstance(features, RandomFeatures):
        return features.random if features else 0, 4
    if isinstance(features, list):
        return 0 if encoded else sum(feature_array(each, 0).width for each in features), 4
    array = feature_array(features, 0) if isinstance(features, Columns) else features
    return (*array.shape, 1)[1], 2 if array.dtype.name == "float16" else 4


def _even_rows(features: object) -> list[int]:
    if not (isinstance(features, SparseFile) and features.stays_sparse):
        return []
    rows = features.shape[0]
    return [features.count * min(rows, 1 << power) // rows for power in range(rows.bit_length() + 1)]


def _encoded_widths(inputs: Encodable, like: GraphFacts | None) -> tuple[int, int]:
    """Return the features that an encoding gives to the nodes and to the edges."""
    if not inputs.keys:
        return 0, 0
    if inputs.keys.like is None:
        return guess_widths(inputs.keys, inputs)
    if like is None:
        return int(bool(inputs.nodes)), len(inputs.link.edges.features) if inputs.link else 0
    nodes = (each.features for each in like.types if each.name == inputs.name)
    triple = inputs.link and inputs.link.triple
    return next(nodes, 0), next((each.features for at, each in enumerate(like.links) if like.triple(at) == triple), 0)


def _survey_nodes(inputs: NodeInputs, edges: int, encoded_width: int) -> GraphFacts:
    """`edges` is the length of the longest table of edges that has these nodes."""
    keys, labels = inputs.keys, inputs.labels
    (nodes, sure), (features, feature_bytes) = _node_count(inputs, edges), _feature_size(inputs, bool(keys.encode))
    facts = GraphFacts(
        max(1, nodes),
        0,
        features=features or encoded_width,
        feature_bytes=feature_bytes,
        fullest=[] if inputs.name else _even_rows(inputs.features),
        guessed=not sure,
        guessed_width=bool(keys.encode),
        name=inputs.name,
    )
    if inputs.name and not labels:
        return facts
    shares = keys.split if isinstance(keys.split, SplitFractions) else SplitFractions(train=0.6, val=0.2, test=0.2)
    width = (*labels.shape, 1)[1] if isinstance(labels, Array | SparseFile) else 1
    return replace(
        facts,
        classes=USUAL_CLASSES if width == 1 else width,
        labels="classes" if width == 1 else "lists",
        train=round(nodes * shares.train),
        val=round(nodes * shares.val),
        test=round(nodes * shares.test),
    )


def _survey_rows(link: Link, number: int) -> RowFacts:
    facts, width = link.row_facts(number, link.edges.table.rows), len(link.edges.label)
    if width == 1:
        return replace(facts, labels="classes", classes=USUAL_CLASSES)
    return replace(facts, labels="lists", classes=width) if width else facts


def survey(inputs: GraphInputs, like: Facts | None = None) -> GraphFacts:
    """`like` has the facts of the result whose encoding is applied."""
    links, typed = inputs.links, inputs.typed
    encodable = [Encodable(each, None if typed else links[0]) for each in inputs.types]
    encodable += [Encodable(None, link) for link in links if typed]
    fitted = [each.sources for each in encodable if each.keys and each.keys.like is None]
    if fitted and not any(map(any, fitted)):
        raise InputError("`encode` has no columns to work on. Name them in `nodes.features` or `edges.features`.")
    earlier = GraphFacts(**like) if like and "nodes" in like else None
    encoded = {}
    for each in encodable:
        with naming("node" if each.nodes else "edge", each.name):
            encoded[each.name] = _encoded_widths(each, earlier)
    types = []
    for number, one in enumerate(inputs.types):
        rows = max((link.edges.table.rows for link in links if number in (link.source, link.target)), default=0)
        types.append(_survey_nodes(one, rows, encoded[one.name][0]))
    widths = [link.values.width or encoded[link.key][1] for link in links]
    doubled = [link.source == link.target and bool(link.mirrored or link.edges.preamble.mirror) for link in links]
    sizes = [link.edges.table.rows * (1 + twice) for link, twice in zip(links, doubled, strict=True)]
    sizes += [sizes[each.reverse] for each in inputs.edge_types(widths)[len(links) :]]
    relations = USUAL_RELATIONS * (1 + links[0].mirrored) * links[0].values.typed
    listed = [_survey_rows(link, number) for number, link in enumerate(links) if link.edges.keeps_rows]
    graph = inputs.facts(types, sizes, widths, relations, listed)
    return replace(graph, guessed_width=any(each.keys for each in encodable))
