"""Walk from a range of instances, in one process, and store the walks in order.

Where the edges fit in memory, each thread takes a few thousand walks at a time. Where they do not, as many walkers as
fit share the pages, and their steps are logged to scratch and put in order afterwards.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from numba import int32, int64

from outcrop.pipeline.base.sizes import KIB, MIB, ceil_div, ranges
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage.protocol import Facts
from outcrop.pipeline.store.arrays import ColdArray, RawArray
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.graph.permutation import inverse
from outcrop.stages.io.ids.start_nodes import Starts
from outcrop.stages.sample import Sample, stepping
from outcrop.stages.sample.functions import compiled, keys_of, raise_fault
from outcrop.stages.sample.needs import USEFUL_WALK_BYTES, OnGpu, Shares, WalkShape
from outcrop.stages.sample.pages import Pages, open_pages
from outcrop.stages.sample.stepping import FAULT, LOGGED, STEPS, Rules, Walkers

MOST_LOG_BYTES = 2 * MIB
MOST_PLACES = (1 << 31) - 1  # in one thread's walks, as its log names them


@dataclass(frozen=True)
class Walk:
    """A task's description."""

    stage: Sample
    arrays: Mapping[str, DiskArray]  # as `lay_out` gives them
    order: ColdArray
    starts: Starts
    target: RawArray
    shares: Shares
    folder: Path
    on_gpu: OnGpu | None

    def run(self, low: int, high: int, room: int) -> Facts:
        stage, arrays, shares = self.stage, self.arrays, self.shares
        algorithm, totals = stage.find_algorithm(), arrays["totals"].read() if "totals" in arrays else np.empty(0)
        functions, _alive = compiled(algorithm, stage.algorithm)
        rules = Rules(functions, keys_of(stage), stream(stage.seed), stage.length, stage.most_bias(), totals)
        shape = WalkShape(algorithm, "totals" in arrays, stage.length, stage.pool)
        weights = arrays.get("out_weights") if shape.weighted or algorithm.edge_bias else None
        paged = arrays["out_targets"], weights, arrays.get("sums")
        with (
            open_pages(stage, arrays["out_offsets"], paged, shares, self.on_gpu, self.folder) as pages,
            Threads(shares.threads, "compute") as pool,
        ):
            if self.on_gpu:
                from outcrop.stages.sample.cuda.walking import GpuWalker

                remote = GpuWalker(cast(Any, pages), shape, rules, self.order.load(), self.starts)
                walks, steps = remote.walks(low, high, shares.work), remote.steps
            else:
                walker = _Walker(self, shape, rules, pages, pool)
                walks, steps = (walker.in_memory if shares.resident else walker.by_pages)(low, high), walker.steps
            self.target.write(low, high, walks)
            return pages.metrics(sum(steps))


class _Log:
    """One thread's steps, in sorted runs. Each run's entries are counted by the block of walks that they belong to."""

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


class _Walker:
    def __init__(self, walk: Walk, shape: WalkShape, rules: Rules, pages: Pages, pool: Threads) -> None:
        self._walk, self._shape, self._rules, self._pages, self._pool = walk, shape, rules, pages, pool
        self._order = walk.order.load()
        self._positions, self.steps = inverse(self._order), list[int]()

    def _start(self, low: int, high: int, log_entries: int) -> Walkers:
        shape, count = self._shape, high - low
        state, pools = np.zeros((count, shape.fields), np.int32), np.empty((count, shape.pool), np.int32)
        for first, last in ranges(low, high, 4096):
            state[first - low : last - low, stepping.NODE] = self._positions[self._walk.starts.rows(first, last)]
        if shape.fields > stepping.START:
            state[:, stepping.PREVIOUS], state[:, stepping.START] = -1, state[:, stepping.NODE]
        pools[:, :1] = state[:, :1]
        stepping.fill_pools(self._rules.key, low, len(self._order), pools)
        pages = np.full(count, self._pages.count if shape.length else stepping.DONE, np.int16)
        output = np.full(0 if log_entries else count * shape.width, -1, np.int32), np.empty(log_entries, np.int64)
        lanes = np.empty((stepping.SETTLE + 1, stepping.LANES), np.int32), np.zeros(stepping.SETTLE + 1, np.int64)
        return Walkers(
            low,
            state,
            pages,
            pools,
            np.empty((count * shape.scans, 2)),
            shape.width,
            *output,
            *lanes,
            np.zeros(3, np.int64),
        )

    def _advance(self, walkers: Walkers, log: _Log | None = None) -> np.ndarray:
        waiting = np.zeros(self._pages.count, np.int64)
        advance = stepping.advance if self._shape.fields > stepping.START else stepping.advance_plainly
        while not advance(self._pages.rows, self._rules, walkers, waiting):
            assert log
            log.flush()
        raise_fault(walkers.counters[FAULT], self._walk.stage.algorithm)
        return waiting

    def _finish(self, low: int, walks: np.ndarray) -> np.ndarray:
        _rename(walks.reshape(-1), self._order)
        for first, last in ranges(0, len(walks), 4096):
            walks[first:last, 0] = self._walk.starts.rows(low + first, low + last)
        return walks

    def in_memory(self, low: int, high: int) -> Iterator[np.ndarray]:
        shape, threads = self._shape, self._walk.shares.threads
        room = min(USEFUL_WALK_BYTES, (self._walk.shares.work // threads - 256 * KIB) // 4)

        def batch(span: tuple[int, int]) -> np.ndarray:
            self._advance(walkers := self._start(*span, 0))
            self.steps.append(int(walkers.counters[STEPS]))
            return self._finish(span[0], walkers.out.reshape(-1, shape.width))

        size = max(1, min(room // (4 * shape.width + shape.state_bytes), ceil_div(high - low, threads)))
        return self._pool.in_order(batch, ranges(low, high, size), 2 * threads)

    def by_pages(self, low: int, high: int) -> Iterator[np.ndarray]:
        shape, threads = self._shape, self._walk.shares.threads
        room = self._walk.shares.work // threads - 128 * KIB
        log_bytes = min(MOST_LOG_BYTES, room // 8)
        block = max(1, (room * threads - 2 * log_bytes) // 2 // (4 * shape.width))
        # A log's table of runs by blocks is to stay as small as the log.
        most = int((log_bytes / 8 * block * log_bytes / (8 * shape.width)) ** 0.5) // 2
        each = max(1, min((room - 2 * log_bytes) // shape.state_bytes, MOST_PLACES // shape.width, most))
        for first, last in ranges(low, high, ceil_div(high - low, ceil_div(high - low, each * threads))):
            spans = list(ranges(first, last, ceil_div(last - first, threads)))
            for (start, _), log in zip(spans, self._logs(spans, log_bytes // 8, block), strict=True):
                for walks in log.blocks():
                    yield self._finish(start, walks)
                    start += len(walks)

    def _logs(self, spans: list[tuple[int, int]], log_entries: int, block: int) -> list[_Log]:
        crowds = [self._start(*span, log_entries) for span in spans]
        logs = [_Log(walkers, block, self._walk.folder) for walkers in crowds]
        self._pages.serve(lambda: np.sum(list(self._pool.map(self._advance, crowds, logs)), axis=0))
        for walkers, log in zip(crowds, logs, strict=True):
            self.steps.append(int(walkers.counters[STEPS]))
            log.close()
        return logs


@kernel(given(int64), int64, int32[::1])
def _scatter(entries: np.ndarray, first: int, walks: np.ndarray) -> None:
    for entry in entries:
        walks[np.uintp((entry >> 32) - first)] = entry & 0xFFFFFFFF


@kernel(int32[::1], given(int32))
def _rename(nodes: np.ndarray, order: np.ndarray) -> None:
    for index, node in enumerate(nodes):
        nodes[index] = order[np.uintp(node)] if node >= 0 else -1
