"""A search's state on a GPU. The host queues the work, and waits only to learn how far the search has come."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from outcrop.pipeline.base.sizes import ceil_div, ranges
from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.pipeline.memory.transfers import Transfer, wait_all
from outcrop.stages.bfs.search_kernels import PULL
from outcrop.stages.bfs.search_memory import BUFFERS, CHUNK, ROW_BYTES, chunk_list_bytes
from outcrop.stages.bfs.searcher import TooDeep
from outcrop.stages.graph.tiles import Index, Strip
from outcrop.stages.kernels.cuda.launcher import WARP, Launcher, strip_fields
from outcrop.stages.kernels.cuda.outbox import Outbox

KERNELS = Path(__file__).parent
CHOOSE = 2  # `Way` in search.cu, after False and True for whether to pull
COUNTERS = 6  # of a `Tally`, before those of the blocks
LEAST_LEVELS, MOST_LEVELS = 8, 256  # that are queued before the host looks
DEEPEST = 512  # a level costs launches and a look at every node, however small it is, so a CPU is quicker beyond this
MOST_WARPS = 4096  # that share the chunks of hubs


def placed(gpu: Launcher, index: Index) -> Index:
    """Move an index to the GPU with its bands' directories end to end, so that one launch can cross them all."""
    joined = gpu.put(np.stack(index.directories))
    return replace(replace(index, directories=[]).moved(gpu.put), directories=[joined[n] for n in range(len(joined))])


class GpuTree:
    """`order` has the ingest row at each position. A strip has at most `edges`, and `batch` rows leave at a time."""

    def __init__(self, gpu: Launcher, order: np.ndarray, block_rows: int, edges: int, batch: int) -> None:
        self._gpu, self._nodes, self._rows, self._order = gpu, len(order), block_rows, gpu.put(order)
        words = ceil_div(self._nodes, WARP)
        *self._state, self._ends = (gpu.empty(torch.int32, count) for count in (words, len(order), len(order), words))
        self._tally = gpu.empty(torch.uint8, size := 8 * (COUNTERS + ceil_div(self._nodes, block_rows)))
        self._copy = gpu.link.pin(aligned_bytes(size))[:size]
        self._found = self._copy.numpy().view(np.int64)[COUNTERS:]
        self._chunks = gpu.empty(torch.uint8, chunk_list_bytes(edges))
        self._batch = gpu.empty(torch.uint8, ROW_BYTES * batch)
        self._outbox, self._leaving = Outbox(gpu.link, BUFFERS, len(self._batch)), list[Transfer]()
        self._level = self._turn = self._depth = 0

    def start(self, root: int) -> None:
        words = len(self._tally) // 8
        self._gpu.launch("start", max(self._nodes, words), self._nodes, root, *self._state, self._tally, words)
        self._copy.zero_()

    def search(self, outward: Strip, inward: Strip, root: int) -> int:
        """Search tiles that are all on the GPU, and return the last level. Most trees are as deep as the one before."""
        self.start(root)
        self._settle(0, outward)
        levels = max(LEAST_LEVELS, self._depth + 3)
        while True:
            for _ in range(min(levels, MOST_LEVELS)):
                self._cross(outward, inward, len(outward.index.directories), 0, self._nodes, CHOOSE)
                self._settle(self._level + 1, outward)
            if self._read_tally() < self._level:
                return self._depth
            levels = self._level

    def found(self) -> np.ndarray:
        return self._found

    def cross(self, strip: Strip, block: int, pulls: bool) -> None:
        self._cross(strip, strip, 1, block * self._rows, min((block + 1) * self._rows, self._nodes), pulls)

    def settle(self, level: int) -> dict[int, int]:
        before = self._found.copy()
        self._settle(level, None)
        self._read_tally()
        return {
            block: int(self._found[block] - before[block]) for block in np.flatnonzero(self._found > before).tolist()
        }

    def send(self, write: Callable[[np.ndarray], Sequence[Transfer]]) -> int:
        """Send the rows of (node, level, parent) by position, and count them. `flush` hands the last batch over."""
        gpu, words, count = self._gpu, len(self._ends), int(self._found.sum())
        gpu.launch("count_visited", words, words, self._state[0], self._ends)
        self._ends.cumsum_(0)
        for low, high in ranges(0, count, len(self._batch) // ROW_BYTES):
            gpu.link.before_kernels(self._leaving)
            gpu.launch(
                "list_reached", high - low, words, *self._state, self._ends, self._order, low, high - low, self._batch
            )
            pinned = self._outbox.take()[: ROW_BYTES * (high - low)]
            rows = pinned.numpy().view(np.int32).reshape(-1, 3)
            self._leaving = [self._outbox.send(self._batch[: len(pinned)], pinned, partial(write, rows))]
        return count

    def flush(self) -> None:
        self._outbox.flush()

    def _cross(self, outward: Strip, inward: Strip, bands: int, low: int, high: int, way: int) -> None:
        index, (visited, parents, _) = outward.index, self._state
        self._gpu.launch(
            "cross",
            high - low,
            *(*strip_fields(outward), outward.columns, *strip_fields(inward), inward.columns),
            *(index.column_bytes, outward.band, bands, index.band_width, low, high, way, PULL),
            *(*self._state, self._tally, self._level, self._chunks, self._turn),
        )
        if warps := min(outward.edges // CHUNK, MOST_WARPS):
            state = visited, parents, self._tally, self._chunks, self._turn
            self._gpu.launch("cross_chunks", warps * WARP, warps, index.column_bytes, *state)
            self._turn += 1

    def _settle(self, level: int, outward: Strip | None) -> None:
        self._level = level
        edges = (*strip_fields(outward), len(outward.index.directories)) if outward else (None,) * 10
        self._gpu.launch("settle", self._nodes, *edges, self._nodes, self._rows, *self._state, self._tally, level)

    def _read_tally(self) -> int:
        """Wait for the levels so far, and return the last that has a node. Meanwhile the tree before is written."""
        link = self._gpu.link
        with link.after(link.queued()):
            download = link.download(self._tally, self._copy)
        self.flush()
        wait_all([download])
        self._depth = int(self._copy.numpy().view(np.int64)[0])
        if self._depth >= DEEPEST:
            raise TooDeep
        return self._depth
