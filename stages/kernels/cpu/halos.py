"""Find which rows some nodes need: the kernels behind waves and chunks. They run on the host for any device."""

import numpy as np
from numba import boolean, float32, int32, int64

from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.intrinsics import column_at
from outcrop.stages.graph.jit.rng import edge_name
from outcrop.stages.kernels.cpu.bcsr import EDGES, Edges


@kernel(EDGES, int64, boolean[::1])
def mark_blocks(edges: Edges, block_rows: int, marks: np.ndarray) -> None:
    """Mark each block that sends to these rows."""
    spans, narrow, wide, _, _, first_column = edges
    for index in range(len(spans)):
        for edge in range(spans[index, 0], spans[index, 1]):
            marks[column_at(narrow, wide, first_column, edge) // block_rows] = True


@kernel(EDGES, int64[::1], int32[::1], float32[::1])
def list_sources(edges: Edges, ends: np.ndarray, sources: np.ndarray, weights: np.ndarray) -> None:
    """Append each row's sources at `sources[ends[row]]`, and its `weights` unless that is empty. Move `ends` on."""
    spans, narrow, wide, _, values, first_column = edges
    for index in range(len(spans)):
        for edge in range(spans[index, 0], spans[index, 1]):
            sources[ends[index]] = column_at(narrow, wide, first_column, edge)
            if len(weights):
                weights[ends[index]] = values[edge]
            ends[index] += 1


@kernel(given(int64), given(int64), given(int32), int64, int64, int64, boolean[::1], int32[::1])
def take_rows(
    nodes: np.ndarray,
    offsets: np.ndarray,
    sources: np.ndarray,
    node_cost: int,
    edge_cost: int,
    limit: int,
    seen: np.ndarray,
    found: np.ndarray,
) -> tuple[int, int]:
    """Count how many of the first `nodes` fit `limit`, together with their sources and edges. At least one is taken.

    Return that count, and the number of distinct nodes among them and their sources, which `found` lists. `seen` is
    left all false.
    """
    taken = count = listed = 0
    while taken < len(nodes):
        for edge in range(offsets[taken] - 1, offsets[taken + 1]):
            node = nodes[taken] if edge < offsets[taken] else sources[edge]
            found[listed] = node
            listed += not seen[node]
            seen[node] = True
        if taken and listed * node_cost + (offsets[taken + 1] - offsets[0]) * edge_cost > limit:
            break
        taken, count = taken + 1, listed
    for index in range(listed):
        seen[found[index]] = False
    return taken, count


@kernel(given(int32), given(int32), int32[::1])
def name_edges(sources: np.ndarray, targets: np.ndarray, names: np.ndarray) -> None:
    for edge in range(len(names)):
        names[edge] = edge_name(sources[edge], targets[edge])
