"""Run `partition`.

Nodes are clustered under a size cap, the clusters become the nodes of a coarser graph, and so on with a growing cap.
Listing the nodes cluster by cluster, at every level, puts neighbours close together. That list is cut into equal parts,
whose borders a few more sweeps improve. Edges stay on disk throughout, and edge weights are ignored.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.context import Context
from outcrop.pipeline.memory.disk import DiskArray, spill
from outcrop.pipeline.sizes import MIB, ceil_div
from outcrop.pipeline.stage import Facts, Outcome
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.pipeline.tasks import Tasks
from outcrop.stages.graph.adjacency import BYTES_PER_ENTRY, Adjacency
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.permuting import inverse
from outcrop.stages.graph.randomness import stream
from outcrop.stages.graph.sorting import Entries, EntrySource, Rules, sort_entries
from outcrop.stages.partition import BYTES_PER_NODE, Partition
from outcrop.stages.partition.propagation import propagate
from outcrop.stages.partition.quality import measure

FIRST_CAP = 4096  # nodes; about as many rows of an activation as a cache holds
CAP_GROWTH = 4
CLUSTER_SWEEPS, REFINE_SWEEPS = 10, 4
IMBALANCE = 1.05
SWEEP_ROOM = 48 * MIB


@dataclass(frozen=True)
class Level:
    clusters: DiskArray  # the cluster of each node of this level, numbered from 0
    sizes: DiskArray  # the original nodes in each cluster


def partition(stage: Partition, context: Context) -> Outcome:
    source = context.inputs["input"]
    graph = GraphFacts(**source.facts)
    parts = stage.part_count(graph.nodes)
    context.draft.refer(source)
    depends_on = [source.pieces["edges"]["key"], parts, stage.seed]
    build = partial(_build, Adjacency.stored(source).unweighted(), graph.symmetric, parts, stage.seed, context)
    return Outcome(graph.with_(parts=parts), context.draft.piece("order", depends_on, build))


def _build(edges: Adjacency, symmetric: bool, parts: int, seed: int, context: Context) -> Facts:
    tasks, nodes = context.tasks, edges.nodes
    graph = edges
    if not symmetric:
        rules = Rules(nodes, weighted=False, mirror=True)
        graph = Adjacency.spilled(
            tasks, sort_entries(tasks, "reverse edges", edges.shares(tasks), rules, expected=edges.edges), nodes
        )
    levels = _coarsen(tasks, graph, max(2, min(FIRST_CAP, nodes // parts // 2)), seed)
    arrays = context.draft.cold("order"), context.draft.cold("bounds")
    cut = partial(_cut, graph, levels, parts, stream(seed, len(levels)), *arrays, tasks.scratch)
    part_of, largest = tasks.run_one("cutting", cut, fixed=(nodes + parts) * BYTES_PER_NODE, useful=_useful(graph))
    return {"parts": parts, **measure(tasks, edges, part_of), "balance": largest * parts / nodes}


def _useful(graph: Adjacency) -> int:
    return min(SWEEP_ROOM, graph.edges * BYTES_PER_ENTRY)


def _coarsen(tasks: Tasks, graph: Adjacency, cap: int, seed: int) -> list[Level]:
    nodes = graph.nodes
    levels: list[Level] = []
    entries = None
    while graph.edges:
        sizes = levels[-1].sizes if levels else None
        cluster = partial(_cluster, graph, sizes, min(cap, nodes), stream(seed, len(levels)), tasks.scratch)
        level = tasks.run_one("clustering", cluster, fixed=graph.nodes * BYTES_PER_NODE, useful=_useful(graph))
        levels.append(level)
        cap *= CAP_GROWTH
        if cap >= 2 * nodes:
            break
        sources = [partial(_between_clusters, share, level.clusters) for share in graph.shares(tasks)]
        rules = Rules(len(level.sizes), weighted=True, merge=True)
        finer, entries = (
            entries,
            sort_entries(tasks, "coarse edges", sources, rules, expected=graph.edges, fixed=level.clusters.nbytes),
        )
        if finer:
            finer.delete()
        graph = Adjacency.spilled(tasks, entries, len(level.sizes))
    return levels


def _cluster(graph: Adjacency, node_sizes: DiskArray | None, cap: int, key: int, folder: Path, room: int) -> Level:
    sizes = np.ones(graph.nodes, np.int32) if node_sizes is None else node_sizes.read()
    labels = np.arange(graph.nodes, dtype=np.int32)
    propagate(graph, labels, sizes, graph.nodes, cap, CLUSTER_SWEEPS, key, room)
    loads = np.zeros(graph.nodes, np.int32)
    np.add.at(loads, labels, sizes)
    numbers = np.cumsum(loads > 0, dtype=np.int32) - 1
    return Level(spill(folder, numbers[labels], room // 2), spill(folder, loads[loads > 0], room // 2))


def _between_clusters(source: EntrySource, level: DiskArray, room: int) -> Iterator[Entries]:
    clusters = level.read()
    for rows, columns, weights in source(room):
        rows, columns = clusters[rows], clusters[columns]
        crossing = np.flatnonzero(rows != columns)
        yield (
            rows[crossing],
            columns[crossing],
            weights[crossing] if len(weights) else np.ones(len(crossing), np.float32),
        )


def _sorted_by(keys: np.ndarray) -> np.ndarray:
    return np.argsort(keys, kind="stable").astype(np.int32)


def _cut(
    graph: Adjacency,
    levels: list[Level],
    parts: int,
    key: int,
    order_array: ColdArray,
    bounds_array: ColdArray,
    folder: Path,
    room: int,
) -> tuple[DiskArray, int]:
    """Write `order` and `bounds`. Return each node's part, and the size of the largest."""
    nodes = graph.nodes
    order = np.arange(len(levels[-1].sizes) if levels else nodes, dtype=np.int32)
    for level in reversed(levels):
        order = _sorted_by(inverse(order)[level.clusters.read()])
    part_of = np.repeat(np.arange(parts, dtype=np.int32), np.diff(np.arange(parts + 1) * nodes // parts))[
        inverse(order)
    ]
    if parts > 1:
        cap = max(ceil_div(nodes, parts), int(IMBALANCE * nodes / parts))
        propagate(graph, part_of, np.ones(nodes, np.int32), parts, cap, REFINE_SWEEPS, key, room)
    order_array.save(order[_sorted_by(part_of[order])])
    sizes = np.bincount(part_of, minlength=parts)
    bounds_array.save(np.concatenate([[0], np.cumsum(sizes)]))
    return spill(folder, part_of, room // 2), int(sizes.max())
