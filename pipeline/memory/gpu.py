"""One GPU, through torch and CuPy: its memory, pinned host memory, streams, events and kernels."""

import gc
import os
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import torch
from torch import Tensor

from outcrop.pipeline.base.errors import OutcropError
from outcrop.pipeline.base.sizes import KIB, PAGE, format_bytes, round_up

PORTABLE = 1  # cudaHostRegisterPortable
BLAS_VARIABLE = "CUBLAS_WORKSPACE_CONFIG"


@dataclass(frozen=True)
class Mark:
    """A transfer that is done when a stream has come to an event."""

    event: Any

    def result(self) -> None:
        self.event.synchronize()


class Runtime(ExitStack):
    """The thread that calls `start`, and each that calls `start_thread`, has a stream for torch and CuPy alike.

    Copies have two more. None is the default stream, which cuFile waits for before every transfer.
    """

    def __init__(self, index: int) -> None:
        super().__init__()
        self._device = torch.device("cuda", index)
        self._own = threading.local()  # asking torch for the current stream takes as long as a launch
        self._pinned: list[np.ndarray] = []

    def start(self) -> None:
        gc.collect()  # an earlier stage's buffers, which torch would keep for that stage's stream
        torch.cuda.empty_cache()
        self.free_bytes = self.free_now()
        self._others = torch.cuda.memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        self.enter_context(torch.cuda.device(self._device))
        self.enter_context(cupy.cuda.Device(self._device.index))
        self._own.stream, self.inward, self.outward = (torch.cuda.Stream(self._device) for _ in range(3))
        self.enter_context(torch.cuda.stream(self._own.stream))
        self.enter_context(cupy.cuda.Stream.from_external(self._own.stream))
        self.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False  # in a user's model it would take TF32, and memory that we cannot count
        matmul = torch.backends.cuda.matmul
        if matmul.fp32_precision == "tf32":  # it keeps 10 bits of each operand
            matmul.allow_tf32 = False
            self.callback(setattr, matmul, "allow_tf32", True)
        self.callback(self._finish)

    def _finish(self) -> None:
        torch.cuda.synchronize(self._device)  # after a failure, copies may still be under way
        for buffer in self._pinned:
            cupy.cuda.runtime.hostUnregister(buffer.ctypes.data)
        torch._C._cuda_clearCublasWorkspaces()

    def start_thread(self) -> None:
        torch.cuda.set_device(self._device)
        cupy.cuda.Device(self._device.index).use()
        self._own.stream = torch.cuda.Stream(self._device)
        self._own.for_cupy = cupy.cuda.Stream.from_external(self._own.stream)
        torch.cuda.set_stream(self._own.stream)
        self._own.for_cupy.use()

    def load_blas(self, workspace: int) -> None:
        """Set the memory that torch lends cuBLAS for each thread, and load cuBLAS so that it counts as resident."""
        if resize := getattr(torch.backends.cuda, "cublas_workspace_size", None):
            self.callback(resize, resize())
            resize(workspace)
        else:  # older releases read this variable at every product
            before = os.environ.get(BLAS_VARIABLE)
            if before is None:
                self.callback(os.environ.pop, BLAS_VARIABLE)
            else:
                self.callback(os.environ.update, {BLAS_VARIABLE: before})
            os.environ[BLAS_VARIABLE] = f":{workspace // KIB}:1"
        torch._C._cuda_clearCublasWorkspaces()
        square = self.empty((64, 64), torch.float32).zero_()
        torch.mm(square, square)
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.reset_peak_memory_stats(self._device)

    def free_now(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0]

    @property
    def uuid(self) -> str:
        return str(torch.cuda.get_device_properties(self._device).uuid)

    @property
    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self._device) - self._others

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        try:
            return torch.empty(shape, dtype=dtype, device=self._device)
        except torch.OutOfMemoryError as error:
            raise OutcropError(
                f"{self._device} ran out of memory, though {format_bytes(self.free_bytes)} was free at the start. "
                "If other programs use it, leave them room with `resources.device_memory`."
            ) from error

    def allocate(self, count: int) -> Tensor:
        """Return whole pages, which GPUDirect needs."""
        size = round_up(count)
        buffer = self.empty((size + PAGE,), torch.uint8)
        skip = -buffer.data_ptr() % PAGE
        return buffer[skip : skip + size]

    def pin(self, buffer: np.ndarray) -> None:
        """Lock our own pages, so that copies need not wait. torch would round an allocation up to a power of 2."""
        try:
            cupy.cuda.runtime.hostRegister(buffer.ctypes.data, len(buffer), PORTABLE)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise OutcropError(
                f"cannot pin {format_bytes(len(buffer))} of host memory: {error}. Lower `resources.memory`."
            ) from error
        self._pinned.append(buffer)

    def copy(self, stream: Any, source: Tensor, target: Tensor) -> Mark:
        """Copy bytes that outlive the runtime. torch's copy would cost several times as much to start."""
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(
            target.data_ptr(), source.data_ptr(), len(source), runtime.memcpyDefault, stream.cuda_stream
        )
        return Mark(stream.record_event())

    @property
    def kernels(self) -> Any:
        return self._own.stream

    def queued(self) -> Mark:
        return Mark(self.kernels.record_event())

    def compile(self, source: str, names: list[str]) -> dict[str, Any]:
        """Return kernels by name, which CuPy keeps on disk. They launch on the calling thread's stream."""
        return _functions(cupy.RawModule(code=source), names)

    def load(self, cubin: Path, names: list[str]) -> dict[str, Any]:
        return _functions(cupy.RawModule(path=str(cubin)), names)

    @property
    def capability(self) -> tuple[int, int]:
        return torch.cuda.get_device_capability(self._device)


def _functions(module: Any, names: list[str]) -> dict[str, Any]:
    return {name: module.get_function(name) for name in names}
