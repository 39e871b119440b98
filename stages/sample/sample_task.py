"""The task that samples a range of instances, in one process, on the CPU or a GPU."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import ceil_div, ranges
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import Facts, Resources
from outcrop.pipeline.store.arrays import ColdArray, RawArray
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.permutation import inverse
from outcrop.stages.io.ids.start_nodes import Starts
from outcrop.stages.runtime.sampler.page_cache import PageCache
from outcrop.stages.runtime.sampler.sampler_memory import Needs, Shares, draws_within
from outcrop.stages.runtime.sampler.settings import Settings
from outcrop.stages.runtime.sampler.stacked_edges import walk_numbering, with_links
from outcrop.stages.runtime.sampler.subgraph_sampler import Drawn, SubgraphSampler
from outcrop.stages.runtime.sampler.walker import Numbering, Walker

WRITES_BEHIND = 3
RUNS_AT_ONCE = 4096


@dataclass(frozen=True)
class SampleTask:
    settings: Settings
    graph: (
        Adjacency  # out-edges by position for walks, and in-edges by ingest row for subgraphs; or the settings' stack
    )
    starts: Starts
    needs: Needs  # of the host
    on_gpu: Needs | None  # the task divides a GPU's memory itself, since only it can see how much is free
    shares: Shares
    resources: Resources
    folder: Path

    def _open_pages(self, sums: DiskArray | None) -> AbstractContextManager[PageCache]:
        graph = self.graph if self.settings.reads_weights() else self.graph.unweighted()
        if not self.on_gpu:
            return PageCache(graph, sums, self.shares)
        from outcrop.stages.runtime.sampler.cuda.gpu_page_cache import open_on_gpu

        return open_on_gpu(self.settings, graph, sums, self.on_gpu, self.resources, self.folder)

    def _numbering(self, order: ColdArray | None) -> Numbering:
        if self.settings.stack:
            return walk_numbering(self.settings.stack)
        assert order
        return (rows := order.load()), inverse(rows)

    def walk(
        self, sums: Sequence[DiskArray], order: ColdArray | None, out: RawArray, low: int, high: int, room: int
    ) -> Facts:
        """Store the walks in `out`, and return metrics. `sums` are as `store_rows` gives them."""
        kind, totals = Walker, sums[1].read() if sums else np.empty(0)
        with self._open_pages(sums[0] if sums else None) as pages:
            if self.on_gpu:
                from outcrop.stages.runtime.sampler.cuda.gpu_walker import GpuWalker

                kind = GpuWalker
            walker = kind(pages, self.settings, totals, self._numbering(order), self.starts)
            with closing(walker.walks(low, high, self.shares.work, self.folder)) as walks:
                out.write(low, high, walks)
            return pages.metrics(sum(walker.steps))

    def subgraphs(self, low: int, high: int, room: int) -> tuple[Facts, list[tuple[DiskArray, DiskArray]]]:
        """Return metrics, and each thread's spills of runs and of sources."""
        settings, edges, kind = self.settings, self.graph.edges, SubgraphSampler
        with self._open_pages(None) as pages:
            threads, draws = draws_within(settings, edges, self.needs, self.shares)
            if self.on_gpu:
                from outcrop.stages.runtime.sampler.cuda.gpu_subgraph_sampler import GpuSubgraphSampler

                most_threads, most_draws = draws_within(settings, edges, self.on_gpu, pages.shares)
                threads, draws, kind = min(threads, most_threads), min(draws, most_draws), GpuSubgraphSampler
            sampler, spans = kind(pages, settings, draws), ranges(low, high, ceil_div(high - low, threads))
            batches = [sampler.in_batches(self.starts.rows, *span) for span in spans]
            with Threads(threads, "compute", pages.start_thread) as pool:
                spills = list(pool.map(lambda each: self._spill(each, room // threads), batches))
            return pages.metrics(sum(len(sources) for _, sources in spills)), spills

    def _spill(self, batches: Iterator[Drawn], room: int) -> tuple[DiskArray, DiskArray]:
        stack = self.settings.stack
        spools = Spool(self.folder, np.int32, room // 4, (5 if stack else 4,)), Spool(self.folder, np.int32, room // 2)

        def write(drawn: Drawn) -> None:
            for low, high in ranges(0, len(drawn.runs), RUNS_AT_ONCE if stack else len(drawn.runs) + 1):
                spools[0].append(with_links(stack, drawn.runs[low:high]) if stack else drawn.runs)
            spools[1].append(drawn.sources)

        with Threads(1, "io") as writer:
            deque(writer.in_order(write, batches, WRITES_BEHIND), 0)
        return spools[0].close(), spools[1].close()
