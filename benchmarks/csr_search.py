"""The search of `bfs.search_kernels` on the same tiles as CSR, with an offset for every row of every band."""

import numba
import numpy as np

from outcrop.stages.bfs.search_kernels import AHEAD, MOST_COUNTED, NONE, ONE, PULL, is_set, settle
from outcrop.stages.graph.jit.intrinsics import popcount, prefetch

compiled = numba.njit(nogil=True, error_model="numpy", _nrt=False)


@compiled
def total_degree(offsets, nodes, stride):
    total = 0
    for band in offsets:
        for index in range(0, len(nodes), stride):
            prefetch(band, np.int64(nodes[np.uintp(min(index + 32 * stride, len(nodes) - 1))]))
            node = np.uintp(nodes[np.uintp(index)])
            total += np.int64(band[node + ONE] - band[node])
    return total


@compiled
def push(offsets, columns, first_column, state, low, high, filled):
    visited, parents, _, queue = state
    for node in queue[low:high]:
        for edge in range(offsets[np.uintp(node)], offsets[np.uintp(node + 1)]):
            other = first_column + np.int64(columns[np.uintp(edge)])
            if not is_set(visited, other):
                known = parents[np.uintp(other)]
                parents[np.uintp(other)] = min(known, node)
                if known == NONE:
                    queue[np.uintp(filled)], filled = other, filled + 1
    return filled


@compiled
def pull(offsets, columns, first_column, state, filled):
    visited, parents, _, queue = state
    for first in range(0, len(parents), 64):
        todo = ~visited[np.uintp(first >> 6)] & ~np.uint64(0) >> np.uint64(max(0, first + 64 - len(parents)))
        while todo:
            node, todo = np.uintp(first + popcount((todo - ONE) & ~todo)), todo & (todo - ONE)
            if offsets[node] == offsets[node + ONE] or parents[node] != NONE:
                continue
            prefetch(columns, np.int64(offsets[np.uintp(min(np.int64(node) + AHEAD, len(parents)))]))
            for edge in range(offsets[node], offsets[node + ONE]):
                other = first_column + np.int64(columns[np.uintp(edge)])
                if is_set(visited, other):
                    parents[node], queue[np.uintp(filled)], filled = other, node, filled + 1
                    break
    return filled


@compiled
def search(offsets, columns, band_width, state, root):
    """The graph is undirected. `offsets` is (bands, nodes + 1)."""
    nodes, bands, left = len(state.parents), len(offsets), len(columns)
    state.parents[root] = state.queue[0] = root
    low, high, level = np.int64(0), np.int64(1), np.int64(-1)
    while low < high:
        level, filled, stride = level + 1, high, (high - low) // MOST_COUNTED + 1
        settle(state, low, high, level)
        edges = stride * total_degree(offsets, state.queue[low:high], stride)
        left = max(0, left - edges)
        for band in range(bands):
            if PULL * edges > left + bands * nodes // 8:
                filled = pull(offsets[band], columns, band * band_width, state, filled)
            else:
                filled = push(offsets[band], columns, band * band_width, state, low, high, filled)
        low, high = high, filled
    return level
