"""Sample the subgraphs of a range of instances, in one process, and spill them in order."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import ceil_div, ranges
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage.protocol import Facts
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.io.ids.start_nodes import Starts
from outcrop.stages.sample import Sample
from outcrop.stages.sample.growing import Drawn, Grower, TooManyError, by_instance
from outcrop.stages.sample.needs import Needs, OnGpu, Shares, draws_within
from outcrop.stages.sample.pages import open_pages

FIRST_BATCH, WRITES_BEHIND = 64, 3


@dataclass(frozen=True)
class Subgraphs:
    """A task's description."""

    stage: Sample
    graph: Adjacency  # with weights only if they are needed
    starts: Starts
    needs: Needs
    shares: Shares
    folder: Path
    on_gpu: OnGpu | None

    def run(self, low: int, high: int, room: int) -> tuple[Facts, list[tuple[DiskArray, DiskArray]]]:
        """Return metrics, and the runs and sources of each thread's share."""
        stage, graph, kind = self.stage, self.graph, Grower
        paged = graph.columns[0], next(iter(graph.weights), None), None
        with open_pages(stage, graph.offsets, paged, self.shares, self.on_gpu, self.folder) as pages:
            threads, draws = draws_within(stage, graph.edges, self.needs, self.shares)
            if self.on_gpu:
                from outcrop.stages.sample.cuda.growing import GpuGrower

                most_threads, most_draws = draws_within(stage, graph.edges, self.on_gpu.needs, pages.shares)
                threads, draws, kind = min(threads, most_threads), min(draws, most_draws), GpuGrower
            grower = kind(pages, stage, stage.weighted and bool(graph.weights), draws)
            spans = ranges(low, high, ceil_div(high - low, threads))
            with Threads(threads, "compute", pages.start_lane) as pool:
                spills = list(pool.map(lambda span: self._spill(grower, span[0], span[1], room // threads), spans))
            return pages.metrics(sum(len(sources) for _, sources in spills)), spills

    def _spill(self, grower: Grower, low: int, high: int, room: int) -> tuple[DiskArray, DiskArray]:
        spools = Spool(self.folder, np.int32, room // 4, (4,)), Spool(self.folder, np.int32, room // 2)

        def write(drawn: Drawn) -> None:
            for spool, values in zip(spools, drawn, strict=True):
                spool.append(values)

        with Threads(1, "io") as writer:
            deque(writer.in_order(write, self._in_batches(grower, low, high), WRITES_BEHIND), 0)
        return spools[0].close(), spools[1].close()

    def _in_batches(self, grower: Grower, low: int, high: int) -> Iterator[Drawn]:
        """Size each batch by the last. One that is too large is tried again smaller, and a single instance streams."""
        key, size = stream(self.stage.seed), FIRST_BATCH
        while low < high:
            if grower.is_plain:
                count, drawn = grower.grow_plainly(
                    key, low, self.starts.rows(low, min(high, low + min(4 * size, grower.room)))
                )
                yield drawn
                low, size = low + count, max(1, count)
                if count:
                    continue
            size = min(size, high - low)
            seeds = np.arange(size, dtype=np.int32), self.starts.rows(low, low + size)
            if size == 1:
                count = 1
                for drawn in grower.grow(key, low, *seeds):
                    count += len(drawn.sources)
                    yield drawn
            else:
                try:
                    drawn = by_instance(list(grower.grow(key, low, *seeds, grower.room - size)))
                except TooManyError:
                    size = ceil_div(size, 4)
                    continue
                count = size + len(drawn.sources)
                yield drawn
            low, size = low + size, max(1, min(16 * size, size * grower.room * 3 // (4 * count)))
