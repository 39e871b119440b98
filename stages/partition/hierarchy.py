"""Ever smaller graphs on disk, whose nodes are the clusters of the one before."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numba import float32, int32, int64, types

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.pipeline.memory.disk import DiskArray, spill
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.intrinsics import prefetch
from outcrop.stages.graph.jit.rng import draw64, stream
from outcrop.stages.graph.sort.external_sort import Entries, EntrySource, Rules, sort_entries
from outcrop.stages.partition.label_propagation import cluster
from outcrop.stages.partition.level import AHEAD, SPARE, Blocks, Level
from outcrop.stages.partition.limits import BYTES_PER_NODE, Limits

FIRST_CAP = 4096  # nodes; about as many rows of an activation as a cache holds
CLUSTERS_PER_PART = 8  # at least, so that parts can be balanced; more would split communities
ENOUGH_PER_PART, ENOUGH = 60, 2000  # a graph with fewer nodes than either is small enough to cut
STALLED = 0.8  # the share of nodes that a level may keep and still be worth having
MOST_SLOTS = 1 << 18  # a larger table of pairs would leave the cache
BYTES_PER_SLOT = 64  # a pair and its sum, and their copies on the way to the sort
EXACT = 1 << 24  # float32 holds every whole number up to this

Pairs = tuple[np.ndarray, np.ndarray]  # pairs of clusters as low << 32 | high, and the weight between each
PAIRS = types.Tuple((int64[::1], float32[::1]))


def coarsen(tasks: Tasks, finest: Level, limits: Limits, seed: int) -> tuple[list[Level], list[DiskArray]]:
    """Return the levels, finest first, and for each but the last the next level's node that each node is in."""
    levels, maps = [finest], list[DiskArray]()
    enough = min(limits.sketch_nodes, max(ENOUGH, ENOUGH_PER_PART * limits.parts))
    # Where parts are very many, clusters outgrow them so that the coarsest level fits in memory.
    widest = max(2, limits.nodes // (limits.parts * CLUSTERS_PER_PART), ceil_div(2 * limits.nodes, limits.sketch_nodes))
    cap = min(FIRST_CAP, widest)
    while (level := levels[-1]).nodes > enough:
        task = partial(_cluster, level, cap, stream(seed, len(levels)), tasks.scratch)
        with tasks.scope(f"level {len(levels)}, cap {cap} of {widest}"):
            clusters, sizes = level.run(tasks, "clustering", task, BYTES_PER_NODE * level.nodes)
        if len(sizes) <= STALLED * level.nodes:
            with tasks.scope(f"level {len(levels)}"):
                levels.append(_contract(tasks, level, clusters, sizes))
            maps.append(clusters)
        else:
            clusters.delete()
            sizes.delete()
            if cap >= widest:
                if level.nodes <= limits.sketch_nodes:
                    break
                widest = min(2 * widest, limits.nodes)
        cap = min(4 * cap, widest)
    return levels, maps


def _cluster(level: Level, cap: int, key: int, folder: Path, room: int) -> tuple[DiskArray, DiskArray]:
    clusters, sizes = cluster(Blocks(level, room), level.read_sizes(), cap, key)
    return spill(folder, clusters, SPARE), spill(folder, sizes, SPARE)


def _contract(tasks: Tasks, level: Level, clusters: DiskArray, sizes: DiskArray) -> Level:
    sources = [partial(_between_clusters, share, clusters) for share in level.graph.shares(tasks)]
    rules = Rules(len(sizes), weighted=True, merge=True, mirror=True)
    entries = sort_entries(tasks, "coarse edges", sources, rules, expected=level.graph.edges, fixed=clusters.nbytes)
    return Level(Adjacency.spilled(tasks, entries, len(sizes)), sizes)


def _between_clusters(source: EntrySource, stored: DiskArray, room: int) -> Iterator[Entries]:
    """Yield the edges between clusters, one way only. A small table sums many repeats before they reach the sort."""
    clusters = stored.read()
    slots = min(MOST_SLOTS, 1 << ((room // 2 // BYTES_PER_SLOT).bit_length() - 1))
    pairs, sums = np.zeros(slots, np.int64), np.zeros(slots, np.float32)
    for rows, columns, weights in source(room // 2):
        out_pairs, out_sums = np.empty(len(rows), np.int64), np.empty(len(rows), np.float32)
        count = _sum_pairs((rows, columns, weights), clusters, (pairs, sums), (out_pairs, out_sums))
        yield out_pairs[:count] >> 32, out_pairs[:count] & 0xFFFFFFFF, out_sums[:count]
    used = sums > 0
    yield pairs[used] >> 32, pairs[used] & 0xFFFFFFFF, sums[used]


@kernel(types.Tuple((given(int32), given(int32), given(float32))), given(int32), PAIRS, PAIRS)
def _sum_pairs(entries: Entries, clusters: np.ndarray, table: Pairs, out: Pairs) -> int:
    """Add edges to the table, write out what they displace, and return how much that is.

    Every sum is exact, so the size of the table cannot change the coarse graph.
    """
    rows, columns, weights = entries
    (pairs, sums), (out_pairs, out_sums) = table, out
    count, last = 0, len(columns) - 1
    for edge in range(len(rows)):
        prefetch(clusters, np.int64(columns[np.uintp(min(edge + AHEAD, last))]))
        low, high = clusters[np.uintp(rows[edge])], clusters[np.uintp(columns[edge])]
        if low < high:
            pair, weight = np.int64(low) << 32 | high, weights[edge] if len(weights) else np.float32(1)
            slot = draw64(0, pair) & np.uint64(len(pairs) - 1)
            if pairs[slot] != pair or sums[slot] + weight >= EXACT:
                out_pairs[count], out_sums[count] = pairs[slot], sums[slot]
                count += sums[slot] > 0
                pairs[slot], sums[slot] = pair, 0
            sums[slot] += weight
    return count
