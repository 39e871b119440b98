"""Sample the subgraphs of a range of instances, in one process, and spill them in order."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.memory.prefetch import in_order
from outcrop.pipeline.sizes import ceil_div, ranges
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.randomness import stream
from outcrop.stages.sample import Sample
from outcrop.stages.sample.functions import Keys, compiled
from outcrop.stages.sample.growing import Drawn, Grower, TooManyError, by_instance
from outcrop.stages.sample.needs import Shares
from outcrop.stages.sample.pages import Pages
from outcrop.stages.sample.starts import Starts

FIRST_BATCH, WRITES_BEHIND = 64, 3


@dataclass(frozen=True)
class Subgraphs:
    """A task's description. A thread has room for `draws` edges."""

    stage: Sample
    graph: Adjacency  # with weights only if they are needed
    starts: Starts
    shares: Shares
    draws: int
    folder: Path

    def run(self, low: int, high: int, room: int) -> tuple[dict[str, float], list[tuple[DiskArray, DiskArray]]]:
        """Return metrics, and the runs and sources of each thread's share."""
        began, stage, graph, threads = time.perf_counter(), self.stage, self.graph, self.shares.threads
        algorithm, keys = stage.find_algorithm(), Keys(float(stage.p), float(stage.q), stage.chance)
        functions, _alive = compiled(algorithm, stage.algorithm)
        paged, weighted = (
            (graph.columns[0], next(iter(graph.weights), None), None),
            stage.weighted and bool(graph.weights),
        )
        with (
            Pages(graph.offsets, paged, self.shares.cache, self.shares.resident) as pages,
            ThreadPoolExecutor(threads, "outcrop-lane") as pool,
        ):
            grower = Grower(
                pages, algorithm, stage.algorithm, functions, keys, stage.fanouts, stage.replace, weighted, self.draws
            )
            spans = ranges(low, high, ceil_div(high - low, threads))
            spills = list(pool.map(lambda span: self._spill(grower, span[0], span[1], room // threads), spans))
        steps = sum(len(sources) for _, sources in spills)
        return {"steps": steps, "bytes_read": pages.bytes_read, "seconds": time.perf_counter() - began}, spills

    def _spill(self, grower: Grower, low: int, high: int, room: int) -> tuple[DiskArray, DiskArray]:
        spools = Spool(self.folder, np.int32, room // 4, (4,)), Spool(self.folder, np.int32, room // 2)

        def write(drawn: Drawn) -> None:
            for spool, values in zip(spools, drawn, strict=True):
                spool.append(values)

        with ThreadPoolExecutor(1, "outcrop-io") as writer:
            deque(in_order(writer, write, self._in_batches(grower, low, high), WRITES_BEHIND), 0)
        return spools[0].close(), spools[1].close()

    def _in_batches(self, grower: Grower, low: int, high: int) -> Iterator[Drawn]:
        """Size each batch by the last. One that is too large is tried again smaller, and a single instance streams."""
        key, size = stream(self.stage.seed), FIRST_BATCH
        while low < high:
            if grower.is_plain:
                count, drawn = grower.grow_plainly(
                    key, low, self.starts.rows(low, min(high, low + min(4 * size, self.draws)))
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
                    drawn = by_instance(list(grower.grow(key, low, *seeds, self.draws - size)))
                except TooManyError:
                    size = ceil_div(size, 4)
                    continue
                count = size + len(drawn.sources)
                yield drawn
            low, size = low + size, max(1, min(16 * size, size * self.draws * 3 // (4 * count)))
