"""Count the nodes, the bytes of their ids and the classes, so that a refusal can name a budget that is enough."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.stage import Census, Facts
from outcrop.stages.base.graph_stage import least_sorting_room
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.ingest import OFFSET_BYTES, Ingest
from outcrop.stages.ingest.encoding.statistics import COUNTS_BYTES
from outcrop.stages.ingest.inputs.graph_inputs import GraphInputs, Link
from outcrop.stages.ingest.inputs.opened_files import NodeInputs
from outcrop.stages.ingest.nodes.classes import MAX_CLASSES
from outcrop.stages.ingest.nodes.discovery import count_endpoints
from outcrop.stages.ingest.nodes.node_keys import SplitFractions
from outcrop.stages.ingest.nodes.node_table import NodeTable
from outcrop.stages.ingest.structure import chosen_ends, endpoint_columns
from outcrop.stages.ingest.survey import survey
from outcrop.stages.ingest.targets import targets_bytes_per_node
from outcrop.stages.io.formats.array import Array, ArrayTable
from outcrop.stages.io.formats.cells import as_ids, is_list
from outcrop.stages.io.formats.table import Columns
from outcrop.stages.io.ids.node_set import NodeCount, count_ids

ROOM = 8 * MIB


def _count_nodes(inputs: NodeInputs, links: Sequence[Link], number: int) -> NodeCount:
    as_text = inputs.keys.ids == "text"
    if isinstance(listed := inputs.nodes, NodeTable):
        ids = (as_ids(cells, listed.table, first) for first, (cells,) in listed.table.read([listed.id], ROOM))
        return count_ids(ids, listed.table.typed, as_text)
    if listed:
        return NodeCount(listed.nodes)
    if inputs.bare_table:
        return NodeCount(inputs.bare_table.count_all(ROOM))
    own = (link for link in links if number in (link.source, link.target))
    settled = (replace(link, edges=link.edges.between(*chosen_ends(link, ROOM))) for link in own)
    return count_endpoints(endpoint_columns(settled, number), as_text, ROOM)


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
    inputs, counts, types, holding = GraphInputs.open(stage), [], [], 0
    graph = survey(inputs)
    for number, (one, guess) in enumerate(zip(inputs.types, graph.types, strict=True)):
        counts.append(count := _count_nodes(one, inputs.links, number))
        shares = one.keys.split if isinstance(one.keys.split, SplitFractions) else None
        facts: Facts = {"nodes": max(1, count.nodes), "guessed": False, "index_bytes": count.index_bytes}
        if guess.labels != "none":
            facts |= {name: round(count.nodes * (getattr(shares, name) if shares else 1)) for name in SPLITS}
        types.append(replace(guess, **facts, classes=_count_classes(one.labels) or guess.classes))
        holding = max(holding, count.finding_bytes, count.index_bytes + count.nodes * targets_bytes_per_node(one))
    counted = inputs.facts(
        types,
        [each.edges for each in graph.links],
        [each.features for each in graph.links[: len(inputs.links)]],
        graph.relations,
        graph.rows,
    )
    ends = max(sum(counts[end].index_bytes for end in {link.source, link.target}) for link in inputs.links)
    reading = max(table.working_bytes for table in inputs.tables)
    arrays = (each for one in inputs.types for each in (one.features, one.labels))
    reading += max(each.row_bytes if isinstance(each, Array) else 0 for each in arrays)
    reading += COUNTS_BYTES * graph.guessed_width + max(link.values.working_bytes for link in inputs.links)
    return Census(
        counted.with_(index_bytes=sum(each.index_bytes for each in counts), guessed_width=graph.guessed_width),
        max(holding, ends, OFFSET_BYTES * counted.nodes) + reading + least_sorting_room(graph),
    )
