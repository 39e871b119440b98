"""Count the nodes, the bytes of their ids and the classes, so that a refusal can name a budget that is enough."""

import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.stage import Census
from outcrop.stages.base.graph_stage import least_sorting_room
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.ingest import Ingest
from outcrop.stages.ingest.edge_values import EdgeValues
from outcrop.stages.ingest.edges.endpoints import choose_endpoints
from outcrop.stages.ingest.encoding.statistics import COUNTS_BYTES
from outcrop.stages.ingest.inputs.opened_files import Inputs
from outcrop.stages.ingest.nodes.classes import MAX_CLASSES
from outcrop.stages.ingest.nodes.discovery import count_endpoints
from outcrop.stages.ingest.nodes.node_keys import SplitFractions
from outcrop.stages.ingest.nodes.node_table import NodeTable
from outcrop.stages.ingest.survey import survey
from outcrop.stages.ingest.targets import targets_bytes_per_node
from outcrop.stages.io.formats.array import Array, ArrayTable
from outcrop.stages.io.formats.cells import as_ids, is_list
from outcrop.stages.io.formats.table import Columns
from outcrop.stages.io.ids.node_set import NodeCount, count_ids

ROOM = 8 * MIB


def _count_nodes(inputs: Inputs, as_text: bool) -> NodeCount:
    if isinstance(listed := inputs.nodes, NodeTable):
        ids = (as_ids(cells, listed.table, first) for first, (cells,) in listed.table.read([listed.id], ROOM))
        return count_ids(ids, listed.table.typed, as_text)
    if listed:
        return NodeCount(listed.nodes)
    if inputs.bare_table:
        return NodeCount(inputs.bare_table.count_all(ROOM))
    return count_endpoints(inputs.edges.table, choose_endpoints(inputs.edges, ROOM), as_text, ROOM)


def _count_classes(labels: object) -> int:
    """Return at least the classes in one column of labels; or 0, where the headers tell as much."""
    if isinstance(labels, Array) and labels.width == 1:
        labels = Columns(ArrayTable(labels), [0])
    if not isinstance(labels, Columns):
        return 0
    if len(labels.columns) > 1:
        return len(labels.columns)
    seen, longest = set[str](), 0
    for _, (cells,) in labels.table.read(labels.columns, ROOM):
        if is_list(cells):  # of labels, or with a value for each
            longest = max(longest, pc.max(pc.list_value_length(cells)).as_py() or 0)
            cells = cells.flatten()
        if pa.types.is_nested(cells.type):
            return 0
        texts = pc.unique(cells.cast(pa.large_string()))
        if pc.match_substring_regex(texts, r"^[-+]?\d*[.,]\d*[1-9]").true_count or len(seen) > MAX_CLASSES:
            return longest
        seen.update(pc.split_pattern(texts, ";").flatten().to_pylist())
    return max(len(seen), longest)


def count_inputs(stage: Ingest) -> Census:
    inputs = Inputs.open(stage)
    per_node = targets_bytes_per_node(inputs)
    graph, (nodes, index_bytes, finding_bytes) = survey(stage, inputs), _count_nodes(inputs, stage.ids == "text")
    shares = stage.split if isinstance(stage.split, SplitFractions) else None
    sizes = {name: round(nodes * (getattr(shares, name) if shares else 1)) for name in SPLITS}
    classes = _count_classes(inputs.labels) or graph.classes
    reading = max(table.working_bytes for table in inputs.tables)
    reading += max(each.row_bytes if isinstance(each, Array) else 0 for each in (inputs.features, inputs.labels))
    reading += COUNTS_BYTES * bool(stage.encode) + EdgeValues.open(stage, inputs.edges).working_bytes
    return Census(
        graph.with_(nodes=max(1, nodes), guessed=False, index_bytes=index_bytes, classes=classes, **sizes),
        max(finding_bytes, index_bytes + nodes * per_node) + reading + least_sorting_room(graph),
    )
