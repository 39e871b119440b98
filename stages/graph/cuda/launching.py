"""Memory, transfers and kernel launches on a GPU, for any stage."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from outcrop.pipeline.memory.scratch import ScratchFile
from outcrop.pipeline.memory.transfers import Transfers
from outcrop.pipeline.sizes import ceil_div
from outcrop.stages.graph.cuda.sources import THREADS

if TYPE_CHECKING:
    from outcrop.pipeline.memory.gpu import Runtime

WARP = 32


def _argument(value: Any) -> int | float:
    if isinstance(value, Tensor):
        return value.data_ptr() if value.numel() else 0
    return float(value) if isinstance(value, float) else int(value or 0)


class Launcher:
    """It lasts as long as `runtime`. Temporaries come from torch, which reuses them in the order of their stream."""

    transfers: Transfers

    def __init__(self, name: str, runtime: Runtime, scratch: ScratchFile, kernels: dict[str, Any]) -> None:
        from outcrop.pipeline.memory.gpu_transfers import GpuTransfers

        self.name, self._runtime, self._kernels = name, runtime, kernels
        self.transfers = runtime.enter_context(closing(GpuTransfers(scratch, runtime)))

    def launch(self, kernel: str, threads: int, *arguments: Any, across: int = 1) -> None:
        if threads:
            grid = ceil_div(threads, THREADS), across
            self._kernels[kernel](grid, (THREADS,), tuple(map(_argument, arguments)))

    def start_lane(self) -> None:
        self._runtime.start_thread()

    def peak_bytes(self) -> int:
        return self._runtime.peak_bytes

    def allocate(self, count: int) -> Tensor:
        return self._runtime.allocate(count)

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self._runtime.empty(shape, dtype)

    def put(self, array: np.ndarray) -> Tensor:
        return self.place(torch.from_numpy(array))

    def get(self, buffer: Tensor) -> np.ndarray:
        return buffer.cpu().numpy()

    def place(self, tensor: Tensor) -> Tensor:
        return self.empty(tensor.dtype, *tensor.shape).copy_(tensor)
