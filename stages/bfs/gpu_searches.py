"""A task's searches on a GPU. One thread queues them, and others write each tree while the next is found."""

import time
from contextlib import ExitStack
from functools import partial

import numpy as np

from outcrop.pipeline.base.sizes import PAGE, round_up
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.disk import Spool
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.store.result import Result
from outcrop.stages.bfs.block_search import StripCache, search_by_blocks
from outcrop.stages.bfs.gpu_tree import KERNELS, GpuTree, placed
from outcrop.stages.bfs.run_bfs import CHUNK_ROWS, Found, Searches
from outcrop.stages.bfs.search_memory import BUFFERS
from outcrop.stages.graph.parallel_spool import ParallelSpool
from outcrop.stages.kernels.cuda.launcher import task_gpu


def search_on_gpu(work: Searches, low: int, high: int, room: int) -> Found:
    graph, needs, depth = Result(work.graph), work.needs, 0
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
            gpu.link.use_host(pool, pinned, 0)
            cache = StripCache([gpu.allocate(buffer) for _ in range(BUFFERS)], gpu.link)
            search = partial(search_by_blocks, tree, cache, outward, inward, rows)
        else:
            for tiles in {outward, inward}:
                tiles.keep(gpu.allocate, gpu.link)
            search = partial(tree.search, outward.whole(), inward.whole())

        reached = stack.enter_context(ParallelSpool(work.folder, np.int32, room * 3 // 4, CHUNK_ROWS, (3,)))
        trees = Spool(work.folder, np.int32, 2 * PAGE, (2,))
        for roots in positions.batches(PAGE // 4):
            for root in roots.tolist():
                depth = max(depth, search(root))
                trees.append(np.array([[order[root], tree.send(reached.append)]]))
        tree.flush()
        spills = [trees.close()], reached.finish()
        read = gpu.link.moved["read"] + sum(array.nbytes for array in pinned)
        return Found(*spills, time.perf_counter() - began, depth, read, gpu.peak_bytes())
