"""Ranking on a GPU, by the kernels of ranking.cu. The host waits once for each chunk that it uploads."""

import numpy as np
import torch
from torch import Tensor

from outcrop.pipeline.base.sizes import ceil_div, ranges, round_up
from outcrop.stages.kernels.cuda.kernel_source import THREADS
from outcrop.stages.kernels.cuda.launcher import WARP, Launcher
from outcrop.stages.nn.retrieval.memory import SEGMENT, RankingSizes
from outcrop.stages.nn.retrieval.scan import NO_KEY, Queries

BLOCK_QUERIES = 64  # as in ranking.cu
LONG_LINE = 4096  # candidates of a launch, at least, where there is room for a block of such lines


def _at(tensor: Tensor, row: int) -> int:
    """Return a row's address, which is quicker than a view."""
    return tensor.data_ptr() + row * tensor.stride(0) * tensor.element_size() if tensor.numel() else 0


class GpuScan:
    def __init__(self, gpu: Launcher, sizes: RankingSizes, width: int) -> None:
        self._gpu, self._width = gpu, width
        self._scores, self._flags = gpu.empty(torch.float32, sizes.tile), gpu.empty(torch.uint8, sizes.tile // SEGMENT)
        self._rows, self._names = gpu.empty(torch.float32, sizes.chunk, width), gpu.empty(torch.int32, sizes.chunk)

    def _start(self, queries: Queries, bounds: np.ndarray | None) -> None:
        self._queries, self._bounds = list(map(self._gpu.put, queries)), bounds
        self._floors = self._gpu.empty(torch.float32, len(queries.own)).fill_(-np.inf)

    def start_top(self, queries: Queries, k: int) -> None:
        self._start(queries, None)
        self._result = self._gpu.empty(torch.int64, len(queries.own), k).fill_(NO_KEY)

    def start_ranks(self, queries: Queries, bounds: np.ndarray, rows: np.ndarray) -> None:
        self._start(queries, bounds)
        gpu, count, (vectors, weights, *_) = self._gpu, len(queries.own), self._queries
        owners, marks = (
            gpu.put(np.arange(count, dtype=np.int32).repeat(np.diff(bounds))),
            gpu.empty(torch.float32, len(rows)),
        )
        gpu.launch("score_marks", len(rows), vectors, weights, owners, gpu.put(rows), len(rows), self._width, marks)
        gpu.launch("find_floors", count, gpu.put(bounds), count, marks, self._floors)
        self._result = gpu.empty(torch.int64, len(rows)).zero_()
        self._queries += owners, marks

    def add(self, first: int, rows: np.ndarray, names: np.ndarray) -> None:
        self._rows[: len(rows)].copy_(torch.from_numpy(rows))
        if len(names):
            self._names[: len(names)].copy_(torch.from_numpy(names))
        count, room = len(self._floors), len(self._scores)
        line = max(room // count, min(LONG_LINE, room // BLOCK_QUERIES), SEGMENT) // SEGMENT * SEGMENT
        line = min(line, round_up(len(rows), SEGMENT))
        for start, stop in ranges(0, len(rows), line):
            for low, high in ranges(0, count, room // line):
                self._scan_tile(low, high, first, start, stop)

    def _scan_tile(self, low: int, high: int, first: int, start: int, stop: int) -> None:
        launch, count, segments = self._gpu.launch, high - low, ceil_div(stop - start, SEGMENT)
        vectors, weights, own, starts, known, *pairs = self._queries
        floors, tile = _at(self._floors, low), (self._scores, self._flags, segments)
        launch(
            "score_rectified_tile" if len(weights) else "score_tile",
            ceil_div(count, BLOCK_QUERIES) * THREADS,
            *(_at(vectors, low), _at(weights, low), count, _at(self._rows, start), stop - start, self._width),
            *(floors, *tile),
            across=segments,
        )
        lists = _at(own, low), _at(starts, low), known
        launch("strike_known", count * WARP, *lists, count, first + start, stop - start, self._scores, segments)
        if self._bounds is None:
            heaps = _at(self._result, low), self._result.shape[1]
            launch("keep_best", count * WARP, *tile, count, _at(self._names, start), *heaps, floors)
        else:
            begin, end = int(self._bounds[low]), int(self._bounds[high])
            launch("count_higher", (end - begin) * WARP, *tile, low, begin, end, *pairs, self._result)

    def finish(self) -> np.ndarray:
        result = self._gpu.get(self._result)
        del self._queries, self._floors, self._result
        return result

    def close(self) -> None:
        del self._scores, self._flags, self._rows, self._names
