"""The edge table's rows as entries of the adjacency."""

from collections.abc import Iterator

import pyarrow as pa

from outcrop.pipeline.errors import InputError
from outcrop.stages.graph.runs import NO_VALUES
from outcrop.stages.graph.sorting import Entries
from outcrop.stages.ingest.edges import EdgeTable
from outcrop.stages.ingest.formats.cells import as_weights
from outcrop.stages.ingest.formats.table import Part
from outcrop.stages.ingest.ids import Index, NodeSet


def edge_entries(edges: EdgeTable, nodes: NodeSet, part: Part | None, room: int) -> Iterator[Entries]:
    table, index = edges.table, Index(nodes)
    names = [table.names[edges.src], table.names[edges.dst]]
    if table.header_is_guess and index.find(pa.array(names, pa.large_string())).max() >= 0:
        raise InputError(
            f"{table.path}: the first row, {names[0]!r} and {names[1]!r}, could be a header or an edge. "
            "Set `edges.header` to true or false."
        )
    columns = [edges.src, edges.dst] if edges.weight is None else [edges.src, edges.dst, edges.weight]
    for first, (src, dst, *weight) in table.read(columns, room, part):
        sources, targets = index.rows(src, table, first), index.rows(dst, table, first)
        weights = as_weights(weight[0], table, first) if weight else NO_VALUES
        yield targets, sources, weights
        if edges.preamble.mirror < 0:
            apart = sources != targets
            yield sources[apart], targets[apart], -weights[apart] if weight else NO_VALUES
