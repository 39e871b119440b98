"""The page cache in a GPU's memory. It launches a kernel again each time that pages have come in."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.transfers import Buffer, Transfer
from outcrop.pipeline.stage import Facts, Resources
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.kernels.cuda.kernel_source import kernel_names
from outcrop.stages.kernels.cuda.launcher import Launcher, task_gpu
from outcrop.stages.runtime.sampler.cuda import kernel_builder
from outcrop.stages.runtime.sampler.functions import raise_fault
from outcrop.stages.runtime.sampler.page_cache import DTYPES, PageCache
from outcrop.stages.runtime.sampler.sampler_memory import Needs, Shares, gpu_shares
from outcrop.stages.runtime.sampler.settings import Settings

FAULT, STEPS, QUEUES = range(3)  # `Tally` in shared.cuh


class GpuPageCache(PageCache):
    """The host keeps a copy of the offsets, and no edges."""

    def __init__(self, gpu: Launcher, settings: Settings, graph: Adjacency, sums: DiskArray | None, shares: Shares):
        self.gpu, self._settings = gpu, settings
        super().__init__(graph, sums, shares)
        self.offsets = gpu.put(self.rows.offsets)
        self._bases, self._sent = gpu.put(self.rows.bases), self.rows.bases.copy()

    def _allocate(self, sizes: list[int]) -> tuple[list[Buffer], list[np.ndarray]]:
        return list(map(self.gpu.allocate, sizes)), [np.empty(0, dtype) for dtype in DTYPES]

    def _read(self, array: DiskArray, low: int, high: int, buffer: Buffer) -> Transfer:
        return self.gpu.transfers.read_rows(array, low, high, buffer)

    def start_thread(self) -> None:
        self.gpu.start_thread()

    def metrics(self, steps: int) -> Facts:
        return super().metrics(steps) | {"peak_device_bytes": self.gpu.peak_bytes()}

    def finish(self, kernel: str, threads: int, *arguments: Any) -> int:
        """Launch a kernel whose first arguments are a `Graph` until nothing waits, and return the steps it counted."""
        gpu, steps = self.gpu, []

        def advance() -> np.ndarray:
            if (self._sent != self.rows.bases).any():  # a copy from pageable memory makes the host wait
                self._bases, self._sent = gpu.put(self.rows.bases), self.rows.bases.copy()
            tally = gpu.empty(torch.int64, QUEUES + self.count).zero_()
            graph = self.offsets, self._bases, self.rows.shift, *self._buffers, *self._settings.keys
            gpu.launch(kernel, threads, *graph, tally, *arguments)
            found = gpu.get(tally)
            raise_fault(found[FAULT], self._settings.name)
            steps.append(int(found[STEPS]))
            return found[QUEUES:]

        self.serve(advance)
        return sum(steps)


@contextmanager
def open_on_gpu(
    settings: Settings, graph: Adjacency, sums: DiskArray | None, needs: Needs, resources: Resources, folder: Path
) -> Iterator[PageCache]:
    """Start this process's GPU with the kernels of an algorithm, and give the cache its share of the free memory."""

    def load(runtime: Any) -> dict[str, Any]:
        with tempfile.NamedTemporaryFile(suffix=".cubin", dir=folder) as cubin:
            Path(cubin.name).write_bytes(kernel_builder.linked(settings.algorithm(), settings.name, runtime.capability))
            return dict(runtime.load(Path(cubin.name), kernel_names(kernel_builder.HERE)))

    with (
        task_gpu(resources, folder, load) as (gpu, hardware),
        GpuPageCache(gpu, settings, graph, sums, gpu_shares(needs, hardware)) as pages,
    ):
        yield pages
