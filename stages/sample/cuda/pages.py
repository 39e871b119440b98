"""Pages of edges in a GPU's memory, and the kernels that wait for them."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.transfers import Buffer, Transfer
from outcrop.pipeline.stage.protocol import Facts
from outcrop.stages.kernels.cuda.kernel_source import kernel_names
from outcrop.stages.kernels.cuda.launcher import Launcher, task_gpu
from outcrop.stages.sample import Sample
from outcrop.stages.sample.cuda import linking
from outcrop.stages.sample.functions import keys_of, raise_fault
from outcrop.stages.sample.needs import OnGpu, Shares, gpu_shares
from outcrop.stages.sample.pages import DTYPES, Pages

FAULT, STEPS, QUEUES = range(3)  # `Tally` in shared.cuh


class GpuPages(Pages):
    """The host keeps the offsets too, and no edge."""

    def __init__(
        self, gpu: Launcher, stage: Sample, offsets: DiskArray, arrays: Sequence[DiskArray | None], shares: Shares
    ) -> None:
        self.gpu, self._stage = gpu, stage
        super().__init__(offsets, arrays, shares)
        self.offsets = gpu.put(self.rows.offsets)
        self._bases, self._sent = gpu.put(self.rows.bases), self.rows.bases.copy()

    def _allocate(self, sizes: list[int]) -> tuple[list[Buffer], list[np.ndarray]]:
        return list(map(self.gpu.allocate, sizes)), [np.empty(0, dtype) for dtype in DTYPES]

    def _read(self, array: DiskArray, low: int, high: int, buffer: Buffer) -> Transfer:
        return self.gpu.transfers.read_rows(array, low, high, buffer)

    def start_lane(self) -> None:
        self.gpu.start_lane()

    def metrics(self, steps: int) -> Facts:
        return super().metrics(steps) | {"peak_device_bytes": self.gpu.peak_bytes()}

    def finish(self, kernel: str, threads: int, *arguments: Any) -> int:
        """Launch a kernel whose first arguments are a `Graph` until nothing waits, and return the steps it counted."""
        gpu, steps = self.gpu, []

        def advance() -> np.ndarray:
            if (self._sent != self.rows.bases).any():  # a copy from pageable memory makes the host wait
                self._bases, self._sent = gpu.put(self.rows.bases), self.rows.bases.copy()
            tally = gpu.empty(torch.int64, QUEUES + self.count).zero_()
            graph = self.offsets, self._bases, self.rows.shift, *self._buffers, *keys_of(self._stage)
            gpu.launch(kernel, threads, *graph, tally, *arguments)
            found = gpu.get(tally)
            raise_fault(found[FAULT], self._stage.algorithm)
            steps.append(int(found[STEPS]))
            return found[QUEUES:]

        self.serve(advance)
        return sum(steps)


@contextmanager
def opened(stage: Sample, wanted: OnGpu, folder: Path) -> Iterator[tuple[Launcher, Shares]]:
    """Start this process's GPU with the kernels of a stage's algorithm, and share out its memory."""

    def load(runtime: Any) -> dict[str, Any]:
        with tempfile.NamedTemporaryFile(suffix=".cubin", dir=folder) as cubin:
            Path(cubin.name).write_bytes(linking.linked(stage.find_algorithm(), stage.algorithm, runtime.capability))
            return dict(runtime.load(Path(cubin.name), kernel_names(linking.HERE)))

    with task_gpu(wanted.resources, folder, load) as (gpu, hardware):
        yield gpu, gpu_shares(wanted.needs, hardware)
