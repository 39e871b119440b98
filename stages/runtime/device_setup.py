"""Start the device that a run computes on."""

from dataclasses import replace
from pathlib import Path

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.devices import Gpu, starting
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.transfers import ScratchFile
from outcrop.pipeline.stage import Resources
from outcrop.stages.kernels.cpu.device import Cpu
from outcrop.stages.kernels.device import Device
from outcrop.stages.kernels.hardware import Hardware, blas_workspace

LATE_CUDA_BYTES = 256 * MIB  # of host memory: kernels that load at their first use, and cuBLAS's handles


def open_device(
    pool: Pool, budget: Budget, resources: Resources, gpu: Gpu | None, scratch: Path
) -> tuple[Device, Hardware]:
    """The device lasts as long as `pool`. What it takes of the host's memory is set aside from `budget`."""
    file = pool.enter_context(ScratchFile(scratch))
    if gpu is None:
        return Cpu(pool, file), Hardware(resources, budget.free)
    before = system.resident()
    with starting(gpu):
        from outcrop.pipeline.memory.gpu import Runtime
        from outcrop.pipeline.memory.gpu_transfers import BOUNCE_BYTES
        from outcrop.stages.kernels.cuda.device import Cuda

        runtime = pool.enter_context(Runtime(gpu.index))
        runtime.start()
        hardware = Hardware(resources, 0, gpu, runtime.free_bytes)
        runtime.load_blas(blas_workspace(hardware.gpu_limit))
        device = Cuda(str(gpu), runtime, file)
    system.release_freed_memory()
    budget.set_aside(max(0, system.resident() - before) + BOUNCE_BYTES + LATE_CUDA_BYTES)
    return device, replace(hardware, buffers=budget.free)
