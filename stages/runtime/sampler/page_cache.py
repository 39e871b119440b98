"""A cache of a graph's edges, in pages of equal length.

A page is a range of the edge arrays, whatever rows it crosses, so a hub is no special case. A walker or a draw runs
until it needs an edge of an absent page, and then waits in that page's queue. The pages with the longest queues are
read next, in place of the oldest, while those that have just come in are being used.
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from numba import float32, float64, int32, int64, types

from outcrop.pipeline.base.sizes import PAGE, ceil_div, ranges
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.transfers import Buffer, Transfer, wait_all
from outcrop.pipeline.stage import Facts
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.runtime.sampler.sampler_memory import BYTES_PER_PAGE, LEAST_SLOTS, MOST_PAGES, Shares

ABSENT = np.iinfo(np.int64).min
USUAL_SLOTS, READERS = 16, 4
MOST_SHIFT = 22


class PagedCsr(NamedTuple):
    """A CSR as kernels see it. Edge e lies at `e + bases[e >> shift]`, unless that base is ABSENT."""

    offsets: np.ndarray
    bases: np.ndarray
    fences: np.ndarray  # for each page, where a copy of its first edge lies, or ABSENT until it has been read
    shift: int
    columns: np.ndarray
    weights: np.ndarray  # empty if they are not needed
    sums: np.ndarray  # likewise: the running sum of the row's weights, including each edge's own


CSR = types.NamedTuple([int64[::1], int64[::1], int64[::1], int64, int32[::1], float32[::1], float64[::1]], PagedCsr)
DTYPES = np.int32, np.float32, np.float64


def _page_shift(edges: int, fitting: int) -> int:
    """Return the logarithm of a page's length, given how many edges fit."""
    least = max(PAGE // 4, ceil_div(edges, MOST_PAGES)) - 1
    return max(least.bit_length(), min(MOST_SHIFT, max(1, fitting // USUAL_SLOTS).bit_length() - 1))


class PageCache(ExitStack):
    """Holds a stored graph's offsets, and pages of its columns, of its weights if it has them, and of any `sums`."""

    def __init__(self, graph: Adjacency, sums: DiskArray | None, shares: Shares) -> None:
        super().__init__()
        self.shares, self._began, size, resident = shares, time.perf_counter(), shares.cache, shares.resident
        self._graph, self._sums, self._edges, self.resident = graph, sums, graph.edges, resident
        self._widths = 4, 4 * bool(graph.weights), 8 * (sums is not None)
        edge_bytes = sum(self._widths)
        shift = MOST_SHIFT + 10 if resident else _page_shift(self._edges, size // edge_bytes)
        self._length, self.count = 1 << shift, (self._edges >> shift) + 1
        slots = max(LEAST_SLOTS, (size - BYTES_PER_PAGE * self.count) // edge_bytes >> shift)
        self._held = self._edges if resident else slots << shift
        self._buffers, views = self._allocate([(self._held + self.count) * width for width in self._widths])
        bases = np.full(self.count + 1, ABSENT)  # the last stands for no page, so it is never absent
        bases[-1] = 0
        self.rows = PagedCsr(graph.offsets.read(), bases, np.full(self.count, ABSENT), shift, *views)
        self._ring, self._ahead = deque((slot, -1) for slot in range(slots)), slots // 4
        self._coming: list[tuple[int, int, list[Transfer]]] = []
        self.bytes_read = 0
        if resident:
            for reads in [self._start(low, high, low) for low, high in ranges(0, self._edges, 1 << MOST_SHIFT)]:
                wait_all(reads)
            bases[:] = 0

    def _allocate(self, sizes: list[int]) -> tuple[list[Buffer], list[np.ndarray]]:
        """Return the bytes that hold each array, and what the CPU's kernels see of them."""
        self._pool = self.enter_context(Threads(READERS, "io"))
        buffers = list(map(aligned_bytes, sizes))
        return buffers, [buffer.view(dtype) for buffer, dtype in zip(buffers, DTYPES, strict=True)]

    def _read(self, array: DiskArray, low: int, high: int, buffer: Buffer) -> Transfer:
        return self._pool.submit(array.read_into, low, high, buffer)

    def _start(self, low: int, high: int, place: int) -> list[Transfer]:
        self.bytes_read += (high - low) * sum(self._widths)
        *buffers, for_sums = (each[place * width :] for each, width in zip(self._buffers, self._widths, strict=True))
        reads = self._graph.fetch(low, high, buffers, self._read)
        return reads if self._sums is None else [*reads, self._read(self._sums, low, high, for_sums)]

    def start_thread(self) -> None:
        """Make the calling thread ready to sample."""

    def metrics(self, steps: int) -> Facts:
        seconds = time.perf_counter() - self._began
        return {"steps": steps, "bytes_read": self.bytes_read, "seconds": seconds, "peak_device_bytes": 0}

    def serve(self, advance: Callable[[], np.ndarray]) -> None:
        """Call `advance`, which returns the length of each page's queue, and read pages until all are empty."""
        bases = self.rows.bases
        while (waiting := advance()).any():
            for slot, page, reads in self._coming:
                wait_all(reads)
                bases[page] = (slot - page) * self._length
                self._ring.append((slot, page))
                self.rows.fences[page] = self._held + page
                for values in filter(len, (self.rows.columns, self.rows.sums)):
                    values[self._held + page] = values[slot * self._length]
            self._coming = []
            for page in self._choose(waiting * (bases[:-1] == ABSENT)):
                slot, evicted = self._ring.popleft()
                if evicted >= 0:
                    bases[evicted] = ABSENT
                low = page * self._length
                self._coming.append(
                    (slot, page, self._start(low, min(low + self._length, self._edges), slot * self._length))
                )

    def _choose(self, waiting: np.ndarray) -> list[int]:
        fullest = np.argsort(-waiting, kind="stable")[: self._ahead]
        return [int(page) for page in fullest if waiting[page]]
