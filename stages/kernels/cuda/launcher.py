"""Memory, transfers and kernel launches on a GPU, for any stage."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.pipeline.memory.devices import choose_device, starting
from outcrop.pipeline.memory.transfers import ScratchFile, Transfers
from outcrop.pipeline.stage import Resources
from outcrop.stages.graph.tiles import Strip
from outcrop.stages.kernels.cuda.kernel_source import THREADS, kernel_names, source
from outcrop.stages.kernels.hardware import Hardware

if TYPE_CHECKING:
    from outcrop.pipeline.memory.gpu import Runtime

WARP = 32
_IN_USE = threading.Lock()  # a worker may have several threads, and a task takes all of its GPU


def _argument(value: Any) -> int | float:
    if isinstance(value, Tensor):
        return value.data_ptr() if value.numel() else 0
    return float(value) if isinstance(value, float) else int(value or 0)


def strip_fields(strip: Strip) -> tuple[Any, ...]:
    """Return the arguments that make a `StripIndex` in a kernel."""
    index, directory = strip.index, strip.index.directories[strip.band]
    tiles = index.bounds, len(directory), directory, index.bits, index.rank
    return *tiles, strip.starts, strip.first_slot, strip.first_edge, strip.edges


class Launcher:
    """It lasts as long as `runtime`. Temporaries come from torch, which reuses them in the order of their stream."""

    transfers: Transfers

    def __init__(self, name: str, runtime: Runtime, scratch: ScratchFile, kernels: dict[str, Any]) -> None:
        from outcrop.pipeline.memory.gpu_transfers import GpuTransfers

        self.name, self.runtime, self._kernels = name, runtime, kernels
        self.link = runtime.enter_context(closing(GpuTransfers(scratch, runtime)))  # with a GPU's own methods
        self.transfers = self.link

    def launch(self, kernel: str, threads: int, *arguments: Any, across: int = 1) -> None:
        if threads:
            grid = ceil_div(threads, THREADS), across
            self._kernels[kernel](grid, (THREADS,), tuple(map(_argument, arguments)))

    def start_thread(self) -> None:
        self.runtime.start_thread()

    def peak_bytes(self) -> int:
        return self.runtime.peak_bytes

    def allocate(self, count: int) -> Tensor:
        return self.runtime.allocate(count)

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self.runtime.empty(shape, dtype)

    def put(self, array: np.ndarray) -> Tensor:
        return self.place(torch.from_numpy(array))

    def get(self, buffer: Tensor) -> np.ndarray:
        return buffer.cpu().numpy()

    def buffer(self, tensor: Tensor) -> Tensor:
        return tensor

    def place(self, tensor: Tensor) -> Tensor:
        return self.empty(tensor.dtype, *tensor.shape).copy_(tensor)


@contextmanager
def task_gpu(
    resources: Resources, scratch: Path, kernels: Path | Callable[[Runtime], dict[str, Any]]
) -> Iterator[tuple[Launcher, Hardware]]:
    """Start this process's GPU for one task, with the kernels of a folder or those that a function loads."""
    gpu = choose_device(resources).gpu
    assert gpu
    with starting(gpu):
        from outcrop.pipeline.memory.gpu import Runtime
    with _IN_USE, ScratchFile(scratch) as file, Runtime(gpu.index) as runtime:
        with starting(gpu):
            runtime.start()
            loaded = (
                runtime.compile(source(kernels), kernel_names(kernels))
                if isinstance(kernels, Path)
                else kernels(runtime)
            )
            launcher = Launcher(str(gpu), runtime, file, loaded)
        yield launcher, Hardware(resources, 0, gpu, runtime.free_bytes)
