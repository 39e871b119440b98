"""Ranking on a CPU: each thread takes some of the queries past a chunk of candidates, while the next one is read."""

import threading
from concurrent.futures import Future

import numpy as np

from outcrop.pipeline.base.sizes import ceil_div, ranges
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.stages.kernels.cpu.device import start_thread
from outcrop.stages.nn.retrieval.cpu_kernels import scan_candidates, score_pairs
from outcrop.stages.nn.retrieval.memory import STRIP, RankingSizes
from outcrop.stages.nn.retrieval.scan import NO_KEY, Queries

MOST_PER_CALL = 4096  # queries. Each call packs the tiles for itself, which takes as long as about 20 queries


class CpuScan:
    _state: tuple[np.ndarray, ...]  # what `scan_candidates` takes of a batch
    _result: np.ndarray

    def __init__(self, sizes: RankingSizes, width: int) -> None:
        self._threads, self._own, self._running = sizes.threads, threading.local(), list[Future[None]]()

        def start() -> None:
            start_thread()
            values = aligned_bytes(4 * sizes.tile * (width + STRIP)).view(np.float32)
            values.fill(0)
            scores = values[sizes.tile * width :][: STRIP * sizes.tile].reshape(STRIP, -1)
            self._own.workspace = values, scores, np.zeros(sizes.tile, np.int32)

        self._pool = Threads(sizes.threads, "compute", start)

    def start_top(self, queries: Queries, k: int) -> None:
        count, none = len(queries.own), np.empty(0, np.int64)
        self._result = np.full((count, k), NO_KEY, np.int64)
        self._state = *queries, queries.starts.copy(), self._result, none, np.full(count, -np.inf, np.float32), none

    def start_ranks(self, queries: Queries, bounds: np.ndarray, rows: np.ndarray) -> None:
        marks, self._result = np.empty(len(rows), np.float32), np.zeros(len(rows), np.int64)
        # On those threads, since they flush denormals.
        self._pool.submit(score_pairs, queries.vectors, queries.weights, bounds, rows, marks).result()
        self._state = *queries, queries.starts.copy(), np.empty((0, 0), np.int64), bounds, marks, self._result

    def add(self, first: int, rows: np.ndarray, names: np.ndarray) -> None:
        def scan(low: int, high: int) -> None:
            scan_candidates(low, high, *self._state, first, rows, names, *self._own.workspace)

        count = len(self._state[0])
        calls = self._threads * ceil_div(count, self._threads * MOST_PER_CALL)
        self._join()
        self._running = [self._pool.submit(scan, *span) for span in ranges(0, count, ceil_div(count, calls))]

    def _join(self) -> None:
        for call in self._running:
            call.result()

    def finish(self) -> np.ndarray:
        self._join()
        result = self._result
        del self._state, self._result
        return result

    def close(self) -> None:
        self._pool.close()
