"""The edges in memory, as far as they fit, by pages of equal length.

A page is a range of the edge arrays, whatever rows it crosses, so a hub is no special case. Whatever samples runs until
it needs an edge of a page that is absent, and then waits in that page's queue. The fullest queues' pages are read next,
while the ones that have just come in are being used.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numba import float32, float64, int32, int64, types

from outcrop.pipeline.base.sizes import PAGE, ceil_div, ranges
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.transfers import Buffer, Transfer, wait_all
from outcrop.pipeline.stage.protocol import Facts
from outcrop.stages.sample import Sample
from outcrop.stages.sample.needs import BYTES_PER_PAGE, LEAST_SLOTS, MOST_PAGES, OnGpu, Shares

ABSENT = np.iinfo(np.int64).min
USUAL_SLOTS, READERS = 16, 4
MOST_SHIFT = 22


class Rows(NamedTuple):
    """A CSR as kernels see it. Edge e lies at `e + bases[e >> shift]`, unless that base is ABSENT."""

    offsets: np.ndarray
    bases: np.ndarray
    fences: np.ndarray  # for each page, where a copy of its first edge lies, or ABSENT until it has been read
    shift: int
    columns: np.ndarray
    weights: np.ndarray  # empty if they are not needed
    sums: np.ndarray  # likewise; of the row's weights, up to and with each edge's


ROWS = types.NamedTuple([int64[::1], int64[::1], int64[::1], int64, int32[::1], float32[::1], float64[::1]], Rows)
DTYPES = np.int32, np.float32, np.float64


def _page_shift(edges: int, fitting: int) -> int:
    """Return the logarithm of a page's length, given how many edges fit."""
    least = max(PAGE // 4, ceil_div(edges, MOST_PAGES)) - 1
    return max(least.bit_length(), min(MOST_SHIFT, max(1, fitting // USUAL_SLOTS).bit_length() - 1))


class Pages(ExitStack):
    """`arrays` are the columns, weights and sums; the last two may be None. It holds its cache and the offsets."""

    def __init__(self, offsets: DiskArray, arrays: Sequence[DiskArray | None], shares: Shares) -> None:
        super().__init__()
        self.shares, self._began, size, resident = shares, time.perf_counter(), shares.cache, shares.resident
        self._arrays, self._edges, self.resident = arrays, len(arrays[0] or ()), resident
        edge_bytes = sum(array.row_bytes for array in arrays if array is not None)
        shift = MOST_SHIFT + 10 if resident else _page_shift(self._edges, size // edge_bytes)
        self._length, self.count = 1 << shift, (self._edges >> shift) + 1
        slots = max(LEAST_SLOTS, (size - BYTES_PER_PAGE * self.count) // edge_bytes >> shift)
        self._held = self._edges if resident else slots << shift
        sizes = [0 if array is None else (self._held + self.count) * array.row_bytes for array in arrays]
        self._buffers, views = self._allocate(sizes)
        bases = np.full(self.count + 1, ABSENT)  # the last stands for no page, so it is never absent
        bases[-1] = 0
        self.rows = Rows(offsets.read(), bases, np.full(self.count, ABSENT), shift, *views)
        self._ring, self._ahead = deque((slot, -1) for slot in range(slots)), slots // 4
        self._coming: list[tuple[int, int, list[Transfer]]] = []
        self.bytes_read, self._edge_bytes = 0, edge_bytes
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
        self.bytes_read += (high - low) * self._edge_bytes
        return [
            self._read(array, low, high, buffer[place * array.row_bytes :])
            for array, buffer in zip(self._arrays, self._buffers, strict=True)
            if array is not None
        ]

    def start_lane(self) -> None:
        """Make the calling thread ready to sample."""

    def metrics(self, steps: int) -> Facts:
        seconds = time.perf_counter() - self._began
        return {"steps": steps, "bytes_read": self.bytes_read, "seconds": seconds, "peak_device_bytes": 0}

    def serve(self, advance: Callable[[], np.ndarray]) -> None:
        """Call `advance`, which returns the length of each page's queue, until none has any."""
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


@contextmanager
def open_pages(
    stage: Sample,
    offsets: DiskArray,
    arrays: Sequence[DiskArray | None],
    shares: Shares,
    on_gpu: OnGpu | None,
    folder: Path,
) -> Iterator[Pages]:
    if on_gpu:
        from outcrop.stages.sample.cuda.pages import GpuPages, opened

        with opened(stage, on_gpu, folder) as (gpu, own), GpuPages(gpu, stage, offsets, arrays, own) as pages:
            yield pages
    else:
        with Pages(offsets, arrays, shares) as held:
            yield held
