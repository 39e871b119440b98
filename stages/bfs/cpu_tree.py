"""The state of one search on the CPU."""

from collections.abc import Callable

import numpy as np

from outcrop.pipeline.base.sizes import ranges
from outcrop.stages.bfs import search_kernels
from outcrop.stages.bfs.page_cache import PageCache
from outcrop.stages.bfs.search_kernels import NONE, Progress, Side, State
from outcrop.stages.bfs.search_memory import BATCH_BYTES
from outcrop.stages.graph.tiles import Index, Strip

BATCH_ROWS = BATCH_BYTES // 3 // 12


class CpuTree:
    """`order` has the ingest row at each position. `GpuTree` has the same methods, but for `crawl`."""

    def __init__(
        self, order: np.ndarray, block_rows: int, outward: Index, inward: Index, memory: np.ndarray | None = None
    ) -> None:
        self._order, self._state, self._rows = order, State.clear(len(order), memory), block_rows
        self._sides = Side.of(outward), Side.of(inward)
        self._filled = self._high = 0
        self._spans: dict[int, tuple[int, int]] = {}  # of the queue, by block

    def search(self, outward: Strip, inward: Strip, root: int) -> int:
        sides = self._sides[0].holding(outward), self._sides[1].holding(inward)
        return int(search_kernels.search(*sides, self._state, root))

    def start(self, root: int) -> None:
        self._state.parents[root] = self._state.queue[0] = root
        self._high, self._filled = 0, 1

    def crawl(self, cache: PageCache, level: int) -> int:
        """The nodes just found are on `level`. Go on from them while levels are small, and return the one to settle."""
        (_, parents, _, queue), progress = self._state, Progress(level - 1, self._high, 0, self._filled)
        cache.begin()
        while True:
            progress, wanted, _ = search_kernels.crawl(cache.side, cache.pages, self._state, cache.room, progress)
            if not (progress.todo and cache.load(wanted, queue[: progress.high], progress.level)):
                break
        for low, high in ranges(progress.high, progress.filled, BATCH_ROWS):  # the level starts again, and may pull
            parents[queue[low:high]] = NONE
        self._high, self._filled = 0, progress.high
        return progress.level

    def found(self) -> np.ndarray:
        """Count each block's nodes that have a parent."""
        parents = self._state.parents
        return np.array([np.count_nonzero(parents[a:b] != NONE) for a, b in ranges(0, len(parents), self._rows)])

    def cross(self, strip: Strip, block: int, pulls: bool) -> None:
        """Push from the block's part of the frontier, or pull for its nodes that are not yet found."""
        low, kernel = block * self._rows, search_kernels.pull if pulls else search_kernels.push
        span = (low, min(low + self._rows, len(self._state.parents))) if pulls else self._spans[block]
        self._filled = kernel(self._sides[pulls].holding(strip), strip.band, self._state, *span, self._filled)

    def settle(self, level: int) -> dict[int, int]:
        """Make the nodes just found the frontier, and count them by block."""
        low, self._high, queue, self._spans = self._high, self._filled, self._state.queue, {}
        queue[low : self._high].sort()
        search_kernels.settle(self._state, low, self._high, level)
        while low < self._high:
            block = int(queue[low]) // self._rows
            last = np.int32(min((block + 1) * self._rows, len(queue)))
            self._spans[block] = low, (low := low + int(queue[low : self._high].searchsorted(last)))
        return {block: high - low for block, (low, high) in self._spans.items()}

    def send(self, write: Callable[[np.ndarray], object]) -> int:
        """Give `write` the rows of (node, level, parent) by position, in one reused buffer. Count them, and reset."""
        word, total, out = 0, 0, np.empty((BATCH_ROWS, 3), np.int32)
        while word < len(self._state.visited):
            word, count = search_kernels.take_reached(self._state, self._order, word, out)
            write(out[:count])
            total += count
        return total

    def flush(self) -> None:
        """`send` leaves nothing to wait for."""
