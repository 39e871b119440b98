"""Ever smaller graphs on disk, whose nodes are the clusters of the one before.

Where clusters hold few of the edges, a level would be as large as the graph. It then gets only as many edges as
`Limits.coarse_bytes` has room for, drawn by their weights.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numba import float32, int32, int64, types

from outcrop.pipeline.base.sizes import MIB, ceil_div, ranges
from outcrop.pipeline.memory.disk import DiskArray, spill
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.edge_ranks import RANKS, last_rank_kept
from outcrop.stages.graph.jit.decorators import given, inline, kernel
from outcrop.stages.graph.jit.intrinsics import FAR_AHEAD, prefetch
from outcrop.stages.graph.jit.rng import draw64, stream, uniform
from outcrop.stages.graph.sort.external_sort import Entries, EntrySource, Rules, sort_entries
from outcrop.stages.partition.label_propagation import cluster
from outcrop.stages.partition.level import ROUND_ROOM, SPARE, Blocks, Level, bulk, sum_sizes
from outcrop.stages.partition.limits import BYTES_PER_NODE, Limits

FIRST_CAP = 4096  # nodes; about as many rows of an activation as a cache holds
CLUSTERS_PER_PART = 8  # at least, so that parts can be balanced; more would split communities
ENOUGH_PER_PART, ENOUGH = 60, 2000  # a graph with fewer nodes than either is small enough to cut
STALLED = 0.8  # the share of nodes that a level may keep and still be worth having
MOST_SLOTS = 1 << 18  # a larger table of pairs would leave the cache
BYTES_PER_SLOT = 64  # a pair and its sum, and their copies on the way to the sort
EXACT = 1 << 24  # float32 holds every whole number up to this
SORTING_BYTES = 22  # on disk for a coarse entry: 12 in a run, 8 once merged, and a margin, as their count is estimated
WINDOWS, SAMPLED = 128, 16  # that estimate reads 1/SAMPLED of the entries, at WINDOWS places

Pairs = tuple[np.ndarray, np.ndarray]  # pairs of clusters as low << 32 | high, and the weight between each
PAIRS = types.Tuple((int64[::1], float32[::1]))
ENTRIES = types.Tuple((given(int32), given(int32), given(float32)))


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
        if sizes.shape[1] <= STALLED * level.nodes:
            free = limits.coarse_bytes - sum(each.graph.edges * each.graph.entry_bytes for each in levels[1:])
            with tasks.scope(f"level {len(levels)}"):
                levels.append(_contract(tasks, level, clusters, sizes, max(0, free) // SORTING_BYTES))
            maps.append(clusters)
        else:
            clusters.delete()
            sizes.delete()
            if cap >= widest:
                if level.nodes <= limits.sketch_nodes:
                    break
                widest = min(2 * widest, 2 * limits.nodes)
        cap = min(4 * cap, widest)
    return levels, maps


def _cluster(level: Level, cap: int, key: int, folder: Path, room: int) -> tuple[DiskArray, DiskArray]:
    sizes = bulk(level.sizes.read())
    clusters, count = cluster(Blocks(level, room), sizes, cap, key)
    return spill(folder, clusters, SPARE), spill(folder, sum_sizes(level.sizes.read(), clusters, count), SPARE)


def _contract(tasks: Tasks, level: Level, clusters: DiskArray, sizes: DiskArray, most: int) -> Level:
    """Return the graph of the clusters, from about `most` of the level's entries at most."""
    worst = RANKS
    if level.graph.edges > most:
        find = partial(_worst_rank, level.graph, clusters, most)
        worst = tasks.run_one("sampling edges", find, fixed=clusters.nbytes, useful=ROUND_ROOM)
    sources = [partial(_between_clusters, share, clusters, worst) for share in level.graph.shares(tasks)]
    rules = Rules(sizes.shape[1], weighted=True, merge=True, mirror=True)
    entries = sort_entries(tasks, "coarse edges", sources, rules, expected=level.graph.edges, fixed=clusters.nbytes)
    return Level(Adjacency.spilled(tasks, entries, rules.width), sizes)


def _worst_rank(graph: Adjacency, stored: DiskArray, most: int, room: int) -> int:
    """Return the last rank up to which there are at most `most` entries between clusters."""
    clusters, counts, step = stored.read(), np.zeros(RANKS, np.int64), ceil_div(graph.edges, WINDOWS)
    for low, high in ranges(0, graph.edges, step):
        for entries in graph.entries(min(room // 2, MIB), low, low + ceil_div(high - low, SAMPLED)):
            _count_ranks(entries, clusters, counts)
    return last_rank_kept(counts, most // SAMPLED)[0]


@inline
def _rank(entries: Entries, edge: int) -> int:
    """Rank an edge by a random number over its weight, on a logarithmic scale. Both directions rank alike."""
    rows, columns, weights = entries
    one, other = np.int64(rows[np.uintp(edge)]), np.int64(columns[np.uintp(edge)])
    chance = np.float32(1 + uniform(one + other, one * other) * EXACT)
    return np.float32(chance / weights[edge] if len(weights) else chance).view(np.int32) >> 17  # type: ignore[return-value]


@kernel(ENTRIES, given(int32), int64[::1])
def _count_ranks(entries: Entries, clusters: np.ndarray, counts: np.ndarray) -> None:
    for edge in range(len(entries[0])):
        counts[_rank(entries, edge)] += clusters[entries[0][edge]] != clusters[entries[1][edge]]


def _between_clusters(source: EntrySource, stored: DiskArray, worst: int, room: int) -> Iterator[Entries]:
    """Yield the edges between clusters, one way only. A small table sums many repeats before they reach the sort."""
    clusters = stored.read()
    slots = min(MOST_SLOTS, 1 << ((room // 2 // BYTES_PER_SLOT).bit_length() - 1))
    pairs, sums = np.zeros(slots, np.int64), np.zeros(slots, np.float32)
    for rows, columns, weights in source(room // 2):
        out_pairs, out_sums = np.empty(len(rows), np.int64), np.empty(len(rows), np.float32)
        count = _sum_pairs((rows, columns, weights), clusters, worst, (pairs, sums), (out_pairs, out_sums))
        yield out_pairs[:count] >> 32, out_pairs[:count] & 0xFFFFFFFF, out_sums[:count]
    used = sums > 0
    yield pairs[used] >> 32, pairs[used] & 0xFFFFFFFF, sums[used]


@kernel(ENTRIES, given(int32), int64, PAIRS, PAIRS)
def _sum_pairs(entries: Entries, clusters: np.ndarray, worst: int, table: Pairs, out: Pairs) -> int:
    """Add edges up to the `worst` rank to the table, write out what they displace, and return how much that is.

    Every sum is exact, so the size of the table cannot change the coarse graph.
    """
    rows, columns, weights = entries
    (pairs, sums), (out_pairs, out_sums) = table, out
    count, last = 0, len(columns) - 1
    for edge in range(len(rows)):
        prefetch(clusters, np.int64(columns[np.uintp(min(edge + FAR_AHEAD, last))]))
        low, high = clusters[np.uintp(rows[edge])], clusters[np.uintp(columns[edge])]
        if low < high and (worst >= RANKS - 1 or _rank(entries, edge) <= worst):
            pair, weight = np.int64(low) << 32 | high, weights[edge] if len(weights) else np.float32(1)
            slot = draw64(0, pair) & np.uint64(len(pairs) - 1)
            if pairs[slot] != pair or sums[slot] + weight >= EXACT:
                out_pairs[count], out_sums[count] = pairs[slot], sums[slot]
                count += sums[slot] > 0
                pairs[slot], sums[slot] = pair, 0
            sums[slot] += weight
    return count
