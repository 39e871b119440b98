"""Find rows in BCSR tiles, and the kernels that need the edges alone."""

import numpy as np
from numba import boolean, float32, float64, int64, types, uint8, uint16, uint32, uint64

from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.intrinsics import column_at, popcount
from outcrop.stages.graph.tiles import Strip

# What `edges_of` returns: each row's span; the columns and the weights, in one of two widths; the first column.
Edges = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]
EDGES = types.Tuple((given(int64, 2), given(uint16), given(uint32), given(uint16), given(float32), int64))

_NO_NARROW, _NO_WIDE, _NO_VALUES = np.empty(0, np.uint16), np.empty(0, np.uint32), np.empty(0, np.float32)


def edges_of(strip: Strip, nodes: np.ndarray) -> Edges:
    index, spans = strip.index, np.empty((len(nodes), 2), np.int64)
    tiles = index.bounds, index.directories[strip.band], index.bits, index.rank, strip.starts.view(np.uint32)
    _find_spans(*tiles, strip.first_slot, strip.first_edge, strip.edges, nodes, spans)
    columns = strip.columns.view(f"u{index.column_bytes}")
    narrow, wide = (columns, _NO_WIDE) if index.column_bytes == 2 else (_NO_NARROW, columns)
    counted = index.value_bytes == 2
    counts, values = (strip.values.view("u2"), _NO_VALUES) if counted else (_NO_NARROW, strip.values.view("f4"))
    return spans, narrow, wide, counts, values, strip.band * index.band_width


@kernel(
    *(given(int64), given(int64, 2), given(uint64), given(uint32), given(uint32)),
    *(int64, int64, int64, given(int64), int64[:, ::1]),
)
def _find_spans(
    bounds: np.ndarray,
    directory: np.ndarray,
    bits: np.ndarray,
    rank: np.ndarray,
    starts: np.ndarray,
    first_slot: int,
    first_edge: int,
    edges: int,
    nodes: np.ndarray,
    spans: np.ndarray,
) -> None:
    """Write where the edges of each of the ascending `nodes` begin and end, within a strip's columns."""
    part, last = 0, len(bounds) - 1
    while len(nodes) and last - part > 1:
        middle = (part + last) // 2
        part, last = (middle, last) if bounds[middle] <= nodes[0] else (part, middle)
    for index in range(len(nodes)):
        while nodes[index] >= bounds[part + 1]:
            part += 1
        row = nodes[index] - bounds[part]
        word, bit = directory[part, 0] + (row >> 6), np.uint64(1) << np.uint64(row & 63)
        slot = directory[part, 1] - first_slot + rank[word] + popcount(bits[word] & (bit - np.uint64(1)))
        shift = directory[part, 2] - first_edge
        spans[index, 0] = min(max(shift + starts[slot], 0), edges)
        spans[index, 1] = min(max(shift + starts[slot + (bits[word] & bit != 0)], 0), edges)


@kernel(EDGES, given(int64), boolean, float64[::1], float32[::1])
def add_degrees(edges: Edges, nodes: np.ndarray, loops_apart: bool, degrees: np.ndarray, loops: np.ndarray) -> None:
    """Add up each row's weights. With `loops_apart`, a node's last loop goes into `loops` instead, as in PyG's GCN."""
    spans, narrow, wide, counts, values, first_column = edges
    for index in range(len(nodes)):
        total = 0.0
        for edge in range(spans[index, 0], spans[index, 1]):
            weight = values[edge] if len(values) else counts[edge] if len(counts) else 1.0
            if loops_apart and column_at(narrow, wide, first_column, edge) == nodes[index]:
                loops[nodes[index]] = weight
            else:
                total += weight
        degrees[index] += total


@kernel(EDGES, int64, uint8[::1])
def reach_sources(edges: Edges, hop: int, hops: np.ndarray) -> None:
    """Lower to `hop` the count of every node that sends to these rows."""
    spans, narrow, wide, _, _, first_column = edges
    for index in range(len(spans)):
        for edge in range(spans[index, 0], spans[index, 1]):
            column = np.uintp(column_at(narrow, wide, first_column, edge))
            if hops[column] > hop:  # a needless write would take the cache line from the other threads
                hops[column] = hop
