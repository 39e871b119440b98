"""Walk on a GPU. A batch's walks stay there until all are done, so no step is logged."""

from collections.abc import Iterator

import numpy as np
import torch

from outcrop.pipeline.base.sizes import ranges
from outcrop.stages.graph.permutation import inverse
from outcrop.stages.io.ids.start_nodes import Starts
from outcrop.stages.kernels.cuda.launcher import WARP
from outcrop.stages.sample.cuda.pages import GpuPages
from outcrop.stages.sample.needs import GPU_WALKER_BYTES, WalkShape
from outcrop.stages.sample.stepping import Rules


class GpuWalker:
    def __init__(self, pages: GpuPages, shape: WalkShape, rules: Rules, order: np.ndarray, starts: Starts) -> None:
        self._pages, self._shape, self._rules, self._starts, self.steps = pages, shape, rules, starts, list[int]()
        self._totals, self._order, self._positions = map(pages.gpu.put, (rules.totals, order, inverse(order)))

    def walks(self, low: int, high: int, room: int) -> Iterator[np.ndarray]:
        """Yield them in blocks, a few of which fit the host's `room`."""
        block = max(1, room // 4 // (4 * self._shape.width + 16))
        for first, last in ranges(low, high, max(1, self._pages.shares.work // self._shape.gpu_bytes)):
            yield from self._batch(first, last - first, block)

    def _batch(self, first: int, count: int, block: int) -> Iterator[np.ndarray]:
        gpu, shape, rules = self._pages.gpu, self._shape, self._rules
        starts, out = gpu.empty(torch.int32, count), gpu.empty(torch.int32, count, shape.width).fill_(-1)
        for low, high in ranges(0, count, block):
            starts[low:high].copy_(torch.from_numpy(self._starts.rows(first + low, first + high)))
        shared = (
            *(self._positions, len(self._order), rules.key, first, count, rules.length),
            *(gpu.empty(torch.uint8, count, GPU_WALKER_BYTES), gpu.empty(torch.int32, count, shape.pool), shape.pool),
            *(out, shape.width),
        )
        gpu.launch("start_walks", count, starts, *shared)
        threads = count * (WARP if shape.scans else 1)
        self.steps.append(self._pages.finish("advance_walks", threads, self._totals, self._order, rules.most, *shared))
        for low, high in ranges(0, count, block):
            yield gpu.get(out[low:high])
