"""Tell whether some edges name an id that a table of nodes lacks, in a fixed amount of memory."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pyarrow as pa

from outcrop.pipeline.base.sizes import MIB
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.edges.endpoints import spelt_ids
from outcrop.stages.ingest.nodes.node_table import NodeTable
from outcrop.stages.io.ids.hash_table import hash_all

ROOM = 16 * MIB
HASH_BITS = 28  # a bit for each hash: an id whose bit is clear is surely no node


def _bits(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the byte and the bit of each id that is not empty."""
    texts = spelt_ids(cells.drop_null())
    hashes = np.zeros(0, np.uint64) if texts is None else hash_all(texts) >> np.uint64(64 - HASH_BITS)
    return (hashes >> np.uint64(3)).astype(np.intp), (1 << (hashes & np.uint64(7))).astype(np.uint8)


def _counts(edges: EdgeTable, nodes: NodeTable) -> Iterator[tuple[int, int]]:
    """Yield how many ends of edges were nodes so far, and how many were not."""
    marks, known, ends = np.zeros(1 << HASH_BITS >> 3, np.uint8), 0, 0
    for _, (cells,) in nodes.table.read([nodes.id], ROOM):
        np.bitwise_or.at(marks, *_bits(cells))
    for _, batch in edges.table.read([edges.src, edges.dst], ROOM):
        known += sum(int(np.count_nonzero(marks[places] & bits)) for places, bits in map(_bits, batch))
        ends += 2 * len(batch[0])
        yield known, ends - known


def unknown_ends(edges: EdgeTable, nodes: NodeTable) -> Literal["none", "some", "most"]:
    unknown = 0
    for known, unknown in _counts(edges, nodes):
        if 0 < unknown <= known:
            return "some"
    return "most" if unknown else "none"
