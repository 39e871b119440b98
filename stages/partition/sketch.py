"""The sketch: the coarsest level in memory, without its least important edges if they are too many."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numba import float32, int32, int64, types

from outcrop.stages.graph.adjacency import CsrBlock
from outcrop.stages.graph.edge_ranks import RANKS, last_rank_kept, rank_edges
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.partition.level import Level

ENTRIES_PER_NODE = 96  # more would slow the cut and not improve it


class Sketch(NamedTuple):
    offsets: np.ndarray  # (nodes + 1,)
    columns: np.ndarray  # (entries,) symmetric, with no loops
    weights: np.ndarray  # (entries,)
    sizes: np.ndarray  # (2, nodes), as a level's

    @property
    def nodes(self) -> int:
        return len(self.offsets) - 1

    @property
    def block(self) -> CsrBlock:
        return CsrBlock(0, self.offsets, self.columns, self.weights)

    def merged(
        self, listed: np.ndarray, groups: np.ndarray, sizes: np.ndarray, columns: np.ndarray, weights: np.ndarray
    ) -> "Sketch":
        """Return the graph of some groups, whose entries go at the start of `columns` and `weights`.

        `groups` gives each node's group, or -1 to leave it out, and `listed` lists the rest in the order of groups.
        """
        offsets, places = np.zeros(sizes.shape[1] + 1, np.int64), np.full(sizes.shape[1], -1, np.int64)
        count = _merge(self, listed, groups, places, Sketch(offsets, columns, weights, sizes))
        return Sketch(offsets, columns[:count], weights[:count], sizes)


SKETCH = types.NamedTuple([int64[::1], int32[::1], float32[::1], int32[:, ::1]], Sketch)


def load_sketch(level: Level, most_entries: int, room: int) -> Sketch:
    nodes, room = level.nodes, room // 2
    strengths = np.zeros(nodes)
    for rows, _, weights in _entries(level, room):
        np.add.at(strengths, rows, weights.astype(np.float64))
    counts = np.zeros(RANKS, np.int64)
    for batch in _entries(level, room):
        counts += np.bincount(rank_edges(*batch, strengths), minlength=RANKS)
    (worst, total), filled = last_rank_kept(counts, min(most_entries, ENTRIES_PER_NODE * nodes)), 0
    sketch = Sketch(
        np.zeros(nodes + 1, np.int64), np.empty(total, np.int32), np.empty(total, np.float32), level.sizes.read()
    )
    for rows, columns, weights in _entries(level, room):
        kept = np.flatnonzero(rank_edges(rows, columns, weights, strengths) <= worst)
        span = slice(filled, filled := filled + len(kept))
        sketch.columns[span], sketch.weights[span] = columns[kept], weights[kept]
        np.add.at(sketch.offsets, rows[kept] + 1, 1)
    np.cumsum(sketch.offsets, out=sketch.offsets)
    return sketch


def _entries(level: Level, room: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    for rows, columns, weights in level.graph.entries(room):
        if len(weights):  # a coarse level, which has no loops
            yield rows, columns, weights
        else:
            kept = rows != columns
            yield rows[kept], columns[kept], np.ones(kept.sum(), np.float32)


@kernel(SKETCH, given(int32), given(int32), int64[::1], SKETCH)
def _merge(graph: Sketch, listed: np.ndarray, groups: np.ndarray, places: np.ndarray, out: Sketch) -> int:
    """`places` holds where each group was last written, which is in the open row if not before its start."""
    offsets, columns, weights, _ = graph
    count = 0
    for node in listed:
        group = groups[node]
        for edge in range(offsets[node], offsets[node + 1]):
            other = groups[columns[edge]]
            if other >= 0 and other != group:
                if places[other] < out.offsets[group]:
                    places[other], out.columns[count], out.weights[count] = count, other, 0
                    count += 1
                out.weights[places[other]] += weights[edge]
        out.offsets[group + 1] = count
    return count
