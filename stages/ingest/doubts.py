"""Tell whether a graph that an earlier revision of `ingest` stored could come out otherwise today.

It looks at the stored arrays and at the first rows of the files. If only a whole file could tell, `ingest` runs again.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.stage import InputError, Result
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.ingest import Ingest
from outcrop.stages.ingest.edges import edge_checks
from outcrop.stages.ingest.edges.endpoints import has_rivals
from outcrop.stages.ingest.inputs.graph_inputs import GraphInputs, Link
from outcrop.stages.ingest.inputs.opened_files import NodeInputs
from outcrop.stages.ingest.nodes import ambiguous_labels
from outcrop.stages.ingest.nodes.classes import meanings
from outcrop.stages.ingest.nodes.id_checks import needs_no_check
from outcrop.stages.ingest.nodes.node_keys import SplitFiles
from outcrop.stages.ingest.nodes.node_table import NodeTable
from outcrop.stages.ingest.nodes.splits import leaking
from outcrop.stages.ingest.survey import survey
from outcrop.stages.io.formats.array import to_arrow
from outcrop.stages.io.formats.cells import is_list, is_text
from outcrop.stages.io.formats.joined import JoinedTable
from outcrop.stages.io.formats.number_lists import feature_array
from outcrop.stages.io.formats.table import Columns, Table
from outcrop.stages.io.ids.id_lists import ID_LIST
from outcrop.stages.io.ids.numeric_ids import end_in_zeros
from outcrop.stages.io.readers import open_table
from outcrop.stages.io.text.lines import all_numbers
from outcrop.stages.io.text.quotes import Quoting

MOST_TEXT_IDS = 1 << 20  # more are checked sooner by one more run than by a look at each later one
BATCH_VALUES = 1 << 16


def doubt(stage: Ingest, result: Result) -> str | None:
    graph = GraphFacts(**result.facts)
    try:
        opened = GraphInputs.open(stage)
        inputs, link = opened.types[0], opened.links[0]
        parts = {
            "types": lambda: opened.typed,
            "headers": lambda: _headers(opened),
            "quotes": lambda: _quotes(inputs, link),
            "endpoints": lambda: _endpoints(inputs, link, graph),
            "ids": lambda: _ids(result, graph),
            "features": lambda: survey(opened).features != graph.features or _lacks_names(stage, inputs),
            "labels": lambda: _labels(inputs, result, graph),
            "splits": lambda: _splits(result),
        }
        part = next((name for name, is_doubtful in parts.items() if is_doubtful()), None)
    except InputError:
        part = "files"
    return part and f"its {part} may have been misread by an earlier version"


def _lacks_names(stage: Ingest, inputs: NodeInputs) -> bool:
    """Features are matched by name. The stored result has no names, unless `nodes.features` spells them all out."""
    if not (isinstance(inputs.features, Columns) and any(inputs.features.table.names)):
        return False
    typed = stage.node_files[0].features if stage.nodes else None
    return feature_array(inputs.features, 0).names() != list(typed or ())


def _headers(opened: GraphInputs) -> bool:
    inputs, edges = opened.types[0], opened.links[0].edges
    texts = [table for table in opened.tables if not table.typed]
    if any(all_numbers(table.names) or table.layout.header_could_be_a_row for table in texts):
        return True
    if isinstance(inputs.split, SplitFiles):
        for file in inputs.split.files().values():
            open_table(file, ID_LIST)
    return edge_checks.first_row_is_doubtful(edges) or (not inputs.nodes and edge_checks.header_may_be_an_edge(edges))


def _quotes(inputs: NodeInputs, link: Link) -> bool:
    """Tell whether a table escapes quotes with backslashes. For a table of ids alone, `_ids` sees them."""
    tables = [(link.file, link.edges.table)] * (len(link.edges.table.names) > 2)
    listed = zip(inputs.keys.node_files, (each.table for each in inputs.listed), strict=True)
    texts = [(file, table) for file, table in (*tables, *listed) if not table.typed]
    return any(Quoting(table.layout.delimiter, files=file.files()).has_escapes for file, table in texts)


def _endpoints(inputs: NodeInputs, link: Link, graph: GraphFacts) -> bool:
    edges, file = link.edges, link.file
    moved = (file.src is None and edges.src != 0) or (file.dst is None and edges.dst != 1)
    # A header of KONECT's was heeded only in a file that was named itself, and its count of edges never.
    konect = "KONECT" in edges.preamble.origin and (
        edges.table.promised or edges.table.path != file.path or isinstance(edges.table, JoinedTable)
    )
    weights = graph.weighted != (edges.weight is not None) or (edges.preamble.mirror > 0 and not graph.symmetric)
    resized = not isinstance(inputs.nodes, NodeTable) and edges.preamble.shape[:1] not in ((), (graph.nodes,))
    return bool(moved or resized or konect or weights or has_rivals(edges) or edge_checks.may_number_two_kinds(edges))


def _ids(result: Result, graph: GraphFacts) -> bool:
    for _, batch in result.cold("ids").batches():
        if batch.dtype.kind != "T":
            return end_in_zeros(batch)
        ids = to_arrow(batch).cast(pa.large_string())
        if graph.nodes > MOST_TEXT_IDS or not needs_no_check(ids) or pc.match_substring(ids, "\\").true_count:
            return True
    return False


def _labels(inputs: NodeInputs, result: Result, graph: GraphFacts) -> bool:
    if graph.labels == "none":
        return False
    if inputs.labels is None:
        return True
    if graph.labels == "numbers":
        if isinstance(inputs.labels, Columns) and inputs.labels.table.typed and _are_text(inputs.labels):
            return True
        targets = result.raw("targets")
        return any(ambiguous_labels.stray_values(targets.batches(max(1, BATCH_VALUES // graph.classes))))
    classes = result.cold("classes").load().tolist()
    if graph.labels == "lists":
        first = next(result.raw("targets").batches(max(1, BATCH_VALUES // graph.classes)))
        if np.bitwise_count(first).sum(1).max() <= 1:  # it may be one-hot
            return True
    escaped = any("\\" in label or label.startswith("b'") for label in classes if isinstance(label, str))
    return escaped or classes == [1] or None in meanings(classes, Table()) or any(ambiguous_labels.doubts(classes))


def _are_text(labels: Columns) -> bool:
    return any(is_text(cells.flatten() if is_list(cells) else cells) for cells in labels.table.head(labels.columns, 1))


def _splits(result: Result) -> bool:
    if not (result.has("split") and result.has("labels")):
        return False
    return any(leaking(np.zeros(len(split)), split).any() for _, split in result.cold("split").batches())
