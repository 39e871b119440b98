"""A graph's size from its files' headers and lengths, for planning."""

from outcrop.pipeline.stage import Facts
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.ingest import Ingest
from outcrop.stages.ingest.column_encoding import guess_widths
from outcrop.stages.ingest.edge_values import EdgeValues
from outcrop.stages.ingest.inputs.opened_files import Inputs, Numbered
from outcrop.stages.ingest.nodes.node_keys import RandomFeatures, SplitFractions
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.npz import SparseFile
from outcrop.stages.io.formats.number_lists import feature_array
from outcrop.stages.io.formats.table import Columns

USUAL_CLASSES = 16
USUAL_DEGREE = 10
USUAL_RELATIONS = 4


def _node_count(inputs: Inputs) -> tuple[int, bool]:
    """Return it, and whether it is sure."""
    arrays = [each.shape[0] for each in (inputs.features, inputs.labels) if isinstance(each, Array | SparseFile)]
    if isinstance(inputs.nodes, Numbered) or arrays:
        return min([inputs.nodes.nodes] if isinstance(inputs.nodes, Numbered) else arrays), True
    if inputs.nodes:
        return inputs.nodes.table.rows, inputs.nodes.table.counted
    return inputs.edges.table.rows // USUAL_DEGREE, False


def _feature_size(inputs: Inputs, encoded: bool) -> tuple[int, int]:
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


def _encoded_widths(stage: Ingest, inputs: Inputs, like: Facts) -> tuple[int, int]:
    if not stage.encode:
        return 0, 0
    if stage.encode.like is None:
        return guess_widths(stage.encode, inputs)
    return like.get("features", 1), like.get("edge_features", len(inputs.edges.features))


def survey(stage: Ingest, inputs: Inputs, like: Facts | None = None) -> GraphFacts:
    """`like` has the facts of the result whose encoding is applied."""
    (nodes, sure), (features, feature_bytes) = _node_count(inputs), _feature_size(inputs, bool(stage.encode))
    node_width, edge_width = _encoded_widths(stage, inputs, like or {})
    shares = stage.split if isinstance(stage.split, SplitFractions) else SplitFractions(train=0.6, val=0.2, test=0.2)
    mirror, values = inputs.edges.preamble.mirror, EdgeValues.open(stage, inputs.edges)
    both_ways = stage.undirected or mirror > 0
    width = (*inputs.labels.shape, 1)[1] if isinstance(inputs.labels, Array | SparseFile) else 1
    return GraphFacts(
        nodes=max(1, nodes),
        edges=inputs.edges.table.rows * (2 if stage.undirected or mirror else 1),
        weighted=inputs.edges.weight is not None,
        symmetric=both_ways and not values.typed,
        features=features or node_width,
        feature_bytes=feature_bytes,
        classes=USUAL_CLASSES if width == 1 else width,
        labels="classes" if width == 1 else "lists",
        train=round(nodes * shares.train),
        val=round(nodes * shares.val),
        test=round(nodes * shares.test),
        fullest=_even_rows(inputs.features),
        guessed=not sure,
        guessed_width=bool(stage.encode),
        edge_features=values.width or edge_width,
        relations=USUAL_RELATIONS * (1 + both_ways) * values.typed,
    )
