"""Take the random walks of a range of instances, in one process, and give them in order.

Where the edges fit in memory, each thread takes a few thousand walks at a time. Where they do not, as many walkers as
fit share the pages, and their steps are logged to scratch and put in order afterwards.
"""

from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np
from numba import int32, int64

from outcrop.pipeline.base.sizes import KIB, MIB, ceil_div, ranges
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.memory.disk import Spool
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.io.ids.start_nodes import Starts
from outcrop.stages.runtime.sampler import walk_kernels
from outcrop.stages.runtime.sampler.functions import compiled, raise_fault
from outcrop.stages.runtime.sampler.page_cache import PageCache
from outcrop.stages.runtime.sampler.sampler_memory import USEFUL_WALK_BYTES, WalkShape
from outcrop.stages.runtime.sampler.settings import Settings
from outcrop.stages.runtime.sampler.walk_kernels import ACTIVE, FAULT, LOGGED, SETTLE, STEPS, Rules, Walkers

MOST_LOG_BYTES = 2 * MIB
MOST_PLACES = (1 << 31) - 1  # in one thread's walks: a log entry has 31 bits for its place

Numbering = tuple[np.ndarray, np.ndarray]  # the ingest row at each position, and the position that a start is at


class _Log:
    """Spills one thread's steps in sorted runs, and notes where each block of walks begins in each run."""

    def __init__(self, walkers: Walkers, block: int, folder: Path) -> None:
        self._walkers, self._block, self._cuts = walkers, block, [np.zeros(1, np.int64)]
        self._spool = Spool(folder, np.int64, walkers.log.nbytes // 2)
        self._firsts = (
            np.arange(0, len(walkers.state) + block, block).clip(max=len(walkers.state)) * walkers.width << 32
        )

    def flush(self) -> None:
        entries = self._walkers.log[: self._walkers.counters[LOGGED]]
        entries.sort()
        self._cuts.append(self._cuts[-1][-1] + np.searchsorted(entries, self._firsts))
        self._spool.append(entries)
        self._walkers.counters[LOGGED] = 0

    def close(self) -> None:
        self.flush()
        self._spill, self._width, self._rows = self._spool.close(), self._walkers.width, len(self._walkers.state)
        del self._walkers

    def blocks(self) -> Iterator[np.ndarray]:
        for number, (low, high) in enumerate(ranges(0, self._rows, self._block)):
            walks = np.full((high - low, self._width), -1, np.int32)
            for cuts in self._cuts[1:]:
                _scatter(self._spill.read(*cuts[number : number + 2].tolist()), low * self._width, walks.reshape(-1))
            yield walks
            del walks
        self._spill.delete()


class Walker:
    """`pages` has out-edges by position. Starts and walks are in ingest rows."""

    def __init__(
        self, pages: PageCache, settings: Settings, totals: np.ndarray, numbering: Numbering, starts: Starts
    ) -> None:
        self._pages, self._shape, self._name, self._starts = pages, WalkShape(settings), settings.name, starts
        functions, self._alive = compiled(settings.algorithm(), settings.name)
        key, most = stream(settings.seed), settings.most_bias()
        self._rules = Rules(functions, settings.keys, key, settings.length, most, totals)
        (self._order, self._positions), self.steps = numbering, list[int]()

    def walks(self, low: int, high: int, room: int, folder: Path) -> Generator[np.ndarray, None, None]:
        """Yield blocks of walks, holding at most `room` bytes of the host's memory for them."""
        threads, self._folder = self._pages.shares.threads, folder
        walk = self._in_memory if self._pages.resident else self._by_pages
        with Threads(threads, "compute") as self._pool:
            yield from walk(low, high, threads, room // threads)

    def _start(self, low: int, high: int, log_entries: int) -> Walkers:
        shape, count = self._shape, high - low
        state, pools = np.zeros((count, shape.fields), np.int32), np.empty((count, shape.pool), np.int32)
        for first, last in ranges(low, high, 4096):
            state[first - low : last - low, walk_kernels.NODE] = self._positions[self._starts.rows(first, last)]
        if shape.fields > walk_kernels.START:
            state[:, walk_kernels.PREVIOUS], state[:, walk_kernels.START] = -1, state[:, walk_kernels.NODE]
        pools[:, :1] = state[:, :1]
        walk_kernels.fill_pools(self._rules.key, low, len(self._order), pools)
        pages = np.full(count, self._pages.count if self._rules.length else walk_kernels.DONE, np.int16)
        sums = np.empty((count * shape.weighs_rows, 2))
        output = np.full(0 if log_entries else count * shape.width, -1, np.int32), np.empty(log_entries, np.int64)
        phases = np.empty((SETTLE + 1, ACTIVE), np.int32), np.zeros(SETTLE + 1, np.int64)
        return Walkers(low, state, pages, pools, sums, shape.width, *output, *phases, np.zeros(3, np.int64))

    def _advance(self, walkers: Walkers, log: _Log | None = None) -> np.ndarray:
        waiting = np.zeros(self._pages.count, np.int64)
        advance = walk_kernels.advance if self._shape.fields > walk_kernels.START else walk_kernels.advance_uniformly
        while not advance(self._pages.rows, self._rules, walkers, waiting):
            assert log
            log.flush()
        raise_fault(walkers.counters[FAULT], self._name)
        return waiting

    def _finish(self, low: int, walks: np.ndarray) -> np.ndarray:
        _to_ingest_rows(walks.reshape(-1), self._order)
        for first, last in ranges(0, len(walks), 4096):
            walks[first:last, 0] = self._starts.rows(low + first, low + last)
        return walks

    def _in_memory(self, low: int, high: int, threads: int, room: int) -> Iterator[np.ndarray]:
        shape, room = self._shape, min(USEFUL_WALK_BYTES, (room - 256 * KIB) // 4)

        def batch(span: tuple[int, int]) -> np.ndarray:
            self._advance(walkers := self._start(*span, 0))
            self.steps.append(int(walkers.counters[STEPS]))
            return self._finish(span[0], walkers.out.reshape(-1, shape.width))

        size = max(1, min(room // (4 * shape.width + shape.state_bytes), ceil_div(high - low, threads)))
        return self._pool.in_order(batch, ranges(low, high, size), 2 * threads)

    def _by_pages(self, low: int, high: int, threads: int, room: int) -> Iterator[np.ndarray]:
        shape, room = self._shape, room - 128 * KIB
        log_bytes = min(MOST_LOG_BYTES, room // 8)
        block = max(1, (room * threads - 2 * log_bytes) // 2 // (4 * shape.width))
        # A log keeps a number for each run and block. With this many walkers, they take no more than the log itself.
        most = int((log_bytes / 8 * block * log_bytes / (8 * shape.width)) ** 0.5) // 2
        each = max(1, min((room - 2 * log_bytes) // shape.state_bytes, MOST_PLACES // shape.width, most))
        for first, last in ranges(low, high, ceil_div(high - low, ceil_div(high - low, each * threads))):
            spans = list(ranges(first, last, ceil_div(last - first, threads)))
            for (start, _), log in zip(spans, self._logs(spans, log_bytes // 8, block), strict=True):
                for walks in log.blocks():
                    yield self._finish(start, walks)
                    start += len(walks)

    def _logs(self, spans: list[tuple[int, int]], log_entries: int, block: int) -> list[_Log]:
        groups = [self._start(*span, log_entries) for span in spans]
        logs = [_Log(walkers, block, self._folder) for walkers in groups]
        self._pages.serve(lambda: np.sum(list(self._pool.map(self._advance, groups, logs)), axis=0))
        for walkers, log in zip(groups, logs, strict=True):
            self.steps.append(int(walkers.counters[STEPS]))
            log.close()
        return logs


@kernel(given(int64), int64, int32[::1])
def _scatter(entries: np.ndarray, first: int, walks: np.ndarray) -> None:
    for entry in entries:
        walks[np.uintp((entry >> 32) - first)] = entry & 0xFFFFFFFF


@kernel(int32[::1], given(int32))
def _to_ingest_rows(nodes: np.ndarray, order: np.ndarray) -> None:
    for index, node in enumerate(nodes):
        nodes[index] = order[np.uintp(node)] if node >= 0 else -1
