"""A task's searches on a GPU. One thread queues them, and others write each tree while the next is found."""

import time
from contextlib import ExitStack

import numpy as np

from outcrop.pipeline.base.sizes import PAGE, round_up
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.windows import Window
from outcrop.pipeline.stage import Result
from outcrop.stages.bfs.gpu_tree import KERNELS, GpuTree, placed
from outcrop.stages.bfs.run_bfs import CHUNK_ROWS, Found, Searches
from outcrop.stages.bfs.search_memory import BUFFERS
from outcrop.stages.bfs.searcher import Searcher, StripCache
from outcrop.stages.graph.parallel_spool import ParallelSpool
from outcrop.stages.kernels.cuda.launcher import task_gpu


def search_on_gpu(work: Searches, low: int, high: int, room: int) -> Found:
    graph, needs = Result(work.graph), work.needs
    with ExitStack() as stack:
        pool = stack.enter_context(Pool(Budget(work.resources, 0)))  # the stage has counted what this takes
        gpu, hardware = stack.enter_context(task_gpu(work.resources, work.folder, KERNELS))
        hardware.least_buffers(needs.least_on_gpu, 0)
        began, (buffer, batch) = time.perf_counter(), needs.share_gpu(hardware.memory, work.shares.batch)
        order, positions = work.order(graph, low, high)
        rows = needs.block_rows(buffer) if buffer else round_up(len(order), 64)
        outward, inward = work.sides(graph, rows)
        for tiles in {outward, inward}:
            tiles.index = placed(gpu, tiles.index)
        tree = GpuTree(gpu, order, rows, buffer // 2 or len(inward.arrays[1]), batch)
        pinned = [array for tiles in {outward, inward} for array in tiles.arrays if buffer and work.shares.kept]
        if buffer:
            gpu.link.use_host(pool, list(map(Window, pinned)), 0)
        for tiles in () if buffer else {outward, inward}:
            tiles.keep(gpu.allocate, gpu.link)
        cache = StripCache(map(gpu.allocate, [buffer] * BUFFERS), gpu.link) if buffer else None
        searcher = Searcher(tree, outward, inward, rows, cache)
        reached = stack.enter_context(ParallelSpool(work.folder, np.int32, room * 3 // 4, CHUNK_ROWS, (3,)))
        trees, depth = searcher.search_all(positions.batches(PAGE // 4), order, reached.append, work.folder)
        spills = [trees], reached.finish()
        read = gpu.link.moved["read"] + sum(array.nbytes for array in pinned)
        return Found(*spills, time.perf_counter() - began, depth, read, gpu.peak_bytes())
