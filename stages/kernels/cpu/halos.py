"""Find which rows some nodes need: the kernels behind waves and chunks. They run on the host for any device."""

import numpy as np
from numba import boolean, float32, int32, int64

from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.intrinsics import column_at
from outcrop.stages.kernels.cpu.bcsr import EDGES, Edges


@kernel(EDGES, int64, boolean[::1])
def mark_blocks(edges: Edges, block_rows: int, marks: np.ndarray) -> None:
    """Mark each block that sends to these rows."""
    spans, narrow, wide, _, _, first_column = edges
    for index in range(len(spans)):
        for edge in range(spans[index, 0], spans[index, 1]):
            marks[column_at(narrow, wide, first_column, edge) // block_rows] = True


@kernel(EDGES, int64, int64[::1], int32[::1], float32[::1], int64[::1])
def list_sources(
    edges: Edges, first_edge: int, ends: np.ndarray, sources: np.ndarray, weights: np.ndarray, slots: np.ndarray
) -> None:
    """Append each row's sources at `sources[ends[row]]`, and move `ends` on.

    Beside them go their `weights`, and in `slots` their places among all the tiles' edges, unless those are empty.
    """
    spans, narrow, wide, _, values, first_column = edges
    for index in range(len(spans)):
        for edge in range(spans[index, 0], spans[index, 1]):
            sources[ends[index]] = column_at(narrow, wide, first_column, edge)
            if len(weights):
                weights[ends[index]] = values[edge]
            if len(slots):
                slots[ends[index]] = first_edge + edge
            ends[index] += 1


@kernel(given(int64), given(int64), given(int32), boolean, int64, boolean[::1], int32[::1])
def take_rows(
    nodes: np.ndarray,
    offsets: np.ndarray,
    sources: np.ndarray,
    own: bool,
    limit: int,
    seen: np.ndarray,
    found: np.ndarray,
) -> tuple[int, int]:
    """Count how many of the first `nodes` come, with their sources, to at most `limit` nodes. At least one is taken.

    Return that count, and the number of distinct nodes among their sources, which `found` lists. With `own`, they count
    as sources of themselves. `seen` is left all false.
    """
    taken = count = listed = 0
    while taken < len(nodes):
        for edge in range(offsets[taken] - own, offsets[taken + 1]):
            node = nodes[taken] if edge < offsets[taken] else sources[edge]
            found[listed] = node
            listed += not seen[node]
            seen[node] = True
        if taken and listed > limit:
            break
        taken, count = taken + 1, listed
    for index in range(listed):
        seen[found[index]] = False
    return taken, count


@kernel(*[given(int64)] * 2, given(int32), boolean, given(int64), int32[::1], *[int64[::1]] * 3)
def number_chunk(
    nodes: np.ndarray,
    offsets: np.ndarray,
    sources: np.ndarray,
    own: bool,
    reached: np.ndarray,
    in_wave: np.ndarray,
    places: np.ndarray,
    near: np.ndarray,
    far: np.ndarray,
) -> int:
    """Number `nodes` from 0 on, and then their sources as they come. Return how many numbers that takes.

    `near` and `far` get the numbers of each edge's ends, and `places` where each number's node is in `reached`. That
    has the sources, and with `own` the nodes too. `in_wave` is its inverse, and meanwhile holds their numbers, as ~n.
    """
    count, first = len(nodes), offsets[0]
    for row in range(len(nodes) * own):
        places[row], in_wave[nodes[row]] = in_wave[nodes[row]], ~row
    for row in range(len(nodes)):
        for edge in range(offsets[row], offsets[row + 1]):
            node, at = np.uintp(sources[np.uintp(edge)]), np.uintp(edge - first)
            places[np.uintp(count)] = entry = in_wave[node]
            seen = entry >> 63  # all ones if so: a branch here would seldom be predicted
            number = ~entry & seen | count & ~seen
            near[at], far[at], in_wave[node], count = row, number, ~number, count + 1 + seen
    for number in range(0 if own else len(nodes), count):
        in_wave[reached[places[number]]] = places[number]
    return count
