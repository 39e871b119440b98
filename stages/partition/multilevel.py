"""Run `partition`: coarsen the graph, cut the coarsest level in memory, and refine the parts on the way back.

Every level's edges stay on disk. Edge weights, directions and types are ignored, and all node types are cut together.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.pipeline.memory.disk import DiskArray, spill
from outcrop.pipeline.stage import Context, Facts, Outcome
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.adjacency import BYTES_PER_ENTRY, Adjacency, longest_row
from outcrop.stages.graph.edge_sets import goes_both_ways
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.graph.permutation import ascending, inverse
from outcrop.stages.graph.sort.external_sort import Rules, sort_entries
from outcrop.stages.partition import Partition
from outcrop.stages.partition.bisection import bisect_recursively
from outcrop.stages.partition.hierarchy import coarsen
from outcrop.stages.partition.level import ROUND_ROOM, SPARE, VOLUME, Blocks, Level
from outcrop.stages.partition.limits import Limits
from outcrop.stages.partition.quality import measure
from outcrop.stages.partition.refinement import refine
from outcrop.stages.partition.sketch import load_sketch

LEAST_PER_PART = 3  # nodes of the sketch; with fewer, the nodes are only ordered, and that order is sliced into parts


def partition(stage: Partition, context: Context) -> Outcome:
    source = context.inputs["input"]
    graph = GraphFacts(**source.facts)
    parts = stage.part_count(graph.nodes)
    context.draft.refer(source)
    depends_on = [source.contents("edges"), parts, stage.seed, *([each.name, each.nodes] for each in graph.node_types)]
    build = partial(_build, Adjacency.stored(source).unweighted(), graph, parts, stage.seed, context)
    return Outcome(graph.with_(parts=parts), context.draft.piece("order", depends_on, build))


def _build(edges: Adjacency, graph: GraphFacts, parts: int, seed: int, context: Context) -> Facts:
    tasks, folder = context.tasks, context.tasks.scratch
    symmetric = _both_ways(tasks, edges, goes_both_ways(graph))
    limits = Limits(edges.nodes, edges.edges, symmetric.edges, parts)
    weigh = partial(_sizes, edges.offsets, limits, folder)
    finest = Level(symmetric, tasks.run_one("counting edges", weigh, fixed=limits.round_bytes, useful=0))
    levels, maps = coarsen(tasks, finest, limits, stream(seed, 0))

    bisected = levels[-1].nodes >= LEAST_PER_PART * parts
    cut = partial(_cut, levels[-1], limits, parts if bisected else 1, stream(seed, 1), folder)
    useful = min(ROUND_ROOM, 2 * BYTES_PER_ENTRY * levels[-1].graph.edges)
    ranking, part_of = tasks.run_one("cutting", cut, fixed=limits.sketch_bytes, useful=useful)
    order = tasks.run_one("ordering", partial(_order, ranking, maps, folder), fixed=limits.round_bytes, useful=0)
    ranking.delete()
    if not bisected or parts == 1:
        _free(part_of, *levels[1:], *maps)
        part_of = tasks.run_one("slicing", partial(_slice, order, parts, folder), fixed=limits.round_bytes, useful=0)
        levels, maps = [finest], []
    if 1 < parts < edges.nodes:
        for depth, (level, clusters) in reversed(list(enumerate(zip(levels, [*maps, None], strict=True)))):
            task = partial(_refine, level, clusters, part_of, limits, not depth, stream(seed, 2, depth), folder)
            with tasks.scope(f"level {depth}"):
                coarse, part_of = part_of, level.run(tasks, "refining", task, limits.round_bytes)
            _free(coarse, clusters, level if depth else None)
    finest.sizes.delete()
    if symmetric is not edges:
        symmetric.delete()

    drafts = [context.draft.member(each.name) for each in graph.node_types] or [context.draft]
    arrays = [(each.cold("order"), each.cold("bounds")) for each in drafts]
    write = partial(_write, order, part_of, parts, graph.firsts, arrays)
    tasks.run_one("writing the order", write, fixed=limits.round_bytes, useful=0)
    order.delete()
    return {"parts": parts, **measure(tasks, edges, finest, part_of, parts)}


def _free(*spills: DiskArray | Level | None) -> None:
    for each in spills:
        if each is not None:
            each.delete()


def _both_ways(tasks: Tasks, edges: Adjacency, symmetric: bool) -> Adjacency:
    """Use the stored edges as they are, unless they go one way or repeats make a row longer than a block."""
    if symmetric and tasks.run_one("checking rows", partial(longest_row, edges.offsets), useful=0) <= edges.nodes:
        return edges
    rules = Rules(edges.nodes, weighted=False, merge=True, mirror=not symmetric)
    entries = sort_entries(tasks, "reverse edges", edges.shares(tasks), rules, expected=edges.edges)
    return Adjacency.spilled(tasks, entries, edges.nodes)


def _sizes(offsets: DiskArray, limits: Limits, folder: Path, room: int) -> DiskArray:
    """Spill the finest level's sizes. A hub counts for no more than a mean part, so that some part can hold it."""
    sizes = np.ones((2, limits.nodes), np.int32)
    sizes[VOLUME] = np.diff(offsets.read() >> limits.shift).clip(max=ceil_div(limits.volume, limits.parts))
    return spill(folder, sizes, SPARE)


def _cut(level: Level, limits: Limits, parts: int, key: int, folder: Path, room: int) -> tuple[DiskArray, DiskArray]:
    sketch = load_sketch(level, limits.sketch_entries, room)
    order, part_of = bisect_recursively(sketch, parts, limits, key)
    return spill(folder, order, SPARE), spill(folder, part_of, SPARE)


def _order(coarsest: DiskArray, maps: list[DiskArray], folder: Path, room: int) -> DiskArray:
    """List the nodes cluster by cluster at every level."""
    order = coarsest.read()
    for clusters in reversed(maps):
        order = ascending(inverse(order)[clusters.read()])
    return spill(folder, order, room // 2)


def _slice(order: DiskArray, parts: int, folder: Path, room: int) -> DiskArray:
    sizes = np.diff(np.arange(parts + 1) * len(order) // parts)
    return spill(folder, np.repeat(np.arange(parts, dtype=np.int32), sizes)[inverse(order.read())], room // 2)


def _refine(
    level: Level,
    clusters: DiskArray | None,
    coarse: DiskArray,
    limits: Limits,
    finest: bool,
    key: int,
    folder: Path,
    room: int,
) -> DiskArray:
    part_of = coarse.read() if clusters is None else coarse.read()[clusters.read()]
    refine(Blocks(level, room), part_of, level.sizes.read(), limits, finest, key)
    return spill(folder, part_of, SPARE)


def _write(
    order: DiskArray,
    stored: DiskArray,
    parts: int,
    firsts: Sequence[int],
    arrays: Sequence[tuple[ColdArray, ColdArray]],
    room: int,
) -> None:
    """Write each node type's `order` and `bounds`, in its own rows."""
    nodes, part_of = order.read(), stored.read()
    nodes = nodes[ascending(part_of[nodes])]
    for (low, high), (order_array, bounds) in zip(pairwise(firsts), arrays, strict=True):
        order_array.save(nodes[(nodes >= low) & (nodes < high)] - low)
        bounds.save(np.concatenate([[0], np.cumsum(np.bincount(part_of[low:high], minlength=parts))]))
