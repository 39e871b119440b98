"""Blocks of a product on a GPU. The host reads the factors, and makes the rows that are too long for a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from outcrop.pipeline.resources import Resources
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.cuda.launching import WARP, Launcher, task_gpu
from outcrop.stages.multiply.accumulating import Block, Held, Rows
from outcrop.stages.multiply.blocks import CpuRows
from outcrop.stages.multiply.needs import LEAST_BLOCK, LEAST_CACHE, Shares

KERNELS = Path(__file__).parent
DENSE = 64  # a row with a term for every so many nodes is swept sooner than it is sorted


class GpuRows(CpuRows):
    def __init__(self, gpu: Launcher, nodes: int, block: int) -> None:
        super().__init__(nodes, block)
        self._gpu, self._placed = gpu, list[torch.Tensor]()

    def start_lane(self) -> None:
        super().start_lane()
        self._gpu.start_lane()

    def peak_bytes(self) -> int:
        return self._gpu.peak_bytes()

    def hold(self, right: Held) -> None:
        self._placed.clear()
        self._placed += map(self._gpu.put, right)

    def _slots(self, bounds: np.ndarray) -> np.ndarray:
        return np.where(DENSE * bounds >= self.nodes, self.nodes, 2 * bounds)

    def output_bytes(self, bounds: np.ndarray) -> np.ndarray:
        return 16 * self._slots(bounds) + super().output_bytes(bounds)

    def multiply(self, block: Block) -> Rows:
        gpu, count, ends = self._gpu, len(block.bounds), np.append(0, self._slots(block.bounds).cumsum())
        places, keys, counts = gpu.put(ends), gpu.empty(torch.int64, int(ends[-1])), gpu.empty(torch.int32, count)
        tables = places, keys, gpu.empty(torch.float64, len(keys))
        gpu.launch(
            "multiply_rows", count * WARP, *map(gpu.put, block[:3]), count, *self._placed, self.nodes, *tables, counts
        )
        offsets = np.append(0, (lengths := gpu.get(counts)).cumsum(dtype=np.int64))
        columns, weights = (gpu.empty(dtype, int(offsets[-1])) for dtype in (torch.int32, torch.float32))
        gpu.launch("join_rows", count * WARP, places, keys, gpu.put(offsets), count, columns, weights)
        return Rows(lengths, gpu.get(columns), gpu.get(weights))


@contextmanager
def on_gpu(right: Adjacency, shares: Shares, resources: Resources, folder: Path) -> Iterator[tuple[CpuRows, int]]:
    """Yield the device, and the entries of the right factor that both it and the host can hold, or 0 for all."""
    with task_gpu(resources, folder, KERNELS) as (gpu, hardware):
        fixed, entry_bytes = 16 * right.nodes + 16 * 1024, 4 + 4 * bool(right.weights)
        hardware.least_buffers(fixed + LEAST_CACHE + shares.lanes * LEAST_BLOCK, 0)
        room, cache = max(hardware.memory - fixed, LEAST_CACHE + shares.lanes * LEAST_BLOCK), shares.cache
        most = min(room * 3 // 4, room - shares.lanes * LEAST_BLOCK) // entry_bytes
        if (cache or right.edges) > most:
            cache = most
        yield (
            GpuRows(gpu, right.nodes, min(shares.block, (room - (cache or right.edges) * entry_bytes) // shares.lanes)),
            cache,
        )
