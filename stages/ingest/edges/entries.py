"""The edge table's rows as entries of the adjacency."""

from collections.abc import Iterator

from outcrop.stages.graph.sort.external_sort import Entries
from outcrop.stages.graph.sort.runs import NO_VALUES
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.io.formats.cells import as_weights
from outcrop.stages.io.formats.table import Part
from outcrop.stages.io.ids.node_set import Index, NodeSet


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
