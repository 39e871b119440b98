"""Run `bfs`: find the roots, share them out among processes and threads, and store their trees."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from outcrop.pipeline.context import Context
from outcrop.pipeline.errors import InputError
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.pipeline.memory.disk import DiskArray, Spool, spill
from outcrop.pipeline.memory.scratch import ScratchFile
from outcrop.pipeline.memory.transfers import Transfers
from outcrop.pipeline.resources import Resources
from outcrop.pipeline.sizes import MIB, PAGE, ceil_div, ranges, round_up
from outcrop.pipeline.stage import Facts, Outcome
from outcrop.pipeline.store.result import Result
from outcrop.stages.bfs import Bfs
from outcrop.stages.bfs.needs import BUFFERS, LEAST_BUFFER, MOST_BUFFER, Needs, Shares
from outcrop.stages.bfs.trees import CpuTree, Reader, Tree, search_by_blocks
from outcrop.stages.graph.adjacency import Adjacency, copy_joined
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.libraries import CUDA_LIBRARIES
from outcrop.stages.graph.permuting import inverse
from outcrop.stages.graph.randomness import stream
from outcrop.stages.graph.shuffling import shuffle
from outcrop.stages.graph.tiles import Tiles
from outcrop.stages.sample.starts import find_starts

if TYPE_CHECKING:
    from outcrop.stages.graph.cuda.launching import Launcher
    from outcrop.stages.graph.hardware import Hardware

MOST_VISITS = 1 << 32  # roots times nodes, for one task, so that a crash loses minutes

Lane = tuple[Tree, Callable[[int], int]]  # and the function that searches from a position, and returns the last level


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
    done = tasks.run("searching", calls, fixed=shares.size, useful=4 * MIB * shares.lanes, alone=True)

    trees, reached = zip(*(pair for _, spills in done for pair in spills), strict=True)
    shapes = {"roots": (trees, (len(roots), 2)), "reached": (reached, (sum(map(len, reached)), 3))}
    pairs = [(parts, context.draft.raw(name, shape, np.int32)) for name, (parts, shape) in shapes.items()]
    copy_joined(tasks, "writing", pairs)
    context.draft.refer(source, "ids")
    found = {key: [metrics[key] for metrics, _ in done] for key in done[0][0]}
    return Outcome(
        {},
        {
            "roots": len(roots),
            "reached": sum(map(len, reached)),
            "depth": max(found["depth"]),
            "seconds_per_root": sum(found["seconds"]) / min(len(done), tasks.processes) / len(roots),
            "bytes_read": sum(found["bytes_read"]),
            "peak_device_bytes": max(found["peak_device_bytes"]),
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
    """A task's description."""

    graph: Path
    roots: DiskArray
    needs: Needs
    shares: Shares
    resources: Resources
    folder: Path

    def run(self, low: int, high: int, room: int) -> tuple[Facts, list[tuple[DiskArray, DiskArray]]]:
        """Return metrics, and for each thread's roots: (root, nodes reached), and those nodes."""
        graph, depths, peak = Result(self.graph), {0}, lambda: 0
        with ExitStack() as stack:
            if self.resources.names_gpu:
                from outcrop.stages.bfs.gpu_tree import KERNELS
                from outcrop.stages.graph.cuda.launching import task_gpu

                gpu, hardware = stack.enter_context(task_gpu(self.resources, self.folder, KERNELS))
                began, transfers, peak = time.perf_counter(), gpu.transfers, gpu.peak_bytes
                order, positions = self._order(graph, low, high)
                lanes = [self._gpu_lane(graph, gpu, hardware)]
            else:
                began, transfers = time.perf_counter(), Transfers(stack.enter_context(ScratchFile(self.folder)))
                order, positions = self._order(graph, low, high)
                lanes = self._cpu_lanes(graph, stack.enter_context(closing(transfers)))

            def work(lane: Lane, span: tuple[int, int]) -> tuple[DiskArray, DiskArray]:
                (tree, search), rows = lane, Spool(self.folder, np.int32, room * 3 // 4 // len(lanes), (3,))
                trees = Spool(self.folder, np.int32, 2 * PAGE, (2,))
                for roots in positions.batches(PAGE // 4, *span):
                    for root in roots.tolist():
                        depths.add(search(root))
                        count = 0
                        for batch in tree.reached(order):
                            rows.append(batch)
                            count += len(batch)
                        trees.append(np.array([[order[root], count]]))
                return trees.close(), rows.close()

            spans = list(ranges(0, high - low, ceil_div(high - low, len(lanes))))
            pool = stack.enter_context(ThreadPoolExecutor(len(lanes), "outcrop-lane"))
            others = [pool.submit(work, *each) for each in zip(lanes[1:], spans[1:], strict=False)]
            spills = [work(lanes[0], spans[0]), *(each.result() for each in others)]
            metrics = {"seconds": time.perf_counter() - began, "depth": max(depths), "peak_device_bytes": peak()}
            return metrics | {"bytes_read": transfers.moved["read"]}, spills

    def _order(self, graph: Result, low: int, high: int) -> tuple[np.ndarray, DiskArray]:
        """Return the ingest row at each position, and the positions of some roots."""
        positions, spool = inverse(order := graph.cold("order").load()), Spool(self.folder, np.int32, 4 * PAGE)
        for rows in self.roots.batches(PAGE, low, high):
            spool.append(positions[rows])
        return order, spool.close()

    def _sides(self, graph: Result, rows: int) -> tuple[Tiles, Tiles]:
        """Return the tiles of out-edges, and those of in-edges."""
        inward = Tiles(graph, "in", False, rows)
        return inward if self.needs.graph.symmetric else Tiles(graph, "out", False, rows), inward

    def _cpu_lanes(self, graph: Result, transfers: Transfers) -> list[Lane]:
        shares, rows = self.shares, self.needs.block_rows(self.shares.buffer or LEAST_BUFFER)
        outward, inward = self._sides(graph, rows)
        trees = [CpuTree(inward.nodes, rows, outward.index, inward.index) for _ in range(shares.lanes)]
        if shares.kept:
            for tiles in {outward, inward}:
                tiles.keep(aligned_bytes, transfers)
            return [(tree, partial(tree.search, outward.whole(), inward.whole())) for tree in trees]
        readers = (Reader([aligned_bytes(shares.buffer) for _ in range(BUFFERS)], transfers) for _ in trees)
        return [(tree, partial(search_by_blocks, tree, next(readers), outward, inward, rows)) for tree in trees]

    def _gpu_lane(self, graph: Result, gpu: Launcher, hardware: Hardware) -> Lane:
        from outcrop.stages.bfs.gpu_tree import GpuTree

        hardware.least_buffers(self.needs.on_gpu + BUFFERS * LEAST_BUFFER, 0)
        room = hardware.memory - self.needs.on_gpu - BUFFERS * LEAST_BUFFER
        kept, spare = room >= self.needs.tiles, max(0, min(32 * MOST_BUFFER, room // BUFFERS)) // PAGE * PAGE
        buffer = LEAST_BUFFER + spare * (not kept)
        rows = round_up(ceil_div(self.needs.graph.nodes, 8), 64) if kept else self.needs.block_rows(buffer)
        outward, inward = self._sides(graph, rows)
        for tiles in {outward, inward}:
            tiles.index = tiles.index.moved(gpu.put)
            if kept:
                tiles.keep(gpu.allocate, gpu.transfers)
        tree = GpuTree(gpu, inward.nodes, rows)
        reader = Reader([gpu.allocate(buffer) for _ in range(BUFFERS)], gpu.transfers)
        return tree, partial(search_by_blocks, tree, reader, outward, inward, rows)
