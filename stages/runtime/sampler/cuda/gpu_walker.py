"""Walk on a GPU. A batch's walks stay there until all are done, so no step is logged."""

from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np
import torch

from outcrop.pipeline.base.sizes import MIB, ranges
from outcrop.stages.kernels.cuda.launcher import WARP
from outcrop.stages.runtime.sampler.cuda.gpu_page_cache import GpuPageCache
from outcrop.stages.runtime.sampler.sampler_memory import GPU_WALKER_BYTES
from outcrop.stages.runtime.sampler.walker import Walker

MOST_FETCHED = 2 * MIB  # at a time, so that the host reuses memory that is in its cache


class GpuWalker(Walker):
    _pages: GpuPageCache

    def walks(self, low: int, high: int, room: int, folder: Path) -> Generator[np.ndarray, None, None]:
        vectors = [self._pages.gpu.put(each) for each in (self._rules.totals, self._order, self._positions)]
        block = max(1, min(room // 4, MOST_FETCHED) // (4 * self._shape.width + 16))
        for first, last in ranges(low, high, max(1, self._pages.shares.work // self._shape.gpu_bytes)):
            yield from self._batch(first, last - first, block, vectors)

    def _batch(self, first: int, count: int, block: int, vectors: list[torch.Tensor]) -> Iterator[np.ndarray]:
        gpu, shape, rules, (totals, order, positions) = self._pages.gpu, self._shape, self._rules, vectors
        starts, out = gpu.empty(torch.int32, count), gpu.empty(torch.int32, count, shape.width).fill_(-1)
        for low, high in ranges(0, count, block):
            starts[low:high].copy_(torch.from_numpy(self._starts.rows(first + low, first + high)))
        shared = (
            *(positions, len(order), rules.key, first, count, rules.length),
            *(gpu.empty(torch.uint8, count, GPU_WALKER_BYTES), gpu.empty(torch.int32, count, shape.pool), shape.pool),
            *(out, shape.width),
        )
        gpu.launch("start_walks", count, starts, *shared)
        threads = count * (WARP if shape.weighs_rows else 1)
        self.steps.append(self._pages.finish("advance_walks", threads, totals, order, rules.most, *shared))
        for low, high in ranges(0, count, block):
            yield gpu.get(out[low:high])
