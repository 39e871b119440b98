"""Run `bfs`: find the roots, share them out among processes and threads, and store their trees."""

from __future__ import annotations

import gc
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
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
from outcrop.stages.bfs.page_cache import PageCache
from outcrop.stages.bfs.search_memory import BUFFERS, Needs, Shares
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
FEW_ROOTS = 8  # for which looking through the order is quicker than inverting it
LOOKUP_EDGES = 1 << 14  # that can be streamed in the time that it takes to look one row up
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

    def then(self, rest: Found) -> Found:
        return Found(
            [*self.trees, *rest.trees],
            [*self.reached, *rest.reached],
            self.seconds + rest.seconds,
            max(self.depth, rest.depth),
            self.bytes_read + rest.bytes_read,
            self.peak_device_bytes,
        )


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
    edges, symmetric = Adjacency.stored(source).unweighted(), GraphFacts(**source.facts).symmetric
    draw = partial(_draw_roots, edges, symmetric, given, stage.seed, tasks.scratch)
    return tasks.run_one("drawing roots", draw, fixed=14 * starts.count, useful=8 * MIB)


def _has_neighbour(edges: Adjacency, node: int) -> bool:
    low, high = edges.span(node, node + 1).offsets.tolist()
    return high > low and any(edges.read_entries(at, at + 1)[0][0] != node for at in (low, high - 1))


def _draw_roots(edges: Adjacency, symmetric: bool, count: int, seed: int, folder: Path, room: int) -> DiskArray:
    """As in Graph500, take nodes that have an edge to another, as far as there are such."""
    sends, shuffled = np.zeros(edges.nodes, bool), np.arange(edges.nodes, dtype=np.int32)
    shuffle(shuffled, stream(seed))
    if symmetric and count < (lookups := edges.edges // LOOKUP_EDGES):
        found = np.fromiter(
            islice(filter(partial(_has_neighbour, edges), map(int, shuffled[:lookups])), count), np.int32
        )
        if len(found) == count:
            return spill(folder, found, room // 2)
    for rows, columns, _ in edges.entries(room):
        sends[columns[rows != columns]] = True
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
        if not self.resources.names_gpu:
            return self._on_cpu(self.shares, low, high, room)
        from outcrop.stages.bfs.gpu_searches import search_on_gpu

        found = search_on_gpu(self, low, high, room)
        if (low := low + sum(map(len, found.trees))) == high:
            return found
        gc.collect()  # the CPU's searches take the memory that the GPU's had on the host
        return found.then(self._on_cpu(self.needs.share(self.shares.size, 1, False), low, high, room))

    def _on_cpu(self, shares: Shares, low: int, high: int, room: int) -> Found:
        graph, began = Result(self.graph), time.perf_counter()
        order, positions = self.order(graph, low, high)
        rows = round_up(len(order), 64) if shares.kept else self.needs.block_rows(shares.buffer)
        outward, inward = self.sides(graph, rows)

        def work(span: tuple[int, int]) -> tuple[DiskArray, int, DiskArray, int]:
            memory = aligned_bytes((queue := round_up(order.nbytes)) + BUFFERS * shares.buffer + shares.spare)
            tree = CpuTree(order, rows, outward.index, inward.index, memory)
            if shares.kept:
                searcher = Searcher(tree, outward, inward, rows, None)
            else:
                strips = StripCache(np.split(memory[queue:][: BUFFERS * shares.buffer], BUFFERS), transfers)
                searcher = Searcher(tree, outward, inward, rows, strips, PageCache(outward, memory, transfers))
            spool = Spool(self.folder, np.int32, room * 3 // 4 // shares.threads, (3,))
            found = searcher.search_all(positions.batches(PAGE // 4, *span), order, spool.append, self.folder)
            return *found, spool.close(), searcher.pages.bytes_read if searcher.pages else 0

        with (
            ScratchFile(self.folder) as scratch,
            closing(Transfers(scratch)) as transfers,
            Threads(shares.threads, "compute") as pool,
        ):
            for tiles in {outward, inward} if shares.kept else ():
                tiles.keep(aligned_bytes, transfers)
            first, *rest = ranges(0, high - low, ceil_div(high - low, shares.threads))
            others = pool.map(work, rest)
            trees, depths, reached, read = zip(work(first), *others, strict=True)
        return Found(trees, reached, time.perf_counter() - began, max(depths), transfers.moved["read"] + sum(read))

    def order(self, graph: Result, low: int, high: int) -> tuple[np.ndarray, DiskArray]:
        """Return the ingest row at each position, and the positions of some roots."""
        order = graph.cold("order").load()
        if high - low <= FEW_ROOTS:
            found = [np.argmax(order == row) for row in self.roots.read(low, high)]
            return order, spill(self.folder, np.array(found, np.int32), PAGE)
        positions, spool = inverse(order), Spool(self.folder, np.int32, 4 * PAGE)
        for rows in self.roots.batches(PAGE, low, high):
            spool.append(positions[rows])
        return order, spool.close()

    def sides(self, graph: Result, rows: int) -> tuple[Tiles, Tiles]:
        """Return the tiles of out-edges, and those of in-edges."""
        inward = Tiles(graph, "in", False, rows)
        return inward if self.needs.graph.symmetric else Tiles(graph, "out", False, rows), inward
