"""Run `bfs`: find the roots, share them out among processes and threads, and store their trees."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import MIB, PAGE, ceil_div, ranges, round_up
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.pipeline.memory.disk import DiskArray, Spool, spill
from outcrop.pipeline.memory.transfers import ScratchFile, Transfers
from outcrop.pipeline.stage import Context, InputError, Outcome, Resources, Result
from outcrop.stages.bfs import Bfs
from outcrop.stages.bfs.cpu_tree import CpuTree
from outcrop.stages.bfs.search_memory import LEAST_BUFFER, Needs, Shares
from outcrop.stages.bfs.searcher import Searcher, StripCache
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.edge_writer import copy_joined
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.jit.libraries import CUDA_LIBRARIES
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.graph.jit.shuffle import shuffle
from outcrop.stages.graph.parallel_spool import USEFUL_ROOM
from outcrop.stages.graph.permutation import inverse
from outcrop.stages.graph.tiles import Tiles
from outcrop.stages.io.ids.start_nodes import find_starts

MOST_VISITS = 1 << 32  # roots times nodes, for one task, so that a crash loses minutes
CHUNK_ROWS = 1 << 20  # in a chunk of the stored trees. A GPU's spills have as many, so most need no copying


@dataclass(frozen=True)
class Found:
    """What a task found, as spills to lay end to end."""

    trees: Sequence[DiskArray]  # (root, nodes reached)
    reached: Sequence[DiskArray]  # those nodes
    seconds: float
    depth: int
    bytes_read: int
    peak_device_bytes: int = 0


def bfs(stage: Bfs, context: Context) -> Outcome:
    source, tasks, resources = context.inputs["input"], context.tasks, context.resources
    needs, roots = Needs(graph := GraphFacts(**source.facts)), _find_roots(stage, context)
    if resources.names_gpu:
        tasks.budget.expect(*CUDA_LIBRARIES)
    tasks.budget.require(needs.least + LEAST_ROOM)
    count = round_up(len(roots) * graph.nodes // MOST_VISITS + 1, tasks.processes)
    each = ceil_div(len(roots), count)
    shares = needs.share(tasks.budget.free - LEAST_ROOM, min(each, tasks.threads_each), resources.names_gpu)
    work = Searches(source.path, roots, needs, shares, resources, tasks.scratch)
    calls = [partial(work.run, *span) for span in ranges(0, len(roots), each)]
    useful = 2 * USEFUL_ROOM if resources.names_gpu else 4 * MIB * shares.threads
    done = tasks.run("searching", calls, fixed=shares.size, useful=useful, alone=True)

    trees, reached = [part for each in done for part in each.trees], [part for each in done for part in each.reached]
    total, draft = sum(map(len, reached)), context.draft
    pairs = [
        (trees, draft.raw("roots", (len(roots), 2), np.int32)),
        (reached, draft.raw("reached", (total, 3), np.int32, most_rows=CHUNK_ROWS)),
    ]
    copy_joined(tasks, "writing", pairs)
    draft.refer(source, "ids")
    return Outcome(
        {},
        {
            "roots": len(roots),
            "reached": total,
            "depth": max(each.depth for each in done),
            "seconds_per_root": sum(each.seconds for each in done) / min(len(done), tasks.processes) / len(roots),
            "bytes_read": sum(each.bytes_read for each in done),
            "peak_device_bytes": max(each.peak_device_bytes for each in done),
        },
    )


def _find_roots(stage: Bfs, context: Context) -> DiskArray:
    """Return their ingest rows."""
    source, tasks, given = context.inputs["input"], context.tasks, stage.roots
    starts = find_starts(tasks, source.cold("ids"), None if isinstance(given, int) else given, 1, "roots")
    if starts.listed is not None:
        return starts.listed
    assert isinstance(given, int)
    if given > starts.count:
        raise InputError(f"`roots` asks for {given:,}, of {starts.count:,} nodes. For one node's id, write [{given}].")
    draw = partial(_draw_roots, Adjacency.stored(source).unweighted(), given, stage.seed, tasks.scratch)
    return tasks.run_one("drawing roots", draw, fixed=14 * starts.count, useful=8 * MIB)


def _draw_roots(edges: Adjacency, count: int, seed: int, folder: Path, room: int) -> DiskArray:
    """As in Graph500, take nodes that have an edge to another, as far as there are such."""
    sends, shuffled = np.zeros(edges.nodes, bool), np.arange(edges.nodes, dtype=np.int32)
    for rows, columns, _ in edges.entries(room):
        sends[columns[rows != columns]] = True
    shuffle(shuffled, stream(seed))
    sends = sends[shuffled]
    return spill(folder, np.concatenate([shuffled[sends][:count], shuffled[~sends][:count]])[:count], room // 2)


@dataclass(frozen=True)
class Searches:
    """The task that searches from a range of the roots, in one process."""

    graph: Path
    roots: DiskArray
    needs: Needs
    shares: Shares
    resources: Resources
    folder: Path

    def run(self, low: int, high: int, room: int) -> Found:
        if self.resources.names_gpu:
            from outcrop.stages.bfs.gpu_searches import search_on_gpu

            return search_on_gpu(self, low, high, room)
        graph, shares, began = Result(self.graph), self.shares, time.perf_counter()
        (order, positions), rows = self.order(graph, low, high), self.needs.block_rows(shares.buffer or LEAST_BUFFER)
        outward, inward = self.sides(graph, rows)

        def work(span: tuple[int, int]) -> tuple[DiskArray, int, DiskArray]:
            cache = None if shares.kept else StripCache(shares.buffer, aligned_bytes, transfers)
            searcher = Searcher(CpuTree(order, rows, outward.index, inward.index), outward, inward, rows, cache)
            spool = Spool(self.folder, np.int32, room * 3 // 4 // shares.threads, (3,))
            found = searcher.search_all(positions.batches(PAGE // 4, *span), order, spool.append, self.folder)
            return *found, spool.close()

        with (
            ScratchFile(self.folder) as scratch,
            closing(Transfers(scratch)) as transfers,
            Threads(shares.threads, "compute") as pool,
        ):
            for tiles in {outward, inward} if shares.kept else ():
                tiles.keep(aligned_bytes, transfers)
            first, *rest = ranges(0, high - low, ceil_div(high - low, shares.threads))
            others = pool.map(work, rest)
            trees, depths, reached = zip(work(first), *others, strict=True)
        return Found(trees, reached, time.perf_counter() - began, max(depths), transfers.moved["read"])

    def order(self, graph: Result, low: int, high: int) -> tuple[np.ndarray, DiskArray]:
        """Return the ingest row at each position, and the positions of some roots."""
        positions, spool = inverse(order := graph.cold("order").load()), Spool(self.folder, np.int32, 4 * PAGE)
        for rows in self.roots.batches(PAGE, low, high):
            spool.append(positions[rows])
        return order, spool.close()

    def sides(self, graph: Result, rows: int) -> tuple[Tiles, Tiles]:
        """Return the tiles of out-edges, and those of in-edges."""
        inward = Tiles(graph, "in", False, rows)
        return inward if self.needs.graph.symmetric else Tiles(graph, "out", False, rows), inward
