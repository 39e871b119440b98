"""Clustering by size-capped label propagation: each node in turn joins the cluster that it has most edges to."""

from collections.abc import Iterable

import numpy as np
from numba import float32, int32, int64, types

from outcrop.stages.graph.adjacency import CsrBlock
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.intrinsics import FAR_AHEAD, prefetch
from outcrop.stages.graph.jit.rng import draw64
from outcrop.stages.partition.level import BLOCK

ROUNDS = 8
SETTLED = 0.05  # stop once a round moves less than this share of the nodes
# A node's wish is the full cluster that it has far more edges to than to any other, or one of these.
ALONE = -1  # it has no neighbour
CONTENT = -2
FIRM = -3  # most of its edges lie in its cluster, so the next round passes it over
STATE = types.Tuple((int32[::1], int32[:], int32[::1], float32[:], int32[::1]))


def cluster(blocks: Iterable[CsrBlock], sizes: np.ndarray, cap: int, key: int) -> tuple[np.ndarray, int]:
    """Return each node's cluster, numbered from 0, and how many there are. None grows past `cap`."""
    nodes = len(sizes)
    labels, wishes = np.arange(nodes, dtype=np.int32), np.full(nodes, ALONE, np.int32)
    # A cluster's tally lies beside its load, so that one miss of the cache brings both.
    both, touched = np.zeros((nodes, 2), np.int32), np.empty(nodes + 1, np.int32)
    tally, loads = both.view(np.float32)[:, 0], both[:, 1]
    loads[:] = sizes
    state = labels, loads, wishes, tally, touched
    for round_ in range(ROUNDS):
        moves = sum(_join(block, sizes, cap, key, round_, state) for block in blocks)
        if moves <= SETTLED * nodes:
            break
    return labels, _finish(sizes, cap, wishes, labels, loads, touched)


@kernel(BLOCK, given(int32), int64, int64, int64, STATE)
def _join(block: CsrBlock, sizes: np.ndarray, cap: int, key: int, round_: int, state: tuple[np.ndarray, ...]) -> int:
    """Move each node of a block or note its wish, and return how many moved.

    Weights are whole numbers, so a random fraction added to a tally only breaks ties.
    """
    first, offsets, columns, weights = block
    labels, loads, wishes, tally, touched = state
    moves, asked, last = 0, 0, len(columns) - 1
    for row in range(len(offsets) - 1):
        node, count, total = first + row, 0, np.float32(0)
        if wishes[node] == FIRM:
            wishes[node] = CONTENT
            continue
        # Rows that were passed over have asked for nothing.
        for edge in range(max(asked, offsets[row]), min(offsets[row] + FAR_AHEAD, last)):
            prefetch(labels, np.int64(columns[np.uintp(edge)]))
        asked = offsets[row + 1] + FAR_AHEAD
        for edge in range(offsets[row], offsets[row + 1]):
            prefetch(labels, np.int64(columns[np.uintp(min(edge + FAR_AHEAD, last))]))
            prefetch(tally, 2 * np.int64(labels[np.uintp(columns[np.uintp(min(edge + FAR_AHEAD // 2, last))])]))
            other = columns[np.uintp(edge)]
            if other != node:
                label = np.uintp(labels[np.uintp(other)])
                weight = weights[np.uintp(edge)] if len(weights) else np.float32(1)
                touched[np.uintp(count)] = label
                count += tally[label] == 0
                tally[label] += weight
                total += weight
        own = best = labels[node]
        most, liked, favourite = tally[own] + 0.999, 0.0, ALONE
        luck = draw64(key + round_, node) | np.uint64(1)
        for index in range(count):
            candidate = touched[index]
            noise = np.int64(luck * np.uint64(candidate + 1) >> np.uint64(40))
            score = tally[np.uintp(candidate)] + noise * 0.99 / (1 << 24)
            tally[np.uintp(candidate)] = 0
            if score > liked:
                liked, favourite = score, candidate
            if score > most and loads[candidate] <= cap - sizes[node]:
                best, most = candidate, score
        if np.floor(liked) > 2 * np.floor(most) or not count:
            wishes[node] = favourite
            continue
        wishes[node] = FIRM if best == own and 2 * np.floor(most) > total else CONTENT
        if best != own:
            labels[node] = best
            loads[own] -= sizes[node]
            loads[best] += sizes[node]
            moves += 1
    return moves


@kernel(given(int32), int64, given(int32), int32[::1], int32[:], int32[::1])
def _finish(
    sizes: np.ndarray, cap: int, wishes: np.ndarray, labels: np.ndarray, loads: np.ndarray, spare: np.ndarray
) -> int:
    """Group the nodes that have the same wish, number the clusters from 0, and return their count.

    Without that grouping, a hub's leaves and isolated nodes would never become fewer, and the rest of a community that
    has filled one cluster would scatter over others.
    """
    nodes = len(labels)
    for index in range(nodes + 1):
        spare[index] = -1  # the open group for each wish
    for node in range(nodes):
        if wishes[node] >= ALONE:
            loads[labels[node]] -= sizes[node]
    unused = 0
    for node in range(nodes):
        if wishes[node] >= ALONE:
            slot = wishes[node] - ALONE
            if spare[slot] < 0 or loads[spare[slot]] > cap - sizes[node]:
                while loads[unused]:
                    unused += 1
                spare[slot] = unused
            labels[node] = spare[slot]
            loads[spare[slot]] += sizes[node]
    count = 0
    for label in range(nodes):
        if loads[label]:
            spare[label] = count
            count += 1
    for node in range(nodes):
        labels[node] = spare[labels[node]]
    return count
